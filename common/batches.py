"""Randomness keyed by the seed and the place in the run, and the sharing out of a global batch.

Nothing here has a state that a resume could lose, and only `seed_noise` depends on the process.
"""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch

T = TypeVar("T")
S = TypeVar("S", bound=Sequence[Any] | np.ndarray)


def keyed_rng(seed: int, purpose: str, *place: int) -> np.random.Generator:
    """A generator of its own for each purpose and place, as in `keyed_rng(seed, "order", epoch)`."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), seed, *place])


def seed_noise(seed: int, step: int, rank: int) -> None:
    """Seed the global generators (dropout, sampling) for one update of one process."""
    value = int(keyed_rng(seed, "noise", step, rank).integers(1 << 32))
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def share_of(items: S, rank: int, processes: int) -> S:
    """One process's share, dealt like cards: of items sorted by length, all get about the same work, or none."""
    return cast(S, items[rank::processes])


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
