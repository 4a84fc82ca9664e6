import csv
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from helpers import call, records, stored, train
from modes import MODES

from common.compare import bootstrap
from common.compare import command as compare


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


def test_only_finished_runs_with_a_seed_each_share_a_row():
    for name, flags in [("a", "--seed 1"), ("b", "--seed 2"), ("b", "--seed 2 --resume restart")]:
        train("--max_steps 3", flags, run=f"runs/{name}")
    assert [row["runs"] for row in table("--picture none", *Path("runs").iterdir())] == ["2"]
    train("--max_steps 3 --seed 3 --max_minutes 1e-9", run="runs/c")
    shutil.copytree("runs/a", "runs/d")
    rows = [(row["first_run"], row["runs"], row["state"]) for row in table("runs --picture none")]
    assert rows == [("runs/a", "2", "finished"), ("runs/c", "1", "paused"), ("runs/d", "1", "repeat of runs/a")]
    assert call("runs --picture runs/a/curves.png", main=compare.main).refused("belongs to the run")


def test_a_folders_name_is_no_formula():
    train("--max_steps 1", run="=1+1")
    assert table("=1+1 --picture none")[0]["first_run"] == "'=1+1"


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_every_scripts_runs_compare(mode):
    mode.train("--max_steps 8")
    shutil.copytree("run", "longer")
    mode.train("--max_steps 9 --run_dir longer --resume force")
    short, longer = table("run longer")
    assert (short["max_steps"], longer["max_steps"]) == ("8", "9") and list(short)[3] == "max_steps"
    assert float(short["step"]) == stored(name="best.pth")["step"] and len(short) > 6
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


def test_markdown_and_latex_have_even_digits_and_keep_names_as_text():
    for lr in (0.005, 0.02):
        train(f"--max_steps 5 --lr {lr}", run=f"runs/a_b|{lr}%")
    header, rule, *rows = call("runs --picture none --format markdown", main=compare.main).lines
    assert "dev loss" in header and set(rule) == set("|-: ") and all(r"a_b\|0.0" in row for row in rows)
    header, *rows = (
        line.split("&") for line in call("runs --picture none --format latex", main=compare.main).lines[2:6]
    )
    losses = [row[[title.strip() for title in header].index("dev loss")].strip() for row in rows[1:]]
    assert r"a\_b\textbar{}0.005\%" in rows[1][1] and [len(loss) for loss in losses] == [5, 5]


def test_the_bootstrap_rejects_as_often_as_its_level_and_finds_a_real_gain(monkeypatch):
    monkeypatch.setattr(bootstrap, "SAMPLES", 199)
    rng = np.random.default_rng(0)

    def system(accuracy):
        return np.stack([rng.random(200) < accuracy, np.ones(200)], axis=1)

    equal = np.array([bootstrap.p_value(system(0.5), system(0.5)) for _ in range(200)])
    assert 0.01 <= (equal < 0.05).mean() <= 0.1 and 0.4 < np.median(equal) < 0.6
    assert bootstrap.p_value(system(0.5), system(0.8)) < 0.02
    assert bootstrap.p_value(same := system(0.5), same) == 1


def test_what_is_no_run_is_named():
    train("--max_steps 2")
    assert call("nowhere", main=compare.main).refused("nowhere", "no run folder")
    assert call("run --metrics belu", main=compare.main).refused("belu", "loss")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write("oops\n")
    assert call("run", main=compare.main).refused("metrics.jsonl", "line 3")
