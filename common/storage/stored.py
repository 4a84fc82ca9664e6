"""Stored models: reading one, how its settings meet the user's, and building it."""

import copy
import os
from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from common import checks
from common.cli import config, roles
from common.cli.errors import InputError
from common.cli.roles import Role
from common.logs import log
from common.storage import checkpoints, paths

M = TypeVar("M", bound=nn.Module)
C = TypeVar("C", bound="Checkpoint")


@dataclass
class Checkpoint:
    """A loaded .pth, or an original system's model that a task has put in the same form."""

    path: str | Path
    content: dict[str, Any]
    resumed: bool = False  # it is the run's own

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.content["model"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.content["config"]


def read(
    name: str | Path | None, script: str, task: str, convert: Callable[[Any, Path], Checkpoint | None] | None = None
) -> Checkpoint:
    """What `--model` names: a checkpoint, or a run folder, meaning its best one.

    `convert` is given the content and path of a .pth file, and returns None unless that is the original system's.
    """
    if not name:
        raise InputError("name a run folder or a .pth checkpoint as --model")
    path = Path(name)
    if path.is_dir():
        path = path / "best.pth" if (path / "best.pth").exists() else path / "checkpoint.pth"
        if not path.exists():
            raise InputError(f"{name}: this folder holds neither best.pth nor checkpoint.pth")
    try:
        content = checkpoints.read(path)
    except checkpoints.DamagedError as error:
        latest = path.with_name("checkpoint.pth")
        if path.name.startswith("best") and latest.exists():
            raise checkpoints.DamagedError(f"{error}; the run's latest weights are in {latest}") from error
        raise
    if convert and (converted := convert(content, path)):
        return converted
    content = checkpoints.check(content, path, task)
    if not content.get("probe") and content["script"] != Path(script).name:  # else `build` can tell what matters
        log.warning("%s was trained by %s, and is being loaded by %s", path, content["script"], Path(script).name)
    return Checkpoint(path, content)


def starting_point(args: Namespace, saved: C | None, read_model: Callable[[str], C]) -> C | None:
    """The run's own checkpoint, else `--init_from`. A run that the latter began takes the inherited flags from it."""
    if not args.init_from:
        return saved
    start = saved or read_model(args.init_from)
    if not saved:
        log.info("starting at step 0 from the weights of %s", args.init_from)
    config.inherit(args, start.settings, config.settings_of(args, Role.INHERITED))
    return start


def settings_for(checkpoint: Checkpoint, args: Namespace, not_restored: Collection[str] = ()) -> Namespace:
    """The settings to use a stored model with: its own, under those that the user gave.

    A fixed one stays the model's, whatever a config holds; another value on the command line is refused.
    """
    merged = copy.copy(args)
    trained = checkpoint.settings
    for name in sorted(trained.keys() - {*not_restored}):
        if roles.has(args, name, Role.FIXED):
            if name in args.typed and paths.hidden(getattr(args, name)) != paths.hidden(trained[name]):
                raise InputError(f"--{name} was {trained[name]} in training, and is a part of the model; leave it out")
        elif name in args.given or not roles.has(args, name, Role.RESTORED):
            continue
        config.restore(merged, name, trained[name])
    if not os.access(merged.cache_dir, os.W_OK):  # as on another machine
        merged.cache_dir = args.cache_dir
    return merged


def build(checkpoint: Checkpoint, make_model: Callable[[], M], device: torch.device) -> M:
    """The model with the checkpoint's weights, ready to predict; refused if this code computes something else."""
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = make_model()
    checkpoints.load_weights(model, checkpoint.weights, checkpoint.path)
    model.to(device).eval()
    _check_probe(checkpoint, model)
    return model


def _check_probe(checkpoint: Checkpoint, model: Any) -> None:
    probe = checkpoint.content.get("probe")
    if not probe:  # of an earlier format, or of another system
        return
    args = model.args
    # Whoever gives one of these another value than in training, such as more loops, asks for another computation.
    given = args.given & checkpoint.settings.keys() & config.settings_of(args, Role.INHERITED).keys()
    if not args.self_check or any(getattr(args, name) != checkpoint.settings[name] for name in given):
        return
    if gap := checks.probe_gap(model, probe):
        path = Path(checkpoint.path)
        script = checkpoint.content["script"]
        sources = sorted(path.parent.glob("source-until-*"), key=lambda folder: int(folder.name.rpartition("-")[2]))
        sources = [folder for folder in sources if int(folder.name.rpartition("-")[2]) >= checkpoint.content["step"]]
        copy_that_ran = (sources[0] if sources else path.with_name("source")) / script
        place = f"Run {copy_that_ran}" if copy_that_ran.exists() else "Use the script in its run's source/"
        raise InputError(
            f"{path}: this code computes something else than the code that trained it, {script} (code "
            f"{checkpoint.content['script_digest'][:7]}): on a stored input, outputs differ by {gap:.2g}. {place}; "
            "or, to try these weights in this code, give --self_check false"
        )


def check_own_validation(
    checkpoint: Checkpoint, args: Namespace, choosing: Collection[str], digests: dict[str, str | None]
) -> None:
    """For `eval` on a run's own validation set: refuse if that is no longer the set which the run held out.

    `choosing` are the flags that pick it, and `digests` those of the files that it comes from, as `Run.check` had them.
    """
    for name in sorted(args.given.intersection(choosing)):
        trained_with = checkpoint.settings.get(name)
        if paths.hidden(getattr(args, name)) != paths.hidden(trained_with):
            raise InputError(
                f"--{name} was {trained_with} in training, and another value would change which data is held out. "
                "Leave it out, or name the data to score with --input"
            )
    for name, digest in digests.items():
        if digest != checkpoint.content.get("data", {}).get(name):
            raise InputError(
                f"the data in {name} has changed since this model was trained, so its validation set is not to be "
                "had; name the data to score with --input"
            )
