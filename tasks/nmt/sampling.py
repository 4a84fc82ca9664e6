"""Dynamic sentence sampling (Wang et al. 2018), over whole batches as in Neutron.

After two full epochs, an epoch keeps the batches whose loss fell most, and reviews a random part of the others.
"""

import numpy as np
import torch
from torch import Tensor

from common.logs import log

FULL_EPOCHS = 2  # a score needs two losses of the batch


class SentenceSampler:
    """Each array has an entry for every batch of the corpus. A loss is per token, and NaN until it is known."""

    def __init__(
        self, batches: int, keep_share: float | None, review_share: float | None, device: torch.device
    ) -> None:
        self.keep_share = keep_share or 1.0
        self.review_share = review_share or 0.0
        self.enabled = self.keep_share < 1
        self.losses = torch.full((batches,), torch.nan, device=device)  # in this epoch
        self.earlier_losses = np.full(batches, np.nan, np.float32)  # in the last epoch that had the batch
        self.scores = np.full(batches, np.inf, np.float32)  # the share by which the loss fell

    def choose(self, epoch: int, rng: np.random.Generator) -> np.ndarray:
        """The batches of an epoch that is about to begin."""
        total = len(self.scores)
        if not self.enabled:
            return np.arange(total)
        self._update_scores()
        if epoch <= FULL_EPOCHS:
            return np.arange(total)

        ranked = np.argsort(-self.scores, kind="stable")
        kept = max(1, _floor(self.keep_share * total))
        reviewed = min(total - kept, _floor(self.review_share * total * (1 - self.keep_share)))
        log.info("epoch %d keeps %d and reviews %d of %d batches", epoch, kept, reviewed, total)
        return np.concatenate([ranked[:kept], rng.choice(ranked[kept:], reviewed, replace=False)])

    def _update_scores(self) -> None:
        """Compare the losses of the epoch that has ended with the earlier ones, and clear them."""
        losses = self.losses.cpu().numpy()
        seen = np.isfinite(losses)
        seen_twice = seen & np.isfinite(self.earlier_losses)
        earlier = self.earlier_losses[seen_twice]
        self.scores[seen_twice] = (earlier - losses[seen_twice]) / np.maximum(earlier, 1e-9)
        self.earlier_losses[seen] = losses[seen]
        self.losses.fill_(torch.nan)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "losses": self.losses,
            "earlier": torch.tensor(self.earlier_losses),
            "scores": torch.tensor(self.scores),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.losses.copy_(state["losses"])
        self.earlier_losses = state["earlier"].numpy()
        self.scores = state["scores"].numpy()


def _floor(value: float) -> int:
    return int(value + 1e-9)  # 0.1 * 100 * (1 - 0.8) is a hair below 2
