"""Stored Diplomacy models: what they carry, and which of their settings a later command takes over."""

from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common import stored
from common.errors import InputError
from common.logs import log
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


def settings_under(content: dict[str, Any], args: Namespace, not_inherited: Collection[str]) -> Namespace:
    own = {"num_dataloader_workers", *not_inherited}
    if args.given & {"data_dir", "train_set_path"}:
        own |= {"data_dir", "train_set_path", "val_set_path"}
    if args.scoring == "dss" and content["config"]["num_scoring_systems"] == 1:
        log.warning("--scoring dss: this model learned sum-of-squares values only")
    if args.press and not content["config"]["metadata_path"]:
        log.warning("--press: this model was trained without metadata, and so has never seen that input set")
    return stored.settings_under(content, args, own)


def starting_weights(
    args: Namespace, saved: dict[str, Any] | None, architecture: Collection[str], script: str
) -> dict[str, Any] | None:
    """Those of `init_from`, unless the run has its own."""
    if start := stored.origin(args, saved, architecture, script, "sl"):
        checked(start, "the run folder" if saved else args.init_from)
    return start["model"] if start and not saved else None
