"""The examples of an update, and the tensors that the model reads. Shapes: B pairs; N predicted tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.attention import Packed
from common.devices import to_device
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import EOS, SOS


class Example(NamedTuple):
    """A training pair: ids, without specials."""

    source: list[int]
    target: list[int]
    batch: int  # the place of its batch in the update, for sentence sampling

    def length(self) -> int:
        return Pair(self.source, self.target).length()


def examples_of(batches: Sequence[Sequence[Pair]]) -> list[Example]:
    """The pairs of one update's batches, shortest first."""
    examples = []
    for place, pairs in enumerate(batches):
        examples += [Example(pair.source, pair.target, place) for pair in pairs]
    return sorted(examples, key=Example.length)


class Batch:
    """Pairs with no padding. The encoder reads `<sos> x <eos>`; the decoder reads `<sos> y` and predicts `y <eos>`."""

    token_losses: Tensor  # (N,) noted by `training_loss`, for sentence sampling

    def __init__(self, pairs: Sequence[Pair | Example], device: torch.device) -> None:
        self.examples: Sequence[Any] = pairs
        self.source = pack_sources([pair.source for pair in pairs], device)
        self.target = Packed([[SOS, *pair.target] for pair in pairs], device, causal=True)
        gold = []
        for pair in pairs:
            gold += [*pair.target, EOS]
        self.gold = to_device(np.array(gold, np.int64), device)  # (N,)

    def sum_by_pair(self, values: Tensor) -> Tensor:
        """(N,) -> (B,)"""
        return values.new_zeros(len(self.target.lengths)).index_add_(0, self.target.rows, values)


def pack_sources(sources: Sequence[list[int]], device: torch.device) -> Packed:
    return Packed([[SOS, *source, EOS] for source in sources], device)
