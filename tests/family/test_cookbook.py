"""docs/editing.md, as its reader would use it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import helpers
import modes
import pytest
import torch
from helpers import ROOT, records, stored
from modes import MODES

from common.storage.records import read_records, validation_at
from tasks.nmt import demo

PAGE = (ROOT / "docs/editing.md").read_text()
RECIPES = dict(re.findall(r"^### ([^\n]+)\n(?:(?!^#).)*?```diff\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))


def apply(diff, folder):
    """To a copy that the verb `copy` makes. Returns the script's name."""
    name = re.search(r"^--- train_(\w+)\.py$", diff, re.MULTILINE)[1]
    if not Path(folder).exists():
        assert helpers.call("copy", folder, main=MODES[name].module.main).status == 0
    for part in re.split(r"^--- ", diff, flags=re.MULTILINE)[1:]:
        path, *hunks = part.split("@@\n")
        lines = [hunk.splitlines(keepends=True) for hunk in hunks]
        edits = [["".join(line[1:] or "\n" for line in hunk if line[0] != sign) for sign in "+-"] for hunk in lines]
        file = Path(folder, path.strip())
        helpers.edited_script(file, *edits, script=file)
    return name


def shell(commands):
    """With nothing of the project on Python's path."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    done = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_recipe_applies():
    assert len(RECIPES) == PAGE.count("```diff") == 6
    for number, diff in enumerate(RECIPES.values()):
        compile(Path(str(number), f"train_{apply(diff, str(number))}.py").read_text(), "recipe", "exec")


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_changes_the_model_alike_on_one_process_and_on_two(title):
    name = apply(RECIPES[title], "my_idea")
    mode = MODES[name]
    flags = f"{mode.flags} {mode.no_noise} --max_steps 8"
    script = f"my_idea/train_{name}.py"
    for processes in (1, 2):
        shell(" ".join(helpers.command(flags, f"--run_dir on{processes}", script=script, processes=processes)))
    modes.assert_same_to_rounding("on1", "on2")
    shell(f"python {script} eval --model on2")
    mode.train(flags)
    edited, plain = (stored(run, "best.pth")["model"] for run in ("on1", "run"))
    assert not all(key in edited and torch.equal(edited[key], plain[key]) for key in plain)
    assert [record["step"] for record in records("on1")] == [record["step"] for record in records()]


@pytest.mark.slow
def test_the_example_of_optuna():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert len(list(filter(None, example.splitlines()))) <= 10
    small = example.replace('config="demo"', 'config="demo", demo_pairs=300, isize=32')
    scope = {}
    exec(small, scope)
    losses = []
    for run in Path("runs/optuna").iterdir():  # BLEU chooses best.pth, so its loss need not be the run's lowest
        records = read_records(run / "metrics.jsonl")
        losses.append(validation_at(records, stored(run, "best.pth")["step"])["loss"])
    assert len(losses) == 2 and scope["study"].best_value == min(losses)


@pytest.mark.slow
def test_the_whole_ablation():
    copying, rest = re.findall(r"```sh\n(.*?)```", PAGE.partition("## A whole ablation")[2], re.DOTALL)
    assert helpers.call("copy project").status == 0
    os.chdir("project")
    Path("multi30k/data/task1/tok").mkdir(parents=True)
    for path, language in zip(demo.write(Path("text"), 400), ("en", "de"), strict=True):
        lines = Path(path).read_text().splitlines()
        for name, part in {"train": lines[:340], "val": lines[340:370], "test_2016_flickr": lines[370:]}.items():
            helpers.write(f"multi30k/data/task1/tok/{name}.lc.norm.tok.{language}", part)
    shell(copying)
    apply(RECIPES["Rotary positions"], "rotary")
    small = "--isize 32 --ff_hsize 32 --nlayer 1 --vocab_size 280 --max_steps 12 --warm_step 2 --tokens_optm 300"
    output = shell(rest.replace('--data_dir $DATA"', f'--data_dir $DATA {small}"'))
    table, paired = output[output.index(r"\begin") :].split("\n\n")
    assert "dev bleu" in table and "test (test2016) chrf" in table and table.count(r"$\pm$") == 10
    assert len(re.findall(r"^test2016 .* \d\.\d{3} \\\\$", paired, re.MULTILINE)) == 4
    assert Path("compare.png").exists()
