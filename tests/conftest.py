import json
import os

os.environ["OMP_NUM_THREADS"] = "1"  # here and in subprocesses: bit-for-bit results need equal thread counts

import pytest
from helpers import DATA, TINY, call
from hypothesis import HealthCheck, settings

from common.run import Run

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
SEED_WITH_RETREATS = 0


def data_or_skip(folder, what):
    if not folder.is_dir():
        pytest.skip(f"{what} are absent; set PENTATRAIN_DATA")
    return folder


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_pictures(request, monkeypatch):
    """They take half the time of a tiny run."""
    if not request.node.get_closest_marker("pictures"):
        monkeypatch.setattr(Run, "draw", lambda *_: None)


@pytest.fixture(scope="session")
def golden():
    return data_or_skip(DATA / "nmt" / "golden", "Neutron's reference outputs")


@pytest.fixture(scope="session")
def int2int():
    return data_or_skip(DATA / "seq2seq", "Int2Int's reference outputs")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The run folder of a small model that has half learned the demo language."""
    folder = tmp_path_factory.mktemp("trained")
    flags = "--max_steps 120 --lr 0.02 --computation_order v2 --save_every 40 --drop 0 --dev_beam_size 1"
    assert call(TINY, flags, "--run_dir", folder / "run", "--cache_dir", folder / "cache").status == 0
    return folder / "run"


@pytest.fixture(scope="session")
def recorded():
    return data_or_skip(DATA / "sl", "the recorded Diplomacy games")


@pytest.fixture(scope="session")
def flickr():
    return data_or_skip(DATA / "caption", "the captions and their reference scores")


@pytest.fixture(scope="session")
def banks():
    return data_or_skip(DATA / "mrp", "the graph banks and mtool's scores")


@pytest.fixture(scope="session")
def games(tmp_path_factory):
    """Four short games with every kind of phase. In the first three, England now and then leaves an order out."""
    from tasks.sl import bots, play

    seats = [play.Player("noisy", bots.scripted(bots.distance_to_gain, noise=0.4))] * 7
    played = [json.loads(each.saved) for each in play.play(range(4), seats, seed=SEED_WITH_RETREATS, last_year=1903)]
    for phase in (phase for game in played[:3] for phase in game["phases"][1::4]):
        phase["orders"]["ENGLAND"] = (phase["orders"].get("ENGLAND") or [])[1:]
    assert {phase["name"][-1] for game in played for phase in game["phases"]} == set("MRA")
    path = tmp_path_factory.mktemp("games") / "games.jsonl"
    path.write_text("".join(json.dumps(game) + "\n" for game in played))
    return path


def pytest_terminal_summary(terminalreporter):
    def faults(outcome):
        reports = terminalreporter.stats.get(outcome, [])
        return sum(value for report in reports for name, value in report.user_properties if name == "faults")

    if injected := faults("passed") + faults("failed"):
        terminalreporter.write_line(f"{injected} faults injected, {faults('passed')} survived")
