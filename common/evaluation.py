"""Metrics, patience, and running a model over batches that the processes share out."""

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from common import devices
from common.batches import micro_batches, shard, unshard
from common.distributed import World
from common.logs import progress

T = TypeVar("T")
R = TypeVar("R")


class Metric(NamedTuple):
    """A key of the records, and which way is up. Whatever computes a metric defines this beside it."""

    name: str
    higher_is_better: bool

    def gain(self, value: float) -> float:
        """The value on a scale on which more is better."""
        return value if self.higher_is_better else -value


@dataclass
class Patience:
    """Counts the epochs since validation last gained, for early stopping or a plateau schedule."""

    epochs_without_gain: int = 0
    gained: bool = False  # in this epoch
    best: float = -math.inf

    def observe(self, score: float) -> bool:
        """Note a score of which more is better, and say whether it is the best so far."""
        if not self.best < score < math.inf:
            return False
        self.best = score
        self.note_gain()
        return True

    def note_gain(self) -> None:
        self.gained = True
        self.epochs_without_gain = 0

    def end_epoch(self) -> None:
        if not self.gained:
            self.epochs_without_gain += 1
        self.gained = False


class CutShort(BaseException):
    """A stop signal ended `map_batches`, in all processes alike. `Run.interruptible` catches this."""


def map_batches(work: Callable[[T], R], batches: Sequence[T], world: World, args: Namespace) -> list[R]:
    """`work(batch)` for each batch, without gradients and in `args.precision`. Collective.

    Each process does its shard of the batches, and all get every result, in order.
    """
    local_results = []
    with torch.inference_mode(), devices.autocast(args.precision, world.device):
        for batch in progress(shard(batches, world.rank, world.size), "running", "batches"):
            if world.stop_requested():
                break
            local_results.append(work(batch))
    shards = world.gather(local_results)
    if sum(map(len, shards)) < len(batches):
        raise CutShort
    return unshard(shards)


def map_by_length(
    work: Callable[[Sequence[T]], Sequence[R]],
    items: Sequence[T],
    length: Callable[[T], int],
    budget: int,
    world: World,
    args: Namespace,
) -> list[R]:
    """`map_batches` over batches of similar lengths, cut as by `micro_batches`. One result an item, in their order."""
    order = sorted(range(len(items)), key=lambda index: length(items[index]))
    batches = list(micro_batches([items[index] for index in order], length, budget))
    results = [result for batch_results in map_batches(work, batches, world, args) for result in batch_results]
    result_of = dict(zip(order, results, strict=True))
    return [result_of[index] for index in range(len(items))]
