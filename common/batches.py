"""Randomness keyed by the seed and the place in the run, the order of global batches, and their sharing out."""

import itertools
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch

T = TypeVar("T")
S = TypeVar("S", bound=Sequence[Any] | np.ndarray)


def keyed_rng(seed: int, purpose: str, *place: int) -> np.random.Generator:
    """A generator of its own for each purpose and place, as in `keyed_rng(seed, "order", epoch)`."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), seed, *place])


def seed_everything(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    torch.manual_seed(seed)
    np.random.seed(seed % (1 << 32))
    random.seed(seed)


def seed_noise(seed: int, step: int, rank: int) -> None:
    """Seed them for one update of one process, so that a resumed run draws what an unbroken one would."""
    seed_everything(int(keyed_rng(seed, "noise", step, rank).integers(1 << 32)))


def shard(items: S, rank: int, processes: int) -> S:
    """One process's share, dealt like cards: of items sorted by length, all get about the same work, or none."""
    return cast(S, items[rank::processes])


def unshard(shards: Sequence[Sequence[T]]) -> list[T]:
    """The inverse of `shard`: every process's results, by rank, back in the order of the items."""
    return [shards[index % len(shards)][index // len(shards)] for index in range(sum(map(len, shards)))]


def micro_batches(items: Sequence[T], length: Callable[[T], int], budget: int) -> Iterator[Sequence[T]]:
    """Cut into runs whose count times their greatest length is within budget. An item above it stands alone."""
    start = longest = 0
    for index, size in enumerate(map(length, items)):
        longest = max(longest, size)
        if index > start and (index + 1 - start) * longest > budget:
            yield items[start:index]
            start, longest = index, size
    if len(items):
        yield items[start:]


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items; the last may have fewer."""
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


class Epochs(Generic[T]):
    """Global batches, epoch after epoch. `plan(epoch)` lists them, and must depend on nothing but seed and epoch."""

    def __init__(self, plan: Callable[[int], Sequence[T]]) -> None:
        self.done = 0  # whole epochs; also the number of the one that the next update belongs to
        self.position = 0  # updates made in that one
        self._plan = plan
        self._batches = plan(0)

    @property
    def just_ended(self) -> bool:
        return self.done > 0 and self.position == 0

    @property
    def elapsed(self) -> float:
        return round(self.done + self.position / len(self._batches), 3)

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def upcoming(self) -> T:
        """What `next_update` will give."""
        return self._batches[self.position]

    def next_update(self) -> T:
        batch = self.upcoming
        self.position += 1
        if self.position == len(self._batches):
            self.load_state_dict({"done": self.done + 1, "position": 0})
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self._batches = self._plan(self.done)
        self.position = min(state["position"], len(self._batches) - 1)  # a forced resume may have fewer batches
