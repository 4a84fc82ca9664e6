"""A loop's place in its data, and its running means. Both are the same in every process, and are saved with the run."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from common.distributed import World

T = TypeVar("T")
Value = Tensor | float | tuple[Tensor, Tensor | float]  # a mean, or a total and its weight


class Epochs(Generic[T]):
    """Global batches, epoch after epoch. `plan(epoch)` lists them, and must depend on nothing but seed and epoch."""

    def __init__(self, plan: Callable[[int], Sequence[T]]) -> None:
        self.done = 0  # whole epochs; also the number of the one that the next update belongs to
        self.position = 0  # updates made in that one
        self._plan, self._batches = plan, plan(0)

    @property
    def just_ended(self) -> bool:
        return self.done > 0 and self.position == 0

    @property
    def elapsed(self) -> float:
        return round(self.done + self.position / len(self._batches), 3)

    def __len__(self) -> int:
        return len(self._batches)

    def next_update(self) -> T:
        batch = self._batches[self.position]
        self.position += 1
        if self.position == len(self._batches):
            self.load_state_dict({"done": self.done + 1, "position": 0})
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done, self._batches = state["done"], self._plan(state["done"])
        self.position = min(state["position"], len(self._batches) - 1)  # a forced resume may have fewer batches


class Tally:
    """Weighted means, summed on the device until a record is due. Updates skipped as not finite are left out."""

    def __init__(self, world: World, unit: str, validated_step: int = 0) -> None:
        self.world, self.unit, self.validated_step = world, unit, validated_step
        self.sums: dict[str, Tensor] = {}  # name -> (total, weight)
        self._timed_items, self._timed_from = 0, time.perf_counter()

    def add(self, values: Mapping[str, Value], norm: Tensor, items: int) -> None:
        """Note an update's global values, its gradient norm, and how many items it took in all processes."""
        finite, zero = norm.isfinite(), torch.zeros_like(norm)
        for name, value in values.items():
            total, weight = value if isinstance(value, tuple) else (value, 1)
            pair = torch.stack([zero + total, zero + weight]).double().where(finite, 0.0)
            self.sums[name] = self.sums[name] + pair if name in self.sums else pair
        self._timed_items += items

    def means(self) -> dict[str, float]:
        pairs = {name: pair.tolist() for name, pair in self.sums.items()}
        return {name: total / weight for name, (total, weight) in pairs.items() if weight}

    def report(self) -> dict[str, float]:
        """The means and the speed since the last report."""
        means, rate = self.means(), self._timed_items / (time.perf_counter() - self._timed_from)
        self.sums, self._timed_items, self._timed_from = {}, 0, time.perf_counter()
        return means | {f"{self.unit}_per_second": rate}

    def note_validation(self, step: int, seconds: float) -> None:
        self.validated_step = step
        self._timed_from += seconds

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "validated_step": self.validated_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums = {name: pair.to(self.world.device) for name, pair in state["sums"].items()}
        self.validated_step = state["validated_step"]
