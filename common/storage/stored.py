"""Stored models: whose they are, and how their settings meet the user's."""

import copy
import os
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common.cli import config
from common.cli.errors import InputError
from common.storage import checkpoints, paths

NEVER_INHERITED = frozenset({"device", "precision", "micro_batch", "compile", "init_from", "encoding"})


def of_task(content: dict[str, Any], path: str | Path, task: str) -> dict[str, Any]:
    if content.get("task") != task:
        raise InputError(f"{path}: is no model of train_{task}.py; it was trained by {content['script']}")
    return content


def read(path: str | Path | None, script: str, task: str) -> dict[str, Any]:
    if not path:
        raise InputError("name a run folder or a .pth checkpoint as --model")
    return of_task(checkpoints.load_model(path, script), path, task)


def settings_under(content: dict[str, Any], args: Namespace, not_inherited: Collection[str]) -> Namespace:
    """The model's own settings, overridden by those that the user gave."""
    merged, settings, own = copy.copy(args), content["config"], {*NEVER_INHERITED, *not_inherited}
    if not os.access(settings["cache_dir"], os.W_OK):  # as on another machine
        own.add("cache_dir")
    config.inherit(merged, settings, settings.keys() - own)
    return merged


def check_own_validation(
    content: dict[str, Any], args: Namespace, choosing: Collection[str], digests: dict[str, str | None]
) -> None:
    """For `eval` on a run's own validation set: refuse if that is no longer the set which the run held out.

    `choosing` are the flags that pick it, and `digests` those of the files that it comes from, as `Run.check` had them.
    """
    for name in sorted(args.given.intersection(choosing)):
        if paths.hidden(getattr(args, name)) != paths.hidden(trained_with := content["config"].get(name)):
            raise InputError(
                f"--{name} was {trained_with} in training, and another value would change which data is held out. "
                "Leave it out, or name the data to score with --input"
            )
    for name, digest in digests.items():
        if digest != content.get("data", {}).get(name):
            raise InputError(
                f"the data in {name} has changed since this model was trained, so its validation set is not to be "
                "had; name the data to score with --input"
            )


def origin(
    args: Namespace, saved: dict[str, Any] | None, architecture: Collection[str], script: str, task: str
) -> dict[str, Any] | None:
    """What a run goes on from: its own checkpoint, else `init_from`, whose architecture it then inherits."""
    start = of_task(saved, "the run folder", task) if saved else None
    if args.init_from:
        start = start or read(args.init_from, script, task)
        config.inherit(args, start["config"], architecture)
    return start
