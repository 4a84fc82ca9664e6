"""Learning-rate schedules, as plain functions of the update's number."""

import math
from argparse import Namespace
from typing import Any

from common.cli.errors import InputError

SHAPES = "noam", "linear", "cosine", "constant"


def share_of_peak(shape: str, update: int, warmup: int, total: int | None = None) -> float:
    """The rate of update 1, 2, ... over the peak rate. `linear` and `cosine` reach 0 just after update `total`."""
    if update <= warmup:
        return update / warmup
    if shape == "constant":
        return 1.0
    if shape == "noam":
        return math.sqrt(max(1, warmup) / update)
    if total is None:
        raise ValueError(f"the {shape} schedule needs a total number of updates")
    done = min(1.0, (update - warmup) / max(1, total + 1 - warmup))
    return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[shape]


def fix_end(args: Namespace, saved: dict[str, Any] | None, updates: int | None = None) -> None:
    """Set `decay_steps` once, at the start of a run, so that changing `max_steps` later cannot bend its schedule.

    `updates` is the length of a run that epochs limit.
    """
    if args.schedule not in ("linear", "cosine"):
        if args.decay_steps:
            raise InputError(f"--decay_steps has no meaning for --schedule {args.schedule}")
        return
    end = min(filter(None, (args.max_steps, updates)), default=args.max_steps)
    args.decay_steps = args.decay_steps or (saved and saved["config"].get("decay_steps")) or end
    if args.decay_steps is None:
        raise InputError(f"--schedule {args.schedule} needs --max_steps or --decay_steps")


def step_limit(step: int, max_steps: int | None, decay_steps: int | None = None) -> str | None:
    """Why no further update is to be made, if that is so."""
    if max_steps is not None and step >= max_steps:
        return f"max_steps {max_steps}"
    if decay_steps is not None and step >= decay_steps:
        return f"decay_steps {decay_steps}: the rate is 0; --resume force with a larger one goes on"
    return None
