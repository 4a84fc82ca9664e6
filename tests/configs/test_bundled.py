"""Every config that ships with the project loads, and every line of it takes effect."""

import importlib

import pytest
import yaml
from helpers import CPU, ROOT

from common.cli import config

BUNDLED = sorted(ROOT.glob("configs/*/*.yaml"))
# What a config leaves to the user, and cannot be checked without.
NEEDED = {"sl": ["--metadata_path", "metadata.json"], "caption": ["--init_from", "parent"]}


def test_every_script_has_a_demo_and_no_config_is_overlooked():
    scripts = {path.stem.removeprefix("train_") for path in ROOT.glob("train_*.py")}
    assert {path.parent.name for path in BUNDLED if path.stem == "demo"} == scripts
    assert {*ROOT.glob("configs/**/*.y*ml")} == {*BUNDLED}


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_bundled_config_loads_by_its_name_without_a_warning(path, monkeypatch):
    task = path.parent.name
    script = importlib.import_module(f"train_{task}")
    monkeypatch.setattr(config.log, "warning", lambda text, *values: pytest.fail(text % values))
    assert config.find_config(path.stem, task) == path

    args = script.parse_args(["--config", path.stem, *NEEDED.get(task, [])])
    actions = script.make_parser()._option_string_actions
    assert {actions[f"--{key}"].dest for key in yaml.safe_load(path.read_text())} <= args.given
    script.finalize_args(args, CPU)
    assert args.micro_batch
    assert task != "nmt" or args.max_steps
