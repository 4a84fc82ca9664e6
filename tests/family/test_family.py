"""The five scripts read alike, and each can be copied and edited."""

import ast
import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, edited_script, launch, records, stored
from modes import MODES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SECTIONS = "Flags, Model, Loss and optimisers, Search, Evaluation, Training, From a notebook, The other verbs"
NAMES = (
    "make_parser complete training_loss make_optimizers evaluate train_step limit_reached validate train show_result "
    "build load predict run_prepare run_eval run_predict main"
)
LOSS_EDITS = {
    "nmt": ("model.smoothing.fused(states,", "model.smoothing.fused(3 * states,"),
    "seq2seq": ("F.cross_entropy(logits.float(),", "F.cross_entropy(3 * logits.float(),"),
    "sl": ("(losses * weights).sum()", "(losses.square() * weights).sum()"),
    "caption": ("return mixed(model, cross_entropy(model, m", "return -mixed(model, cross_entropy(model, m"),
    "mrp": ("(label_loss(reading.labels,", "(label_loss(reading.labels.square(),"),
}
each_script = pytest.mark.parametrize("name", MODES)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


@each_script
def test_same_order_and_names(name):
    source, names = MODES[name].script.read_text(), NAMES.split()
    assert re.findall(r"^# (.+) -{9,}$", source, re.MULTILINE) == SECTIONS.split(", ")
    assert [each for each in re.findall(r"^def (\w+)", source, re.MULTILINE) if each in names] == names
    assert {"--max_epochs", "--log_every"} <= set(MODES[name].module.make_parser()._option_string_actions)


def test_common_holds_only_what_two_scripts_need():
    users = {path.stem: set() for path in ROOT.glob("common/[a-z]*.py")}
    for name, mode in MODES.items():
        waiting = [mode.script, *ROOT.glob(f"tasks/{name}/*.py")]
        for path in waiting:
            for package, module in (each.split(".")[:2] for each in imports(path) if "." in each):
                assert package != "tasks" or (module == name and path.parent.name != "common"), path
                assert not package.startswith("train_"), path
                if package == "common" and name not in users[module]:
                    users[module].add(name)
                    waiting.append(ROOT / "common" / f"{module}.py")
    assert [module for module, names in users.items() if len(names) < 2] == ["compare"]  # a command of its own


@pytest.mark.slow
@each_script
def test_a_copy_with_another_loss_runs_under_torchrun_and_learns_otherwise(name):
    mode = MODES[name]
    flags = f"{mode.no_noise} --max_steps 4"
    copy = edited_script("my_idea.py", LOSS_EDITS[name], script=mode.script)
    result = launch(mode.flags, flags, "--run_dir mine", script=copy, processes=2)
    assert result.status == 0, result.err
    mode.train(flags)
    mine, plain = stored("mine"), stored()
    assert mine["script"] == "my_idea.py" and Path("mine/source/my_idea.py").read_text() == copy.read_text()
    assert not all(torch.allclose(mine["model"][key], each, atol=2e-4) for key, each in plain["model"].items())


@pytest.mark.slow
@each_script
def test_tensorboard_and_wandb_get_the_records_across_a_resume(name, monkeypatch):
    mode = MODES[name]
    monkeypatch.setenv("WANDB_MODE", "offline")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(Path.cwd()))
    for steps in (4, 8):
        result = launch(mode.flags, "--tensorboard --wandb --resume force --max_steps", steps, script=mode.script)
        assert result.status == 0, result.err
    key = next(key for key in records(having="skipped_updates")[0] if key.endswith("loss"))
    scalars = EventAccumulator("run/tensorboard").Reload().Scalars(key)
    assert [each.step for each in scalars] == [each["step"] for each in records(having=key)]
    assert [each.value for each in scalars] == pytest.approx([each[key] for each in records(having=key)])
    logs = list(Path("run/wandb").glob(f"offline-*-{stored()['run_id']}/*.wandb"))
    assert len(logs) == 2 and all(key.encode() in each.read_bytes() for each in logs)
