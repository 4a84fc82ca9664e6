"""Stored Diplomacy models: what they carry, and which of their settings a later command takes over."""

import copy
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common.cli.errors import InputError
from common.storage import stored
from tasks.sl.orders import vocabulary


def carried() -> dict[str, Any]:
    """What every .pth holds besides its weights and settings: the order of each id, a line each."""
    return {"orders": "\n".join(vocabulary().names)}


def checked(content: dict[str, Any], path: str | Path | None) -> dict[str, Any]:
    if content["orders"] != carried()["orders"]:
        raise InputError(f"{path}: its orders are not those of the installed `diplomacy` package's standard map")
    return content


def read(path: str | Path | None, script: str) -> dict[str, Any]:
    return checked(stored.read(path, script, "sl"), path)


def settings_under(
    content: dict[str, Any], args: Namespace, not_inherited: Collection[str], fixed: Collection[str]
) -> Namespace:
    """The model's settings under the user's. Those that are `fixed` stay the model's, whatever a config holds."""
    trained = content["config"]
    for name in sorted(args.typed.intersection(fixed)):
        if name in trained and getattr(args, name) != trained[name]:
            raise InputError(
                f"--{name} was {trained[name]} in training, and {args.verb} cannot change it; leave it out"
            )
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
    args = copy.copy(args)
    args.given = args.given - set(fixed)
    own = {"num_dataloader_workers", *not_inherited}
    if args.given & {"data_dir", "train_set_path"}:
        own |= {"data_dir", "train_set_path", "val_set_path"}
    return stored.settings_under(content, args, own)


def starting_weights(
    args: Namespace, saved: dict[str, Any] | None, architecture: Collection[str], script: str
) -> dict[str, Any] | None:
    """Those of `init_from`, unless the run has its own."""
    if start := stored.origin(args, saved, architecture, script, "sl"):
        checked(start, "the run folder" if saved else args.init_from)
    return start["model"] if start and not saved else None
