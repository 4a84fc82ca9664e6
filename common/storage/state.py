"""A script's training state, to and from a checkpoint.

The state is a dataclass of the script's, and every field of it is saved: by its `state_dict` if it has one, else as
the dataclass, tensor or plain value that it is. So is what a loop may change in its optimisers: groups that it added,
and parameters that it froze or thawed.
"""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from common.cli.errors import RunError
from common.logs import log
from common.storage import checkpoints

NOT_SAVED = {"saved": False}  # as in `reward: Reward = field(metadata=NOT_SAVED)`, for what never changes


class TrainState(Protocol):
    """The fields that every script's state has."""

    model: Any
    optimizers: list[Any]
    schedulers: list[Any]
    step: int


class Saver:
    """Make it before the first update, while the state is as the script built it."""

    def __init__(self, state: Any, extras: dict[str, Any]) -> None:
        """`extras` are further objects that have a `state_dict`."""
        self.state = state
        self.extras = extras
        self._trained_at_start = {name: param.requires_grad for param, name in self.names().items()}
        self._groups_at_start = [len(optimizer.param_groups) for optimizer in state.optimizers]

    def parts(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self.state) if field.metadata.get("saved", True)]
        return {name: getattr(self.state, name) for name in names} | self.extras

    def modules(self) -> dict[str, nn.Module]:
        return {name: part for name, part in self.parts().items() if isinstance(part, nn.Module)}

    def names(self) -> dict[Tensor, str]:
        """Of every parameter. An optimiser's moments are stored under these, so their order may change."""
        return {param: name for name, param in nn.ModuleDict(self.modules()).named_parameters()}

    def state_dict(self) -> dict[str, Any]:
        """All but the model and the step, which have their own places in a checkpoint."""
        names = self.names()
        saved = {name: _value_of(part) for name, part in self._other_parts()}
        saved["optimizers"] = [_optimizer_state(optimizer, names) for optimizer in self.state.optimizers]
        for optimizer, groups in zip(saved["optimizers"], self._groups_at_start, strict=False):
            optimizer["groups_at_start"] = groups
        saved["schedulers"] = [scheduler.state_dict() for scheduler in self.state.schedulers]
        saved["requires_grad"] = {
            name: param.requires_grad
            for param, name in names.items()
            if param.requires_grad != self._trained_at_start.get(name)
        }
        return checkpoints.on_cpu(saved)

    def load_state_dict(self, saved: dict[str, Any], same_experiment: bool) -> None:
        """Unless it is the `same_experiment`, rates and other settings of the optimisers come from the flags."""
        for name, part in self._other_parts():
            if name in saved:
                self._restore(name, part, saved[name])
            else:
                log.warning("the checkpoint holds no %s, so that starts anew", name)
        params = {name: param for param, name in self.names().items()}
        for name in saved["requires_grad"].keys() & params.keys():
            params[name].requires_grad_(saved["requires_grad"][name])

        keeps_settings = same_experiment or not self._can_replay(saved)
        if not keeps_settings:
            self._replay_schedulers(saved)  # first, since the added groups come with the rates that they had reached
        for optimizer, old in zip(self.state.optimizers, saved["optimizers"], strict=False):
            self._add_groups(optimizer, old, params)
        if keeps_settings:
            self._restore_optimizers(saved)
        else:
            self._restore_moments(saved["optimizers"])

    def _other_parts(self) -> Iterator[tuple[str, Any]]:
        return (item for item in self.parts().items() if item[0] not in ("model", "step", "optimizers", "schedulers"))

    def _restore(self, name: str, part: Any, value: Any) -> None:
        if isinstance(part, torch.amp.GradScaler) and not value:  # it was saved in another precision
            return
        if hasattr(part, "load_state_dict"):
            part.load_state_dict(value)
        elif dataclasses.is_dataclass(part):
            for field in value.keys() & vars(part).keys():
                setattr(part, field, _placed_like(getattr(part, field), value[field]))
        else:
            setattr(self.state, name, _placed_like(part, value))

    def _add_groups(self, optimizer: Optimizer, old: dict[str, Any], params: dict[str, Tensor]) -> None:
        """Those that the loop had added with `add_param_group`."""
        held = {param for built in self.state.optimizers for param in _params_of(built)}
        for group in old["param_groups"][old.get("groups_at_start") :]:
            members = [params.get(old["names"][index]) for index in group["params"]]
            if "groups_at_start" in old and all(param is not None and param not in held for param in members):
                optimizer.add_param_group(group | {"params": members})

    def _restore_optimizers(self, saved: dict[str, Any]) -> None:
        for kind in ("optimizers", "schedulers"):
            built = getattr(self.state, kind)
            if len(built) != len(saved[kind]):
                raise ValueError(f"the loop added to its {kind}; build them all at the start, and use --resume force")
            for part, value in zip(built, saved[kind], strict=True):
                part.load_state_dict(value)

    def _restore_moments(self, old_optimizers: list[dict[str, Any]]) -> None:
        """By the parameters' names, wherever an optimiser of the same family trains them again."""
        names = self.names()
        moments = {
            (old["family"], old["names"][index]): value
            for old in old_optimizers
            for index, value in old["state"].items()
        }
        for optimizer in self.state.optimizers:
            keys = [(family_of(optimizer), names.get(param)) for param in _params_of(optimizer)]
            kept = {index: moments.pop(key) for index, key in enumerate(keys) if key in moments}
            if optimizer.defaults.get("amsgrad") and any("max_exp_avg_sq" not in value for value in kept.values()):
                raise ValueError("AMSGrad has no saved maxima")
            optimizer.load_state_dict(optimizer.state_dict() | {"state": kept})
        if moments:
            log.warning("%d parameters have another optimiser now, or none; their moments are dropped", len(moments))

    def _can_replay(self, saved: dict[str, Any]) -> bool:
        """Not what ReduceLROnPlateau did, nor a scheduler that is a field of its own, and is stepped elsewhere."""
        plateaus = [new for new, old in _pairs(self, saved) if isinstance(new, ReduceLROnPlateau) and "best" in old]
        fields = [part for name, part in self._other_parts() if isinstance(part, LRScheduler) and name in saved]
        for scheduler in plateaus + fields:
            log.warning("%s cannot be replayed, so the optimisers keep their saved settings", type(scheduler).__name__)
        return not (plateaus or fields)

    def _replay_schedulers(self, saved: dict[str, Any]) -> None:
        """Step each as often as it had been, so that it is where the new settings would have put it."""
        schedulers = self.state.schedulers
        steps = dict.fromkeys(schedulers, self.state.step)
        steps |= {scheduler: old.get("last_epoch", self.state.step) for scheduler, old in _pairs(self, saved)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for step in range(max(steps.values(), default=0)):
                for scheduler in schedulers:
                    if step < steps[scheduler] and not isinstance(scheduler, ReduceLROnPlateau):
                        scheduler.step()


def _pairs(saver: Saver, saved: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    return zip(saver.state.schedulers, saved["schedulers"], strict=False)


def family_of(optimizer: Optimizer) -> str:
    """Optimisers of one family, as Adam and AdamW, can take over each other's moments."""
    return next((kind.__name__ for kind in type(optimizer).__mro__ if Optimizer in kind.__bases__), "")


def _params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _optimizer_state(optimizer: Optimizer, names: dict[Tensor, str]) -> dict[str, Any]:
    params = _params_of(optimizer)
    if not all(param in names for param in params):
        raise RunError("an optimiser trains a tensor that would not be saved; make it a parameter of the model")
    return optimizer.state_dict() | {"family": family_of(optimizer), "names": [names[param] for param in params]}


def _value_of(part: Any) -> Any:
    if hasattr(part, "state_dict"):
        return part.state_dict()
    return vars(part) if dataclasses.is_dataclass(part) else part


def _placed_like(old: Any, value: Any) -> Any:
    """A saved tensor goes to the device of the one that it replaces, also within a dict or a list."""
    if isinstance(old, Tensor) and isinstance(value, Tensor):
        return value.to(old.device)
    if isinstance(old, dict) and isinstance(value, dict):
        items = {key: _placed_like(old.get(key), item) for key, item in value.items()}
        old.clear()  # in place, so that a Counter or a defaultdict stays one
        old.update(items)
        return old
    if isinstance(old, list) and isinstance(value, list) and len(old) == len(value):
        return list(map(_placed_like, old, value))
    return value
