"""What a run folder records, keeps and gives away, in all five scripts."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import TINY, call, status, stored, train
from modes import MODES

from common.storage import code
from common.storage.lock import Lock


def contents(folder):
    unstable = "train.log", "status.json", ".lock", "curves.png"
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and set(path.parts).isdisjoint(unstable)]
    return {path: path.read_bytes() for path in paths}


def launches(folder="run"):
    return list(map(json.loads, Path(folder, "source/launches.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.pictures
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
    monkeypatch.setattr(code, "commit", lambda: "later")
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


def test_a_folder_of_the_users_is_not_overwritten():
    Path("mine").mkdir()
    Path("mine/status.json").write_text("{}")
    assert call(TINY, "--run_dir mine --resume restart").refused("no run folder")


def test_with_no_sound_checkpoint_nothing_is_overwritten():
    train("--max_steps 2")
    for path in Path("run").glob("checkpoint*"):
        path.write_bytes(b"junk")
    assert call(TINY, "--run_dir run").refused("damaged", "--resume restart")
    assert stored(name="best.pth")["step"] == 2


def test_a_busy_folder_is_not_moved_aside(toy):
    toy.train("--max_steps 1")
    lock = Lock(Path("run/.lock"))
    assert toy.call("--resume restart").refused("in use", str(os.getpid()))
    assert lock.held()
    lock.release()


def test_what_a_killed_writer_left_is_cleared_away(toy):
    toy.train("--max_steps 1")
    for folder in ("run", "run/.undo"):
        Path(folder, ".partial-0-best.pth").touch()
    toy.train("--max_steps 1")
    assert not list(Path("run").rglob(".partial-*"))
