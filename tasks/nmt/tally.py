"""What the loop counts between records: losses, tokens, time, and epochs without a gain."""

import time
from typing import Any

import torch
from torch import Tensor

SINCE_REPORT, IN_EPOCH = 0, 1


class Tally:
    """Sums stay on the device until a record is due. Updates that were skipped as not finite are left out."""

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(2, 4, dtype=torch.float64, device=device)  # loss, tokens, gradient norm, updates
        self.validated_step = -1
        self.epochs_without_gain = 0
        self._gained = False
        self._timed_tokens, self._timed_from = 0, time.perf_counter()

    def add(self, loss: Tensor, tokens: int, norm: Tensor) -> None:
        one = torch.ones_like(loss)
        self.sums += torch.stack([loss, one * tokens, norm, one]).where(norm.isfinite(), 0.0)
        self._timed_tokens += tokens

    def report(self) -> dict[str, float]:
        """The means since the last report."""
        loss, tokens, norms, updates = self.sums[SINCE_REPORT].tolist()
        self.sums[SINCE_REPORT] = 0
        rate = self._timed_tokens / (time.perf_counter() - self._timed_from)
        self._timed_tokens, self._timed_from = 0, time.perf_counter()
        means = {"train_loss": loss / tokens, "grad_norm": norms / updates} if updates else {}
        return means | {"tokens_per_second": rate}

    def note_validation(self, step: int, gained: bool, epoch_ended: bool, seconds: float) -> dict[str, float]:
        """Count patience, and return the training loss of the epoch so far, if it has any."""
        loss, tokens, _, _ = self.sums[IN_EPOCH].tolist()
        self.validated_step = step
        self._timed_from += seconds
        self._gained |= gained
        if self._gained:
            self.epochs_without_gain = 0
        if epoch_ended:
            self.epochs_without_gain += not self._gained
            self.sums[IN_EPOCH], self._gained = 0, False
        return {"epoch_train_loss": loss / tokens} if tokens else {}

    def state_dict(self) -> dict[str, Any]:
        patience = {"epochs_without_gain": self.epochs_without_gain, "gained": self._gained}
        return {"sums": self.sums, "validated_step": self.validated_step} | patience

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums.copy_(state["sums"])
        self.validated_step = state["validated_step"]
        self.epochs_without_gain, self._gained = state["epochs_without_gain"], state["gained"]
