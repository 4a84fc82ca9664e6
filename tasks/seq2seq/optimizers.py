"""Int2Int's optimiser strings, `name,key=number,...`, with their schedules; and Muon in the same form."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from common.cli.errors import InputError
from common.data import limits
from common.logs import log
from common.optim import Muon

_ADAM = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_WARMUP = _ADAM | {"warmup_updates": 4000, "warmup_init_lr": 1e-7}
_COSINE = _WARMUP | {"min_lr": 1e-9, "init_period": 1e6, "period_mult": 1, "lr_shrink": 0.75, "lr_shrink_min": 0.75}
OWN = {
    "adam": _ADAM,
    "adam_warmup": _WARMUP,
    "adam_inverse_sqrt": _WARMUP | {"exp_factor": 0.5},
    "adam_cosine": _COSINE,
    "adam_smooth_cosine": _COSINE,
    "muon": _WARMUP | {"beta2": 0.98, "warmup_updates": 100, "momentum": 0.95, "decay_start": 0, "decay_end": math.inf},
}
TORCH: dict[str, Any] = {
    "adadelta": optim.Adadelta,
    "adagrad": optim.Adagrad,
    "adam_torch": optim.Adam,
    "adamax": optim.Adamax,
    "adamw": optim.AdamW,
    "asgd": optim.ASGD,
    "rmsprop": optim.RMSprop,
    "rprop": optim.Rprop,
    "sgd": optim.SGD,
}


def _torch_defaults(name: str) -> dict[str, float]:
    defaults = {key: each.default for key, each in inspect.signature(TORCH[name]).parameters.items()}
    betas = dict(zip(("beta1", "beta2"), defaults.get("betas", ()), strict=False))
    engine = "foreach", "fused", "capturable", "differentiable"
    return betas | {
        key: value for key, value in defaults.items() if isinstance(value, int | float) and key not in engine
    }


def keep_warmup(text: str, stored_text: str) -> str:
    """The string of a run that goes on, with the warm-up that `fit_warmup` gave it."""
    start, _, updates = stored_text.rpartition(",warmup_updates=")
    return stored_text if start == text and updates.isdecimal() else text


def fit_warmup(text: str, planned_updates: int, is_users: bool, is_trial: bool = False) -> str:
    """The string, with a warm-up that the run has time for. One that the user wrote is kept, or refused.

    A trial with `max_steps` is never refused.
    """
    recipe = Recipe(text)
    usual, planned = int(recipe.options.get("warmup_updates", 0)), int(min(planned_updates, recipe.end))
    if is_users and "warmup_updates" in text.lower():
        longer = "--max_epoch" if planned == planned_updates else "decay_end"
        if not is_trial:
            limits.check_warmup("--optimizer's warmup_updates", usual, planned, longer)
        return text
    warmup = limits.warmup(usual, planned)
    if warmup == usual or not planned:
        return text
    log.info("the warm-up takes %d updates, not %d, as the whole run has %d", warmup, usual, planned)
    return f"{text},warmup_updates={warmup}"


class Recipe:
    def __init__(self, text: str) -> None:
        self.name, *settings = (part.strip() for part in text.lower().split(","))
        try:
            self.options = self._read(settings)
            self.build([torch.zeros(1, requires_grad=True)])
        except ValueError as error:
            raise InputError(f"--optimizer {text}: {error}") from error

    def _read(self, settings: Sequence[str]) -> dict[str, float]:
        if self.name not in OWN and self.name not in TORCH:
            raise ValueError(f"unknown; choose from {', '.join([*OWN, *TORCH])}")
        defaults, given = OWN.get(self.name) or _torch_defaults(self.name), {}
        for key, _, number in (setting.replace(" ", "").partition("=") for setting in settings if setting):
            if key not in defaults:
                raise ValueError(f"{self.name} has no key {key!r}; it has {', '.join(defaults)}")
            if not 0 <= (value := float(number)) < math.inf:
                raise ValueError(f"{key} must be a number from 0 up")
            given[key] = bool(value) if isinstance(defaults[key], bool) else value
        options = defaults | given
        for wrong, message in [
            (self.name == "sgd" and "lr" not in given, "sgd needs lr"),
            (min(options.get("init_period", 1), options.get("period_mult", 1)) < 1, "periods are from 1 up"),
            (self.name == "adam_smooth_cosine" and options["period_mult"] != 1, "its period_mult must be 1"),
            (
                self.name == "adam_smooth_cosine" and not options["lr_shrink"] * options["lr_shrink_min"],
                "a shrink is 0",
            ),
            (options.get("decay_start", 0) >= options.get("decay_end", 1), "decay_start must be below decay_end"),
            ("decay_start" in given and "decay_end" not in given, "decay_start needs decay_end"),
        ]:
            if wrong:
                raise ValueError(message)
        return options

    def build(self, params: Sequence[Tensor], hidden: Sequence[Tensor] = ()) -> list[optim.Optimizer]:
        """Muon takes those of the `params` that are `hidden` matrices, and leaves the rest to Adam."""
        options: dict[str, Any] = dict(self.options)
        betas = {"betas": (options.pop("beta1"), options.pop("beta2"))} if "beta1" in options else {}
        if self.name in TORCH:
            fused = {"fused": True} if self.name in ("adamw", "adam_torch") else {}
            return [TORCH[self.name](params, **options, **betas, **fused)]
        adam: dict[str, Any] = {key: options[key] for key in ("lr", "eps", "weight_decay")} | betas | {"fused": True}
        if self.name != "muon" or not hidden:
            return [optim.AdamW(params, **adam)]
        rest = [param for param in params if all(param is not each for each in hidden)]
        groups: list[dict[str, Any]] = [
            {"params": [param for param in rest if param.ndim >= 2]},
            {"params": [param for param in rest if param.ndim < 2], "weight_decay": 0.0},
        ]
        return [optim.AdamW(groups, **adam), Muon(hidden, options["lr"], options["momentum"], options["weight_decay"])]

    def begin_update(self, optimizers: Sequence[optim.Optimizer], done: int) -> float:
        """The rate of the update that follows `done` others.

        Int2Int's Adam adds eps before the bias correction. With eps scaled so, PyTorch's fused kernel does the same.
        """
        if self.name in OWN and self.name != "muon":
            eps = self.options["eps"] / math.sqrt(1 - self.options["beta2"] ** (done + 1))
            optimizers[0].param_groups[0]["eps"] = eps
        return self.rate(done)

    @property
    def end(self) -> float:
        """The update after which the rate is 0."""
        return self.options.get("decay_end", math.inf)

    def rate(self, done: int) -> float:
        options = self.options
        peak, warmup = options["lr"], options.get("warmup_updates", 0)
        if done < warmup:
            return options["warmup_init_lr"] + done * (peak - options["warmup_init_lr"]) / warmup
        if self.name == "adam_inverse_sqrt":
            return peak * (max(1, warmup) / max(1, done)) ** options["exp_factor"]
        if self.end < math.inf:
            return peak * min(1, max(0, self.end - done) / (self.end - max(warmup, options["decay_start"])))
        return self._cosine(done - warmup) if "cosine" in self.name else peak

    def _cosine(self, time: float) -> float:
        options = self.options
        period, growth = options["init_period"], options["period_mult"]
        if self.name == "adam_smooth_cosine":  # starts in cycle -1, above lr, as Int2Int's does
            cycle, turn = math.floor(time / period - 0.5), 2 * time / period
        elif growth == 1:
            cycle, turn = int(time // period), time % period / period
        else:
            cycle = math.floor(math.log(1 + time * (growth - 1) / period, growth) + 1e-12)
            turn = (time - period * (growth**cycle - 1) / (growth - 1)) / (period * growth**cycle)
        low = options["min_lr"] * options["lr_shrink_min"] ** cycle
        high = max(low, options["lr"] * options["lr_shrink"] ** cycle)
        return low + (high - low) * (1 + math.cos(math.pi * turn)) / 2
