"""From a copy to a table, in each script: `copy`, `fit`, layered configs, `test` and `compare`."""

import csv
import json
import os
import subprocess
from pathlib import Path

import caption_helpers
import helpers
import mrp_helpers
import pytest
import yaml
from helpers import records, status, stored, write
from modes import MODES

from common.cli.errors import InputError
from common.compare.command import main as compare
from tasks.nmt import demo as nmt_demo
from tasks.sl import demo as sl_demo

each_script = pytest.mark.parametrize("name", MODES)


def parallel_text():
    sides = (Path(path).read_text().splitlines()[-20:] for path in nmt_demo.write(Path("text"), 300))
    return f"--input {write('held.en', next(sides))} --reference {write('held.de', next(sides))}"


def photos():
    rows = [f"{name},a red square,factual" for name in caption_helpers.photos("photos", 3)]
    return f"--images photos --input {write('held.csv', ['image,caption,style', *rows])}"


TEST_SETS = {
    "nmt": (parallel_text, "bleu"),
    "seq2seq": (
        lambda: f"--input {write('held.csv', [f'{2 * x},{3 * x},{x}' for x in range(1, 9)])}",
        "valid_arithmetic_acc",
    ),
    "sl": (lambda: f"--input {sl_demo.write_unseen(Path('games'), 2)} --test_name held", "p_accuracy"),
    "caption": (photos, "ROUGE_L"),
    "mrp": (
        lambda: f"--input {mrp_helpers.write_graphs('held.mrp', [mrp_helpers.made_up('amr', x) for x in range(4)])}",
        "f1",
    ),
}


@each_script
def test_test_scores_are_kept_with_each_run_and_compared(name):
    mode = MODES[name]
    make_test_set, key = TEST_SETS[name]
    for steps in (1, 2):
        mode.train(f"--max_steps {steps} --run_dir runs/{steps}")
    flags, before = make_test_set(), records("runs/1")
    lines = [json.loads(line) for line in helpers.call("test --model runs", flags, main=mode.module.main).lines]
    assert [(line["run"], line["test"]) for line in lines] == [("runs/1", "held"), ("runs/2", "held")]
    assert records("runs/1") == before

    kept = json.loads(Path("runs/2/test/held.json").read_text())
    for metric, pairs in kept["ratios"].items():  # what the bootstrap resamples is the metric itself
        numerator, denominator = map(sum, zip(*pairs, strict=True))
        assert numerator / denominator == pytest.approx(lines[1][metric], rel=1e-5)
    table, paired = helpers.call("runs --csv --picture none --paired 1 2", main=compare).out.split("\n\n")
    assert [float(row[f"test/held/{key}"]) for row in csv.DictReader(table.splitlines())] == [
        line[key] for line in lines
    ]
    (row,) = (row for row in csv.DictReader(paired.splitlines()) if row["metric"] == key)
    assert float(row["difference"]) == pytest.approx(lines[1][key] - lines[0][key]) and 0 < float(row["p"]) <= 1


def test_a_test_set_is_no_validation_set_and_goes_with_one_best_model():
    test_set = parallel_text()
    helpers.train("--max_steps 2 --dev_src held.en --dev_tgt held.de", run="seen")
    assert helpers.call("test --model seen", test_set).refused("is the dev_src", "no test set")
    helpers.train("--max_steps 2")
    assert helpers.call("test --model run").refused("--input")
    assert helpers.call("test --model run", test_set).status == 0
    assert "test (held) bleu" in helpers.call("run --picture none", main=compare).out
    write("held.de", ["other"] * 20)
    assert helpers.call("test --model run", test_set).refused("other data", "--test_name")
    helpers.train("--max_steps 10")
    result = helpers.call("run --picture none", main=compare)
    assert "test again" in result.err and "test (held)" not in result.out


@each_script
def test_fit_takes_keywords_and_returns_the_best_validation(name):
    mode = MODES[name]
    args = mode.module.parse_args(mode.flags.split())
    write("base.yaml", [yaml.safe_dump({key: getattr(args, key) for key in args.typed if key != "verb"})])
    write("mine.yaml", ["seed: 7", "max_steps: 9"])
    metrics = mode.module.fit(config=["base.yaml", "mine.yaml"], max_steps=2, run_dir="mine")
    assert (stored("mine")["config"]["seed"], stored("mine")["step"]) == (7, 2)
    assert metrics == records("mine")[-1] | {"run_dir": "mine"} and metrics["kind"] == "valid"
    with pytest.raises(InputError, match="unknown flag --nonsense"):
        mode.module.fit(nonsense=1)


@pytest.mark.slow
@each_script
def test_a_copy_runs_from_anywhere_by_itself(name):
    mode = MODES[name]
    assert helpers.call("copy ideas/mine", main=mode.module.main).status == 0
    assert helpers.call("copy ideas/mine", main=mode.module.main).refused("is there already")
    assert [path.name for path in Path("ideas/mine/tasks").iterdir() if path.is_dir()] == [name]
    assert Path("ideas/mine/configs", name, "demo.yaml").exists()
    Path("elsewhere").mkdir()
    command = helpers.command(mode.flags, "--max_steps 2", script=Path("../ideas/mine", mode.script.name))
    done = subprocess.run(command, cwd="elsewhere", env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0 and status("elsewhere/run")["state"] == "finished", done.stderr
    mode.train("--max_steps 3 --run_dir elsewhere/run")  # it is the same experiment as long as it is not edited
