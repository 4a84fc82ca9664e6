"""How a stored model's settings meet the user's, by each flag's role."""

from pathlib import Path

import pytest
import torch
from helpers import CPU, write
from torch import nn

from common.cli.errors import InputError
from common.storage import stored
from common.storage.stored import Checkpoint

FLAGS = {"launch_flag", "free_flag", "training_flag", "validation_flag", "data_flag", "model_flag", "no_role"}


def checkpoint(value="stored", **others):
    return Checkpoint("run", {"config": dict.fromkeys(FLAGS, value) | others})


def having(args, value):
    return {name for name in FLAGS if getattr(args, name) == value}


def typed(names):
    return " ".join(f"--{name} mine" for name in names)


def test_a_stored_model_brings_all_its_settings_but_those_of_a_launch(toy):
    args = toy.parse()
    merged = stored.settings_for(checkpoint(unknown_here=1), args)
    assert having(merged, "stored") == FLAGS - {"launch_flag"} and merged.unknown_here == 1
    assert having(args, "default") == FLAGS
    assert stored.settings_for(checkpoint(), args, not_restored=["no_role"]).no_role == "default"


def test_the_users_settings_win_except_over_a_part_of_the_model(toy):
    others = FLAGS - {"model_flag"}
    config = write("config.yaml", [f"{name}: mine" for name in FLAGS])
    for args in (toy.parse(typed(others), "--model_flag stored"), toy.parse("--config", config)):
        merged = stored.settings_for(checkpoint(), args)
        assert having(merged, "mine") == others and merged.model_flag == "stored"
    with pytest.raises(InputError, match="--model_flag was stored in training"):
        stored.settings_for(checkpoint(), toy.parse("--model_flag mine"))


def test_a_stored_cache_folder_serves_only_where_it_exists(toy):
    Path("here").mkdir()
    for trained_with, expected in [("here", "here"), ("elsewhere", "cache")]:
        assert stored.settings_for(checkpoint(cache_dir=trained_with), toy.parse()).cache_dir == expected


def test_init_from_hands_on_the_models_flags_and_those_without_a_role(toy):
    args, parent = toy.parse("--init_from parent"), checkpoint()
    assert stored.starting_point(args, None, {"parent": parent}.get) is parent
    assert having(args, "stored") == {"model_flag", "no_role"}

    args = toy.parse("--init_from parent", typed(FLAGS))
    stored.starting_point(args, None, {"parent": parent}.get)
    assert having(args, "mine") == FLAGS


def test_a_resumed_run_needs_its_parent_no_more_and_inherits_only_if_it_had_one(toy):
    saved = checkpoint("saved")
    for arguments, inherited in [("--init_from gone", {"model_flag", "no_role"}), ("", set())]:
        args = toy.parse(arguments)
        assert stored.starting_point(args, saved, pytest.fail) is saved
        assert having(args, "saved") == inherited
    assert stored.starting_point(toy.parse(), None, pytest.fail) is None


def test_a_folder_means_its_best_model_and_building_draws_no_random_numbers(toy):
    toy.train("--max_steps 3")
    best = stored.read("run", "toy_script.py", "toy")
    before = torch.get_rng_state()
    model = stored.build(best, lambda: nn.Linear(3, 1), CPU)
    assert best.content["step"] == 2 and not model.training and torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(model.state_dict(), best.weights, rtol=0, atol=0)

    with pytest.raises(InputError, match="do not fit"):
        stored.build(best, lambda: nn.Linear(4, 1), CPU)
    with pytest.raises(InputError, match=r"no model of train_nmt\.py"):
        stored.read("run", "train_nmt.py", "nmt")
    Path("run/best.pth").unlink()
    assert stored.read("run", "toy_script.py", "toy").content["step"] == 3
