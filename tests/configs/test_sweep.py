import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPT, TINY, last_step, started, status, stored, wait_for

SWEEP = [sys.executable, str(ROOT / "configs/launch/sweep.py")]


def command(options, flags=""):
    return [*SWEEP, *options, "--", str(SCRIPT), *f"{TINY} --run_dir runs {flags}".split()]


def sweep(options, flags=""):
    return subprocess.run(command(options, flags), capture_output=True, text=True)


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_and_a_failed_point_stops_no_other():
    grid = ["--grid", "nlayer", "1", "2 1", "--grid", "nhead", "2", "7", "--jobs", "2"]
    with started(command(grid, "--max_steps 9999")) as job:
        wait_for(lambda: last_step("runs/nlayer=1,nhead=2") > 0)
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 75
    stopped_at = stored("runs/nlayer=1,nhead=2")["step"]

    done = sweep(grid, f"--max_steps {stopped_at + 1}")
    assert done.returncode == 1 and done.stderr.count("failed with status 2") == 2
    assert sorted(path.name for path in Path("runs").glob("*=2")) == ["nlayer=1,nhead=2", "nlayer=2%201,nhead=2"]
    assert all(status(run)["state"] == "finished" for run in Path("runs").glob("*=2"))
    assert f"at step {stopped_at}" in Path("runs/nlayer=1,nhead=2/train.log").read_text()
    assert stored("runs/nlayer=2%201,nhead=2")["config"]["nlayer"] == [2, 1]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--jobs 2", "at least one --grid"),
        ("--grid lr", "name each flag once"),
        ("--grid lr 1 --grid lr 2", "name each flag once"),
        ("--grid lr 0.1 fast", "'fast' is not a number"),
        ("--grid lr 1 1", "share a run folder"),
        ("--grid lr 1 --gpus=1", "unknown option"),
        (" ".join(f"--grid flag{n} 0 1 2 3 4 5 6 7 8 9" for n in range(5)), "the limit is 10,000"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_is_written(options, phrase):
    done = sweep(options.split())
    assert done.returncode == 2 and phrase in done.stderr and not list(Path().glob("*/*"))
