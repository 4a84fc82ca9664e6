"""Ordinary PyTorch, written into a copy of each script, does what it says."""

import io
import re
import signal
import subprocess
import tarfile
import textwrap
from pathlib import Path

import helpers
import modes
import pytest
import torch
from helpers import ROOT, assert_same_run, records, stored
from modes import MODES

from common.storage.records import plotted_keys, read_records

# Where an edit goes: before the first line that matches.
FLAGS = r"return parser$"
LOSSES = r"return losses$"
COUNTS = r"return counts$"
MODEL_BUILT = r"optimizers = make_optimizers\(model, args\)"
OPTIMIZERS_BUILT = r"state = TrainState\("
STATE_BUILT = r"run\.start\("
UPDATE = r"seed_noise\("
EXCHANGE = r"gradients\.all_reduce\(model, world\)"
UPDATE_MADE = r"state\.step \+= 1"
FIELDS = r"step: int = 0"
RELEASE = "1710ea547f6a9befe4453a6b7b609aa8cbc48e84"


@pytest.fixture(params=[name if name == "nmt" else pytest.param(name, marks=pytest.mark.slow) for name in MODES])
def mode(request):
    return MODES[request.param]


def edited(mode, edits, replacements=()):
    """The mode, with a copy of its script that has these lines added."""
    source = mode.script.read_text()
    for place, code in edits.items():
        lines = list(re.finditer(rf"^( +){place}", source, re.MULTILINE))
        for line in reversed(lines if place == UPDATE_MADE else [lines[0]]):  # caption has two kinds of update
            added = textwrap.indent(textwrap.dedent(code).strip() + "\n", line[1])
            source = source[: line.start()] + added + source[line.start() :]
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    Path("my_idea.py").write_text(source)
    return mode._replace(module=helpers.imported("my_idea.py"))


def parameters(run="run"):
    """Those that an optimiser holds, by name."""
    checkpoint = stored(run)
    names = [name.removeprefix("model.") for held in checkpoint["state"]["optimizers"] for name in held["names"]]
    return {name: checkpoint["model"][name] for name in names}


def moved(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_a_torch_scheduler_sets_the_rate_also_after_a_resume(mode):
    halt = "state.schedulers += [torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.0) for optimizer in optimizers]"
    mode = edited(mode, {STATE_BUILT: halt})
    weights = []
    for steps in (2, 3, 5):
        mode.train("--max_steps", steps)
        weights.append(parameters())
    assert moved(weights[0], weights[1]) and not moved(weights[1], weights[2])


@pytest.mark.parametrize("key", ["lr", "lr_factor"])
def test_a_group_has_its_own_rate(mode, key):
    mode = edited(mode, {OPTIMIZERS_BUILT: f"optimizers[-1].param_groups[-1][{key!r}] = 0.0"})
    mode.train("--max_steps 1")
    before = parameters()
    mode.train("--max_steps 4")
    optimizer = stored()["state"]["optimizers"][-1]
    group = {optimizer["names"][index].removeprefix("model.") for index in optimizer["param_groups"][-1]["params"]}
    assert group and not group & moved(before, parameters())
    assert group == before.keys() or moved(before, parameters())


def test_weights_freeze_and_thaw_at_any_step_and_stay_so_across_a_resume(mode):
    edits = {
        MODEL_BUILT: """
            matrices = [param for param in model.parameters() if param.ndim == 2 and param.requires_grad]
            for param in matrices[1::2]:
                param.requires_grad_(False)
        """,
        UPDATE: """
            if state.step == 2:
                for index, param in enumerate(matrices):
                    param.requires_grad_(index % 2 == 1)
        """,
    }
    mode = edited(mode, edits)
    weights = {}
    for steps in (1, 2, 3, 5):
        mode.train("--max_steps", steps)
        weights[steps] = parameters()
    thawed_by_name = {name.removeprefix("model."): now for name, now in stored()["state"]["requires_grad"].items()}
    thawed = {name for name, is_thawed in thawed_by_name.items() if is_thawed}
    frozen = thawed_by_name.keys() - thawed
    early, late = moved(weights[1], weights[2]), moved(weights[2], weights[5])
    assert early & frozen and not early & thawed
    assert late & thawed and not late & frozen
    assert moved(weights[3], weights[5]) & thawed


ADDED_GROUP = {
    OPTIMIZERS_BUILT: """
        model.late = nn.Parameter(torch.ones(3))
    """,
    UPDATE: """
        if state.step == 1:
            optimizers[0].add_param_group({"params": [model.late], "weight_decay": 0.0})
    """,
    LOSSES: 'losses["late"] = model.late.square().sum()',
    COUNTS: 'counts["late"] = 1',
}


def test_a_group_that_is_added_later_trains_and_resumes(mode):
    mode = edited(mode, ADDED_GROUP)
    mode.train("--max_steps 4 --run_dir unbroken")
    mode.train("--max_steps 1")
    assert torch.equal(stored()["model"]["late"], torch.ones(3))
    mode.train("--max_steps 2")
    mode.train("--max_steps 4")
    assert (stored()["model"]["late"] < 1).all()
    torch.testing.assert_close(stored()["model"], stored("unbroken")["model"], rtol=0, atol=0)


@pytest.mark.slow
def test_replicas_stay_equal(mode):
    edits = {
        MODEL_BUILT: """
            import numpy
            first = next(param for param in model.parameters() if param.requires_grad)
            first.data += torch.from_numpy(numpy.random.default_rng().normal(0, 0.1, first.shape))
            model.norm_of_mine = nn.BatchNorm1d(2)
        """,
        EXCHANGE: """
            model.norm_of_mine(torch.randn(4, 2)).pow(3).sum().backward()
            for param in model.parameters():
                if param.grad is not None:
                    param.grad = param.grad + 0.01 * torch.randn_like(param)
        """,
        r"run\.finish\(\)": 'torch.save(model.state_dict(), f"weights{world.rank}")',
    }
    mode = edited(mode, edits | ADDED_GROUP)
    assert modes.run(mode, "--max_steps 3", processes=2) == [0, 0], modes.log()
    first, second = torch.load("weights0"), torch.load("weights1")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["norm_of_mine.running_mean"].any() and (first["late"] != 1).all()


def test_the_seed_fixes_what_numpy_and_python_draw(mode):
    noise = "next(model.parameters()).data += 0.1 * __import__('random').random() * __import__('numpy').random.rand()"
    mode = edited(mode, {MODEL_BUILT: noise, UPDATE_MADE: noise})
    mode.train("--max_steps 2")
    mode.train("--max_steps 2 --run_dir again")
    assert_same_run("run", "again")


def test_main_restores_the_signal_handlers(mode):
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP
    before = list(map(signal.getsignal, numbers))
    mode.train("--max_steps 1")
    assert list(map(signal.getsignal, numbers)) == before


def test_a_new_flag_is_stored_inherited_checked_and_in_the_key_of_every_cache(mode):
    mode = edited(mode, {FLAGS: 'parser.add_argument("--mine", type=float, default=1.0)'})
    flags = f"{mode.own_data(0)} --max_steps 1"
    mode.train(flags, "--mine 0.25")
    caches = set(Path("cache").rglob("*.h5"))
    assert caches and mode.module.load("run").args.mine == 0.25
    assert mode.call(flags).refused("mine was 0.25")
    mode.train(flags, "--run_dir child --init_from run")
    assert stored("child")["config"]["mine"] == 0.25
    for path in caches:  # whoever opens one of these again builds it anew, and says so
        path.write_bytes(b"")
    assert "fails its checksum" not in mode.train(flags, "--run_dir other").err
    assert all(path.stat().st_size == 0 for path in caches)


def test_a_new_loss_is_two_lines(mode):
    term = 'losses["z"] = sum(param.square().sum() for param in model.parameters())'
    flags = "--max_steps 2 --log_every 1"
    mode.train(flags, "--run_dir plain")
    assert edited(mode, {LOSSES: term}).call(flags, "--run_dir uncounted").status == 1
    assert "the loss 'z' has no count" in helpers.status("uncounted")["reason"]

    edited(mode, {LOSSES: term, COUNTS: 'counts["z"] = 1'}).train(flags)
    (key,) = {key for record in records() for key in record if re.search(r"train.z_loss", key)}
    assert len(records(having=key)) == 2 and moved(parameters("plain"), parameters())
    assert any(key in plotted_keys(panel, read_records(Path("run/metrics.jsonl"))) for panel in stored()["curves"])


def test_the_average_that_is_validated_is_the_one_that_is_kept(mode):
    edits = {
        FIELDS: "average: Any = None",
        STATE_BUILT: "state.average = torch.optim.swa_utils.AveragedModel(model)",
        UPDATE_MADE: "state.average.update_parameters(state.model)",
    }
    mode = edited(mode, edits, [("validate(run, state, model,", "validate(run, state, state.average.module,")])
    mode.train("--max_steps 1 --run_dir broken")
    mode.train("--max_steps 3 --run_dir broken")
    mode.train("--max_steps 3")
    torch.testing.assert_close(stored("broken")["state"]["average"], stored()["state"]["average"], rtol=0, atol=0)
    best = stored(name="best.pth")
    average = {name: stored()["state"]["average"][f"module.{name}"] for name in best["model"]}
    assert best["step"] == 3 and not moved(best["model"], average) and moved(best["model"], stored()["model"])


def repeat_from_source(script, *flags):
    """With nothing of this project on the path."""
    command = helpers.command(*flags, script=Path("run/source", script))
    done = subprocess.run([*command, "--run_dir", "again"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_same_run("run", "again")


@pytest.mark.slow
def test_a_runs_source_repeats_the_run_by_itself(mode, monkeypatch):
    edited(mode, ADDED_GROUP).train("--max_steps 3")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    repeat_from_source("my_idea.py", "--config run/config.yaml")


@pytest.mark.slow
def test_an_edited_script_of_the_first_release_runs_from_its_source(monkeypatch):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the project has no history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as release:
        release.extractall("release", filter="data")
    copy = helpers.edited_script(
        "release/my_idea.py", (".relu_()", ".relu().square()"), script=Path("release/train_nmt.py")
    )
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run(helpers.command(helpers.TINY, "--max_steps 3 --run_dir run", script=copy), check=True)
    Path("release").rename("gone")
    repeat_from_source("my_idea.py", "--config run/config.yaml")
