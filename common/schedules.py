"""Learning-rate shapes, as plain functions of the update's number, and a scheduler that follows such a function."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common.cli.errors import InputError
from common.storage.stored import Checkpoint

SHAPES = "noam", "linear", "cosine", "constant"


class Schedule(LRScheduler):
    """A group that was given the rate `peak` follows `learning_rate(update)`; any other follows it in proportion.

    Unlike `LambdaLR` it overrides nothing. It takes up groups that are added later. If the loop or another scheduler
    changes a group's rate, the group goes on in that new proportion. A group's `lr_factor` multiplies its rate.
    """

    def __init__(self, optimizer: Optimizer, learning_rate: Callable[[int], float], peak: float) -> None:
        self.learning_rate = learning_rate
        self.peak = peak
        self.rate = peak  # the last that `learning_rate` gave
        super().__init__(optimizer)
        optimizer.register_step_pre_hook(lambda *_: self._take_up_new_groups())  # before their first update

    def _take_up_new_groups(self) -> None:
        for group in self.optimizer.param_groups:
            if "lr_scale" not in group:
                group["lr_scale"] = _ratio(group["lr"], self.peak) * group.get("lr_factor", 1.0)
                group["lr"] = group["lr_scale"] * self.rate

    def get_lr(self) -> list[Any]:
        self._take_up_new_groups()
        for group in self.optimizer.param_groups:
            if self.last_epoch and group["lr"] != group["lr_scale"] * self.rate:  # SequentialLR resets it at 0
                group["lr_scale"] = _ratio(group["lr"], self.rate or self.peak)
        self.rate = self.learning_rate(self.last_epoch + 1)
        return [group["lr_scale"] * self.rate for group in self.optimizer.param_groups]

    def refresh(self) -> None:
        """Ask `learning_rate` again for the coming update, after something that it reads has changed."""
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().state_dict().items() if name != "learning_rate"}


def _ratio(rate: float, reference: float) -> float:
    if rate and not reference:
        raise InputError(f"a group's own rate of {rate:g} cannot follow a schedule whose peak is 0; freeze the others")
    return rate / reference if reference else 1.0


def lr_multiplier(shape: str, update: int, warmup: int, total: int | None = None) -> float:
    """The rate of update 1, 2, ... over the peak rate. `linear` and `cosine` reach 0 just after update `total`."""
    if update <= warmup:
        return update / warmup
    if shape == "constant":
        return 1.0
    if shape == "noam":
        return math.sqrt(max(1, warmup) / update)
    if total is None:
        raise ValueError(f"the {shape} schedule needs a total number of updates")
    progress = min(1.0, (update - warmup) / max(1, total + 1 - warmup))
    if shape == "linear":
        return 1 - progress
    return (1 + math.cos(math.pi * progress)) / 2


def fix_end(args: Namespace, saved: Checkpoint | None, updates: int | None = None) -> None:
    """Set `decay_steps` once, at the start of a run, so that changing `max_steps` later cannot bend its schedule.

    `updates` is the length of a run that epochs limit.
    """
    if args.schedule not in ("linear", "cosine"):
        if args.decay_steps:
            raise InputError(f"--decay_steps has no meaning for --schedule {args.schedule}")
        return
    end = min(filter(None, (args.max_steps, updates)), default=args.max_steps)
    args.decay_steps = args.decay_steps or (saved and saved.settings.get("decay_steps")) or end
    if args.decay_steps is None:
        raise InputError(f"--schedule {args.schedule} needs --max_steps or --decay_steps")


def step_limit(step: int, max_steps: int | None, decay_steps: int | None = None) -> str | None:
    """Why no further update is to be made, if that is so."""
    if max_steps is not None and step >= max_steps:
        return f"max_steps {max_steps}"
    if decay_steps is not None and step >= decay_steps:
        return f"decay_steps {decay_steps}: the rate is 0; --resume force with a larger one goes on"
    return None
