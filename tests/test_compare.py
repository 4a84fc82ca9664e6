import csv
import shutil
import statistics
from pathlib import Path

import pytest
from helpers import call, records, stored, train
from modes import MODES

from common import compare


def table(*arguments):
    return list(csv.DictReader(call("--csv", *arguments, main=compare.main).lines))


def test_seeds_share_a_row_and_only_real_differences_show():
    for lr in (0.005, 0.02):
        for seed in (1, 2):
            train(f"--max_steps 12 --lr {lr} --seed {seed} --micro_batch {200 * seed}", run=f"runs/$\\x{lr}$ {seed}")
    rows = table("runs --picture curves.svg")
    assert [(row["lr"], row["runs"]) for row in rows] == [("0.005", "2"), ("0.02", "2")]
    assert list(rows[0])[:5] == ["row", "first_run", "runs", "lr", "loss"]
    losses = [min(each["loss"] for each in records(run, "loss")) for run in Path("runs").glob("*0.02*")]
    assert float(rows[1]["loss"]) == pytest.approx(statistics.mean(losses))
    assert float(rows[1]["loss_std"]) == pytest.approx(statistics.stdev(losses))
    assert "2: lr 0.02" in Path("curves.svg").read_text()
    assert f"{statistics.mean(losses):.4g} ± " in call("runs --picture none", main=compare.main).lines[2]
    assert [row["runs"] for row in table("runs --ignore lr --picture none")] == ["4"]
    assert not Path("compare.png").exists()


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_every_scripts_runs_compare(mode):
    mode.train("--max_steps 8")
    shutil.copytree("run", "longer")
    mode.train("--max_steps 9 --run_dir longer --resume force")
    short, longer = table("run longer")
    assert (short["max_steps"], longer["max_steps"]) == ("8", "9") and list(short)[3] == "max_steps"
    assert float(short["step"]) == stored(name="best.pth")["step"] and len(short) > 6
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


def test_what_is_no_run_is_named():
    train("--max_steps 2")
    assert call("nowhere", main=compare.main).refused("nowhere", "no run folder")
    assert call("run --metrics belu", main=compare.main).refused("belu", "loss")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write("oops\n")
    assert call("run", main=compare.main).refused("metrics.jsonl", "line 3")
