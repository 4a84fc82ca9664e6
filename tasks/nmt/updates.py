"""Which batches make up each update: epochs, updates by token count, and dynamic sentence sampling."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.attention import Packed
from common.batches import keyed_rng
from common.devices import to_device
from common.distributed import World
from common.logs import log
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import EOS, SOS

FULL_EPOCHS = 2  # sampling needs two losses of every batch


class Example(NamedTuple):
    """A training pair."""

    source: list[int]
    target: list[int]
    batch: int  # the place of its batch in the update

    def length(self) -> int:
        return Pair(self.source, self.target).length()


def examples_of(batches: Sequence[Sequence[Pair]]) -> list[Example]:
    """Those of one update, by length."""
    examples = [Example(*pair, place) for place, pairs in enumerate(batches) for pair in pairs]
    return sorted(examples, key=Example.length)


class Batch:
    """Pairs as the model reads them, with no padding. The decoder reads `<sos> y` and predicts `y <eos>`."""

    token_losses: Tensor  # (N,) noted by `training_loss`, for sentence sampling

    def __init__(self, pairs: Sequence[Pair | Example], device: torch.device) -> None:
        self.source = pack_sources([pair.source for pair in pairs], device)
        self.target = Packed([[SOS, *pair.target] for pair in pairs], device, causal=True)
        self.gold = to_device(np.array([each for pair in pairs for each in (*pair.target, EOS)], np.int64), device)

    def sum_by_pair(self, values: Tensor) -> Tensor:
        """(N,) -> (B,)"""
        return values.new_zeros(len(self.target.real)).index_add_(0, self.target.rows, values)


def pack_sources(sources: Sequence[list[int]], device: torch.device) -> Packed:
    return Packed([[SOS, *source, EOS] for source in sources], device)


class UpdateStream:
    """The same on every process, whatever their number. Batches left over at an epoch's end open the next update."""

    def __init__(self, batch_tokens: np.ndarray, args: Namespace, device: torch.device) -> None:
        self.batch_tokens, self.args = batch_tokens, args
        self.epoch = 0
        self._queue = np.zeros(0, np.int64)  # the batches still to come in this epoch
        self._tokens_left = 0
        # Dynamic sentence sampling: each batch's loss per token in this epoch, and when it was last seen before.
        self._sampling = bool(args.dss_ws) and args.dss_ws < 1
        self._losses = torch.full((len(batch_tokens),), torch.nan, device=device)
        self._earlier = np.full(len(batch_tokens), np.nan, np.float32)
        self._scores = np.full(len(batch_tokens), np.inf, np.float32)

    @property
    def epoch_ended(self) -> bool:
        """In the last epoch, what is left over makes one last, smaller update."""
        return self._tokens_left < (1 if self.epoch == self.args.maxrun else self.args.tokens_optm)

    @property
    def exhausted(self) -> bool:
        return self.epoch + self.epoch_ended > self.args.maxrun

    def next_update(self) -> list[int]:
        """The next batches that together reach `tokens_optm` target tokens."""
        while self.epoch_ended and self.epoch < self.args.maxrun:
            self._begin_epoch()
        taken = tokens = 0
        while tokens < self.args.tokens_optm and taken < len(self._queue):
            tokens += int(self.batch_tokens[self._queue[taken]])
            taken += 1
        batches, self._queue = self._queue[:taken], self._queue[taken:]
        self._tokens_left -= tokens
        self._update = batches
        if self._sampling:
            self._update_losses = self._losses.new_zeros(len(batches))
        return batches.tolist()

    def note_losses(self, examples: Sequence[Example], batch: Batch) -> None:
        """After each micro-batch."""
        if self._sampling:
            places = to_device(np.array([example.batch for example in examples]), self._losses.device)
            self._update_losses.index_add_(0, places, batch.sum_by_pair(batch.token_losses))

    def end_update(self, world: World) -> None:
        """Collective."""
        if self._sampling:
            tokens = to_device(self.batch_tokens[self._update], world.device)
            self._losses[to_device(self._update, world.device)] = world.sum(self._update_losses) / tokens

    def _begin_epoch(self) -> None:
        self.epoch += 1
        rng = keyed_rng(self.args.seed, "order", self.epoch)
        batches = self._sample(rng) if self._sampling else np.arange(len(self.batch_tokens))
        self._queue = np.concatenate([self._queue, rng.permutation(batches)])
        self._tokens_left += int(self.batch_tokens[batches].sum())

    def _sample(self, rng: np.random.Generator) -> np.ndarray:
        """Wang et al. 2018: the batches whose loss fell most, and a random review of the others."""
        losses = self._losses.cpu().numpy()
        seen = np.isfinite(losses)
        again = seen & np.isfinite(self._earlier)
        self._scores[again] = (self._earlier - losses)[again] / np.maximum(self._earlier[again], 1e-9)
        self._earlier[seen] = losses[seen]
        self._losses.fill_(torch.nan)
        total = len(self.batch_tokens)
        if self.epoch <= FULL_EPOCHS:
            return np.arange(total)
        ranked = np.argsort(-self._scores, kind="stable")
        kept = max(1, _floor(self.args.dss_ws * total))
        reviewed = min(total - kept, _floor((self.args.dss_rm or 0) * total * (1 - self.args.dss_ws)))
        log.info("epoch %d keeps %d and reviews %d of %d batches", self.epoch, kept, reviewed, total)
        return np.concatenate([ranked[:kept], rng.choice(ranked[kept:], reviewed, replace=False)])

    def state_dict(self) -> dict[str, Any]:
        arrays = {"queue": self._queue, "earlier": self._earlier, "scores": self._scores}
        return {"epoch": self.epoch, "losses": self._losses} | {key: torch.tensor(x) for key, x in arrays.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        if len(state["scores"]) != len(self.batch_tokens):
            log.warning("the batches have changed, so the rest of epoch %d is left out", self.epoch)
            return
        self._queue, self._earlier, self._scores = (state[key].numpy() for key in ("queue", "earlier", "scores"))
        self._losses.copy_(state["losses"])
        self._tokens_left = int(self.batch_tokens[self._queue].sum())


def _floor(value: float) -> int:
    return int(value + 1e-9)  # 0.1 * 100 * (1 - 0.8) is a hair below 2
