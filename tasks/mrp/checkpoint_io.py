"""Stored parsers: which of their settings a later command takes over."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from common.cli import config
from common.cli.errors import InputError
from common.cli.roles import Role
from common.data import limits
from common.storage import paths, stored
from common.storage.stored import Checkpoint
from tasks.mrp import locating
from tasks.mrp.describing import CHOICES

USUAL_WINDOW = 200  # tokens


def starting_point(args: Namespace, saved: Checkpoint | None, script: str) -> Checkpoint | None:
    """The run's own checkpoint, else `init_from`. Refuses flags that its vocabularies and rules cannot follow."""
    start = stored.starting_point(args, saved, lambda path: stored.read(path, script, "mrp"))
    if start:
        _check_fixed(args, start, {"encoder", "char_embedding", "normalize", *(f"graph_{trait}" for trait in CHOICES)})
    if start and not start.resumed:
        _check_fixed(args, start, {"valency_lexicon"} | (args.typed & {"rule_min_overlap"}))
    return start


def _check_fixed(args: Namespace, checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Refuse another value for a setting that is built into a stored model, also from a config."""
    for name in sorted(args.given.intersection(names) & checkpoint.settings.keys()):
        trained_with = checkpoint.settings[name]
        if getattr(args, name) is None:
            setattr(args, name, trained_with)
        if paths.hidden(getattr(args, name)) != paths.hidden(trained_with):
            raise InputError(
                f"--{name} is {getattr(args, name)}, but the stored model was built with {trained_with} "
                "and keeps that; leave it out, or train a new model"
            )


def settings_under(checkpoint: Checkpoint, args: Namespace) -> Namespace:
    """The model's own settings, under those that the user gave."""
    _check_fixed(args, checkpoint, config.settings_of(args, Role.FIXED))
    not_restored: set[str] = set()
    if args.verb == "predict" or args.input:
        not_restored = {*locating.PATHS, "frameworks", "forms_as_lemmas"}
    elif args.given & {"data_dir", "train_data"}:  # the run's data, in another place
        not_restored = {*locating.PATHS}
    settings = stored.settings_for(checkpoint, args, not_restored)
    limits.settle(settings, checkpoint, "window_tokens", lambda: USUAL_WINDOW)
    return settings


def migrate(saved: Checkpoint | None, state: Any) -> None:
    """In formats 1 and 2, AutoClip knew the trained parameters by their order in the optimisers."""
    if saved and saved.content["format_version"] < 3:
        name_of = {param: name for name, param in state.model.named_parameters()}
        groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
        names = [name_of[param] for group in groups for param in group["params"] if param.requires_grad]
        saved.content["state"]["clip"]["names"] = names
