"""What a run folder records, keeps and gives away, in all five scripts."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, call, records, status, stored, train, write
from modes import MODES

from common.storage import experiment
from tasks.nmt import demo


def contents(folder):
    unstable = "train.log", "status.json", ".lock", "curves.png"
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and set(path.parts).isdisjoint(unstable)]
    return {path: path.read_bytes() for path in paths}


def launches(folder="run"):
    return list(map(json.loads, Path(folder, "source/launches.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_runs_life(mode, monkeypatch):
    """It is launched again when finished, copied, and resumed on a damaged cache; and its best model is shared."""
    here = Path.cwd()
    flags = [here / word if Path(word).exists() else word for word in mode.own_data(4).split()]
    flags = [word for word in flags if word != "--skip_validation"] + ["--skip_validation"] * ("sl" in mode.script.name)
    flags += ["--cache_dir", here / "cache", "--run_dir", here / "run", "--max_steps 2"]
    mode.train(*flags)
    for path in Path("run").glob("*.pth"):
        with zipfile.ZipFile(path) as archive:
            assert not any(str(here).encode() in archive.read(name) for name in archive.namelist()), path

    before, launch = contents("run"), status()["launch"]
    monkeypatch.setattr(experiment, "_git_commit", lambda: "later")
    assert "nothing to train" in mode.train(*flags, "--micro_batch 7").err
    assert contents("run") == before and status()["launch"] == launch

    for copy in ("copy", "damaged"):
        shutil.copytree("run", copy)
        result = call(f"--config {copy}/config.yaml --max_steps 4", main=mode.module.main)
        assert result.status == 0 and stored(copy)["step"] == 4, result.err
        for path in Path("cache").rglob("*.h5"):
            content = path.read_bytes()
            path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert contents("run") == before
    torch.testing.assert_close(stored("damaged")["model"], stored("copy")["model"], rtol=0, atol=0)
    first, second = launches("copy")
    assert (first["step"], second["step"], second["git_commit"], second["threads"]) == (0, 2, "later", 1)
    assert second["command"] == f"{mode.script.name} --config copy/config.yaml --max_steps 4"

    shutil.copy("run/checkpoint.pth", "shared.pth")
    assert mode.module.predict(mode.module.load("shared.pth"), [mode.item()])
    assert call("eval --model shared.pth", main=mode.module.main).status in (0, 2)


def test_source_holds_only_code_and_keeps_its_mode(monkeypatch):
    for folder in ("common", "tasks"):
        shutil.copytree(ROOT / folder, Path("clone", folder))
    for name in (".env", "token.txt", "private.py"):
        write(f"clone/tasks/nmt/{name}", ["SECRET = 1"]).chmod(0o600)
    monkeypatch.setattr(experiment, "ROOT", Path("clone").absolute())
    train("--max_steps 0")
    copied = {path.name: path.stat().st_mode & 0o777 for path in Path("run/source/tasks/nmt").iterdir()}
    assert copied["private.py"] == 0o600 and all(name.endswith(".py") for name in copied)


def test_damaged_bookkeeping_and_a_cut_off_best_model_are_mended():
    train("--max_steps 4 --save_every 2")
    best = stored(name="best.pth")
    Path("run/best.pth").write_bytes(Path("run/best.pth").read_bytes()[:999])
    assert call("eval --model run").refused("best.pth: is damaged", "checkpoint.pth")
    assert "written again" in train("--max_steps 4 --save_every 2").err
    Path("run/.undo/published.json").write_text("")
    train("--max_steps 4 --save_every 2")
    torch.testing.assert_close(stored(name="best.pth")["model"], best["model"], rtol=0, atol=0)
    assert stored(name="periodic-2.pth")["step"] == 2 and not list(Path("run").glob("*.old-*"))


def test_a_model_that_the_run_did_not_write_is_set_aside():
    Path("run").mkdir()
    write("run/periodic-2.pth", ["mine"])
    train("--max_steps 2 --save_every 2")
    assert Path("run/periodic-2.pth.old-1").read_text() == "mine\n" and stored(name="periodic-2.pth")["step"] == 2


def test_bests_start_anew_when_the_validation_set_changes():
    source, target = (Path(path).read_text().splitlines() for path in demo.write(Path("text"), 20))
    flags = "--max_steps 6 --dev_src dev.src --dev_tgt dev.tgt"
    write("dev.src", source), write("dev.tgt", target)
    train(flags)
    write("dev.tgt", [line[::-1] for line in target])
    assert call("eval --model run").refused("has changed", "--input")
    assert call(TINY, flags, "--run_dir run").refused("has changed")
    train(flags, "--resume force")
    *_, easy, hard = records(having="loss")
    assert (easy["step"], hard["step"]) == (6, 6) and hard["loss"] > easy["loss"]
    assert stored()["shelf"]["bests"]["loss"] == hard["loss"]
    assert call("eval --model run").json["loss"] == pytest.approx(hard["loss"], rel=1e-4)
    assert stored(name="until-6-best.pth")["data"] != stored(name="best.pth")["data"]
