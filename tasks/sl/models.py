"""Stored models: what they carry, and how their settings meet the user's."""

import copy
import os
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common import checkpoints, config
from common.errors import InputError
from common.logs import log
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
    merged, stored, own = copy.copy(args), content["config"], {*NEVER_INHERITED, *not_inherited}
    if args.given & {"data_dir", "train_set_path"}:
        own |= {"data_dir", "train_set_path", "val_set_path"}
    if not os.access(stored["cache_dir"], os.W_OK):  # as on another machine
        own.add("cache_dir")
    config.inherit(merged, stored, stored.keys() - own)
    if args.scoring == "dss" and stored["num_scoring_systems"] == 1:
        log.warning("--scoring dss: this model learned sum-of-squares values only")
    if args.press and not stored["metadata_path"]:
        log.warning("--press: this model was trained without metadata, and so has never seen that input set")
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
