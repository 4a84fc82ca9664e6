"""Int2Int's optimiser strings, `name,key=number,...`; and Muon in the same form."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import optim

from common.cli.errors import InputError
from common.data import limits
from common.logs import log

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
ENGINE_OPTIONS = "foreach", "fused", "capturable", "differentiable"


class OptimizerSpec(NamedTuple):
    name: str
    options: dict[str, float]  # every key that it has, with the defaults filled in

    @property
    def end(self) -> float:
        """The update after which the rate is 0."""
        return self.options.get("decay_end", math.inf)

    @property
    def keywords(self) -> dict[str, Any]:
        """For the optimiser's class: all options for one of torch's, and else those of Adam."""
        keywords: dict[str, Any] = {key: self.options[key] for key in (self.options if self.name in TORCH else _ADAM)}
        if "beta1" in keywords:
            keywords["betas"] = keywords.pop("beta1"), keywords.pop("beta2")
        if self.name not in TORCH or self.name in ("adamw", "adam_torch"):
            keywords["fused"] = True
        return keywords


@functools.cache
def parse(text: str) -> OptimizerSpec:
    name, *settings = (part.strip() for part in text.lower().split(","))
    try:
        spec = OptimizerSpec(name, _options(name, settings))
        TORCH.get(name, optim.AdamW)([torch.zeros(1, requires_grad=True)], **spec.keywords)  # it checks the ranges
    except ValueError as error:
        raise InputError(f"--optimizer {text}: {error}") from error
    return spec


def _torch_defaults(name: str) -> dict[str, float]:
    defaults = {key: parameter.default for key, parameter in inspect.signature(TORCH[name]).parameters.items()}
    betas = dict(zip(("beta1", "beta2"), defaults.get("betas", ()), strict=False))
    numbers = {key: value for key, value in defaults.items() if isinstance(value, int | float)}
    return betas | {key: value for key, value in numbers.items() if key not in ENGINE_OPTIONS}


def _options(name: str, settings: Sequence[str]) -> dict[str, float]:
    if name not in OWN and name not in TORCH:
        raise ValueError(f"unknown; choose from {', '.join([*OWN, *TORCH])}")
    defaults = OWN.get(name) or _torch_defaults(name)
    given = {}
    for setting in filter(None, settings):
        key, _, number = setting.replace(" ", "").partition("=")
        if key not in defaults:
            raise ValueError(f"{name} has no key {key!r}; it has {', '.join(defaults)}")
        value = float(number)
        if not 0 <= value < math.inf:
            raise ValueError(f"{key} must be a number from 0 up")
        given[key] = bool(value) if isinstance(defaults[key], bool) else value
    options = defaults | given
    is_smooth = name == "adam_smooth_cosine"
    for is_wrong, message in [
        (name == "sgd" and "lr" not in given, "sgd needs lr"),
        (min(options.get("init_period", 1), options.get("period_mult", 1)) < 1, "periods are from 1 up"),
        (is_smooth and options["period_mult"] != 1, "its period_mult must be 1"),
        (is_smooth and not options["lr_shrink"] * options["lr_shrink_min"], "a shrink is 0"),
        (options.get("decay_start", 0) >= options.get("decay_end", 1), "decay_start must be below decay_end"),
        ("decay_start" in given and "decay_end" not in given, "decay_start needs decay_end"),
    ]:
        if is_wrong:
            raise ValueError(message)
    return options


def keep_warmup(text: str, stored_text: str) -> str:
    """The string of a run that goes on, with the warm-up that `fit_warmup` gave it."""
    start, _, updates = stored_text.rpartition(",warmup_updates=")
    return stored_text if start == text and updates.isdecimal() else text


def fit_warmup(text: str, planned_updates: int, is_users: bool, is_trial: bool = False) -> str:
    """The string, with a warm-up that the run has time for. One that the user wrote is kept, or refused.

    A trial with `max_steps` is never refused.
    """
    spec = parse(text)
    usual = int(spec.options.get("warmup_updates", 0))
    planned = int(min(planned_updates, spec.end))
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
