"""The positions of each update, and what the loop counts between records."""

import time
from argparse import Namespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.batches import keyed_rng
from tasks.sl.data import Dataset


class UpdateStream:
    """Positions are shuffled, and each goes to the update in which its first row falls.

    So updates have `batch_size` rows on average, and differ from that by at most six.
    """

    def __init__(self, dataset: Dataset, args: Namespace) -> None:
        self._dataset, self._args = dataset, args
        self.epoch = self.batch = 0  # of the last update, which is the `batch`-th of its epoch
        self._planned: int | None = None

    @property
    def epoch_ended(self) -> bool:
        self._plan()
        return self.batch >= len(self._starts) - 1

    @property
    def epochs_done(self) -> int:
        return self.epoch + self.epoch_ended

    def next_update(self) -> np.ndarray:
        if self.epoch_ended:
            self.epoch, self.batch = self.epoch + 1, 0
            self._plan()
        self.batch += 1
        return self._order[self._starts[self.batch - 1] : self._starts[self.batch]]

    def _plan(self) -> None:
        if self._planned == self.epoch:
            return
        args, dataset, rng = self._args, self._dataset, keyed_rng(self._args.seed, "order", self.epoch)
        order = rng.permutation(dataset.indices)
        kept = (dataset.kind[order] == "M") | (rng.random(len(order)) < args.minor_phase_share)
        self._order = order[kept] if kept.any() else order
        rows = dataset.rows[self._order]
        _, starts = np.unique((rows.cumsum(dtype=np.int64) - rows) // args.batch_size, return_index=True)
        self._starts = np.append(starts, len(rows))[: args.epoch_max_batches and args.epoch_max_batches + 1]
        self._planned = self.epoch

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batch": self.batch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.batch = state["epoch"], state["batch"]


class Tally:
    """Weighted means, summed on the device until a record is due. Updates skipped as not finite are left out."""

    KEYS = "train/p_loss", "train/v_loss", "optim/grad_norm", "optim/value_decoder_grad_norm"

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(len(self.KEYS), 2, dtype=torch.float64, device=device)
        self.validated_step = 0
        self._timed_rows, self._timed_from = 0, time.perf_counter()

    def add(self, losses: Tensor, norm: Tensor, value_norm: Tensor | None, rows: int) -> None:
        """`losses` (2, 2) has the sum and the weight of the policy loss, then of the value loss."""
        one = torch.ones_like(norm)
        norms = torch.stack([norm, one, *((0 * one, 0 * one) if value_norm is None else (value_norm, one))])
        self.sums += torch.cat([losses, norms.view(2, 2)]).where(norm.isfinite(), 0.0)
        self._timed_rows += rows

    def report(self) -> dict[str, float]:
        means = {
            key: total / weight for key, (total, weight) in zip(self.KEYS, self.sums.tolist(), strict=True) if weight
        }
        rate = self._timed_rows / (time.perf_counter() - self._timed_from)
        self.sums.zero_()
        self._timed_rows, self._timed_from = 0, time.perf_counter()
        return means | {"rows_per_second": rate}

    def note_validation(self, step: int, seconds: float) -> None:
        self.validated_step = step
        self._timed_from += seconds

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "validated_step": self.validated_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums.copy_(state["sums"])
        self.validated_step = state["validated_step"]
