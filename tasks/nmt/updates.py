"""Which batches make up each update. An epoch shuffles them, and an update takes them until it has enough tokens."""

from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
import torch

from common.batches import keyed_rng
from common.devices import to_device
from common.distributed import World
from common.logs import log
from tasks.nmt.batch import Batch
from tasks.nmt.sampling import SentenceSampler

GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fill the interval from 0 to 1 evenly, however few they are


class Update(NamedTuple):
    batches: list[int]
    place: tuple[int, int]  # the epoch, and the batches that it has left: a key for the update's random draws


class UpdateStream:
    """The same on every process, whatever their number. Batches left over at an epoch's end open the next update."""

    def __init__(
        self, batch_tokens: np.ndarray, batch_weights: np.ndarray, args: Namespace, device: torch.device
    ) -> None:
        """For each batch of the corpus: its predicted tokens, and how often an epoch has it on average."""
        self.batch_tokens = batch_tokens
        self.batch_weights = batch_weights
        self.args = args
        self.device = device
        self.epoch = 0  # epochs begun
        self.sampler = SentenceSampler(len(batch_tokens), args.dss_ws, args.dss_rm, device)
        self._queue = np.zeros(0, np.int64)  # the batches still to come in this epoch
        self._tokens_left = 0  # in the queue
        self._update = self._queue  # the batches of the current update
        self._update_losses = torch.zeros(0, device=device)  # the summed loss of each, in this process

    @property
    def epoch_ended(self) -> bool:
        if self.epoch == self.args.maxrun:  # what is left over makes one last, smaller update
            return self._tokens_left == 0
        return self._tokens_left < self.args.tokens_optm

    @property
    def exhausted(self) -> bool:
        """Whether the next update would belong to an epoch after `maxrun`."""
        next_epoch = self.epoch + 1 if self.epoch_ended else self.epoch
        return next_epoch > self.args.maxrun

    def next_update(self) -> Update:
        """The next batches that together reach `tokens_optm` target tokens."""
        while self.epoch_ended and self.epoch < self.args.maxrun:
            self._begin_epoch()
        update = self._peek()
        taken = len(update.batches)
        self._update = self._queue[:taken]
        self._queue = self._queue[taken:]
        self._tokens_left -= int(self.batch_tokens[self._update].sum())
        if self.sampler.enabled:
            self._update_losses = torch.zeros(taken, device=self.device)
        return update

    @property
    def upcoming(self) -> Update | None:
        """What `next_update` will give; None at an epoch's end, since the next one may depend on the losses."""
        return None if self.epoch_ended else self._peek()

    def _peek(self) -> Update:
        taken = 0
        tokens = 0
        while tokens < self.args.tokens_optm and taken < len(self._queue):
            tokens += int(self.batch_tokens[self._queue[taken]])
            taken += 1
        return Update(self._queue[:taken].tolist(), (self.epoch, len(self._queue)))

    def note_losses(self, batch: Batch) -> None:
        """For sentence sampling: add a micro-batch's losses to the batches that its examples came from."""
        if self.sampler.enabled:
            places = to_device(np.array([example.batch for example in batch.examples]), self.device)
            self._update_losses.index_add_(0, places, batch.sum_by_pair(batch.token_losses))

    def end_update(self, world: World) -> None:
        """For sentence sampling: note each batch's loss per token, over all processes. Collective."""
        if self.sampler.enabled:
            tokens = to_device(self.batch_tokens[self._update], self.device)
            self.sampler.losses[to_device(self._update, self.device)] = world.sum(self._update_losses) / tokens

    def _begin_epoch(self) -> None:
        self.epoch += 1
        rng = keyed_rng(self.args.seed, "order", self.epoch)
        chosen = self.sampler.choose(self.epoch, rng)
        batches = np.repeat(chosen, self._copies()[chosen])
        self._queue = np.concatenate([self._queue, rng.permutation(batches)])
        self._tokens_left += int(self.batch_tokens[batches].sum())

    def _copies(self) -> np.ndarray:
        """How often this epoch has each batch. With a weight of 0.25 they take turns, and each is in every fourth."""
        phases = np.arange(len(self.batch_weights)) * GOLDEN_RATIO % 1
        before = np.floor((self.epoch - 1) * self.batch_weights + phases)
        after = np.floor(self.epoch * self.batch_weights + phases)
        return (after - before).astype(np.int64)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "queue": torch.tensor(self._queue)} | self.sampler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        if len(state["scores"]) != len(self.batch_tokens):
            log.warning("the batches have changed, so the rest of epoch %d is left out", self.epoch)
            return
        self._queue = state["queue"].numpy()
        self._tokens_left = int(self.batch_tokens[self._queue].sum())
        self.sampler.load_state_dict(state)
