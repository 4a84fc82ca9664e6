"""Stored models: what they carry, and how their settings meet the user's."""

import copy
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common import checkpoints, config
from common.errors import InputError
from tasks.sl.orders import vocabulary

NEVER_INHERITED = {"device", "precision", "micro_batch", "compile", "num_dataloader_workers", "init_from"}


def carried() -> dict[str, Any]:
    """What every .pth holds besides its weights and settings: the order of each id, a line each."""
    return {"orders": "\n".join(vocabulary().names)}


def checked(content: dict[str, Any], path: str | Path) -> dict[str, Any]:
    if content.get("task") != "sl":
        raise InputError(f"{path}: is no Diplomacy model; it was trained by {content['script']}")
    if content["orders"] != carried()["orders"]:
        raise InputError(f"{path}: its orders are not those of the installed `diplomacy` package's standard map")
    return content


def read(path: str | Path | None, script: str) -> dict[str, Any]:
    if not path:
        raise InputError("name a run folder or a .pth checkpoint as --model")
    return checked(checkpoints.load_model(path, script), path)


def settings_under(content: dict[str, Any], args: Namespace, not_inherited: Collection[str]) -> Namespace:
    """The model's own settings, overridden by those that the user gave."""
    merged = copy.copy(args)
    config.inherit(merged, content["config"], content["config"].keys() - NEVER_INHERITED - set(not_inherited))
    return merged


def starting_weights(
    args: Namespace, saved: dict[str, Any] | None, architecture: Collection[str], script: str
) -> dict[str, Any] | None:
    """Those of `init_from`, unless the run has its own. A run begun so inherits that model's architecture."""
    if saved:
        checked(saved, "the run folder")
    if not args.init_from:
        return None
    start = saved or read(args.init_from, script)
    config.inherit(args, start["config"], architecture)
    return None if saved else start["model"]
