"""Stored Diplomacy models: what they carry, and which of their settings a later command takes over."""

import copy
from argparse import Namespace
from pathlib import Path
from typing import Any

from common.cli.errors import InputError
from common.cli.roles import Role
from common.storage import stored
from common.storage.stored import Checkpoint
from tasks.sl.orders import vocabulary

# `eval` may change these, since they shape its targets. Choosing orders takes them as what the model has learned.
FIXED_FOR_ORDERS = "waive_builds", "metadata_path", "num_scoring_systems"


def metadata() -> dict[str, Any]:
    """What every .pth holds besides its weights and settings: the order of each id, a line each."""
    return {"orders": "\n".join(vocabulary().names)}


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.content["orders"] != metadata()["orders"]:
        raise InputError(
            f"{checkpoint.path}: its orders are not those of the installed `diplomacy` package's standard map"
        )
    return checkpoint


def read(path: str | Path | None, script: str) -> Checkpoint:
    return _checked(stored.read(path, script, "sl"))


def starting_point(args: Namespace, saved: Checkpoint | None, script: str) -> Checkpoint | None:
    """The run's own checkpoint, else `init_from`."""
    return stored.starting_point(args, _checked(saved) if saved else None, lambda path: read(path, script))


def settings_under(checkpoint: Checkpoint, args: Namespace) -> Namespace:
    """The model's own settings, under those that the user gave."""
    _check_abilities(checkpoint.settings, args)
    args = copy.copy(args)
    if args.verb != "eval":
        args.roles = args.roles | {name: args.roles[name] | Role.FIXED for name in FIXED_FOR_ORDERS}
    not_restored = {"seed"}
    if args.given & {"data_dir", "train_set_path"}:
        not_restored |= {"data_dir", "train_set_path", "val_set_path"}
    return stored.settings_for(checkpoint, args, not_restored)


def _check_abilities(trained: dict[str, Any], args: Namespace) -> None:
    if args.scoring == "dss" and trained["num_scoring_systems"] == 1:
        raise InputError(
            "--scoring dss: this model learned sum-of-squares scores only. "
            "Leave it out, or train with --num_scoring_systems 2"
        )
    if args.press and not trained["metadata_path"]:
        raise InputError(
            "--press: this model never saw which games had press. Leave it out, or train with --metadata_path"
        )
    if not trained["has_policy"] and (args.alternatives or (args.force and not trained["with_order_conditioning"])):
        raise InputError("--force and --alternatives are about orders, and this model has no policy")
