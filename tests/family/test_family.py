"""The five scripts read alike, and each can be copied and edited."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from helpers import ROOT, launch, records, stored
from modes import MODES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SECTIONS = "Flags, Model, Loss and optimisers, Search, Evaluation, Training, From a notebook, The other verbs"
NAMES = (
    "make_parser parse_args finalize_args training_loss loss_counts make_optimizers make_schedulers evaluate "
    "train_step limit_reached validate train show_result build load predict run_prepare run_eval run_predict main"
)
SIGNATURES = {"training_loss": "model batch", "loss_counts": "model examples", "train_step": "state batches world"}
TORCH_CALLS = ".backward()", "gradients.all_reduce(", "optimizer.step()", "scheduler.step()"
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


@each_script
def test_one_shape_for_the_loss_and_the_step(name):
    module = MODES[name].module
    for function, parameters in SIGNATURES.items():
        assert list(inspect.signature(getattr(module, function)).parameters) == parameters.split()
    step = inspect.getsource(module.train_step)
    if name == "mrp":
        step = inspect.getsource(module.sum_gradients) + step
    assert [call for call in TORCH_CALLS if call in step] == list(TORCH_CALLS)


@each_script
def test_every_flag_has_a_role_and_a_help_text(name):
    parser = MODES[name].module.make_parser()
    settings = vars(parser.parse_args([])).keys() - {"verb", "config"}
    assert settings - parser.roles.keys() == set()
    assert all(action.help for action in parser._actions)


def module_file(name):
    path = ROOT / f"{name.replace('.', '/')}.py"
    return path if path.exists() else None


def test_common_holds_only_what_two_scripts_need():
    users = {path: set() for path in ROOT.glob("common/**/[a-z]*.py")}
    for name, mode in MODES.items():
        waiting = [mode.script, *ROOT.glob(f"tasks/{name}/**/*.py")]
        for path in waiting:
            for imported in imports(path):
                assert not imported.startswith("train_"), path
                if imported.startswith("tasks."):
                    assert imported.split(".")[1] == name and path not in users, path
                file = module_file(imported) or module_file(imported.rpartition(".")[0])
                if file in users and name not in users[file]:
                    users[file].add(name)
                    waiting.append(file)
    assert {path.parent.name for path, names in users.items() if len(names) < 2} == {"compare"}  # a command of its own


@pytest.mark.parametrize(
    "init",
    sorted([*ROOT.glob("common/**/__init__.py"), *ROOT.glob("tasks/**/__init__.py")]),
    ids=lambda path: path.parent.name,
)
def test_each_package_maps_its_modules(init):
    modules = {path.stem for path in init.parent.glob("[a-z]*.py")}
    packages = {path.parent.name for path in init.parent.glob("*/__init__.py")}
    mapped = set(re.findall(r"^ *(\w+)(?:\.py|/)? {2,}\S", init.read_text(), re.MULTILINE))
    assert mapped >= modules | packages
    assert all(list(init.parent.glob(f"{name}*")) for name in mapped)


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
