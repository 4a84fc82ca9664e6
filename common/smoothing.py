"""Label smoothing (Szegedy et al. 2016). Shapes: N tokens, V classes."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.devices import compilable


class LabelSmoothing(nn.Module):
    """The loss against q, which gives 1 - epsilon to the gold class and spreads epsilon evenly over the others.

    `unsmoothed` classes get no share of epsilon. `forbidden` ones get none either, and have no probability.
    With `kl` the loss is KL(q || p), which is the cross-entropy less the entropy of q.
    """

    spread: Tensor
    allowed: Tensor
    forbidden: Tensor

    def __init__(
        self,
        classes: int,
        epsilon: float,
        unsmoothed: Sequence[int] = (),
        forbidden: Sequence[int] = (),
        kl: bool = False,
    ) -> None:
        super().__init__()
        allowed = torch.ones(classes, dtype=torch.bool)
        allowed[list(forbidden)] = False
        smoothed = allowed.clone()
        smoothed[list(unsmoothed)] = False
        share = epsilon / max(1, int(smoothed.sum()) - 1)
        self.gold_share = 1 - epsilon
        self.entropy = 0.0
        if kl and share:
            self.entropy = -self.gold_share * math.log(self.gold_share) - epsilon * math.log(share)
        self.register_buffer("spread", smoothed * share, persistent=False)  # (V,) q of a class that is not the gold
        self.register_buffer("allowed", allowed.nonzero()[:, 0], persistent=False)
        self.register_buffer("forbidden", (~allowed).nonzero()[:, 0], persistent=False)

    @compilable
    def forward(self, logits: Tensor, gold: Tensor) -> Tensor:
        """The loss of each token, (N, V), (N,) -> (N,). Forbidden classes must have very low, finite logits."""
        return self.of_log_probs(logits.float().log_softmax(-1), gold)

    def of_log_probs(self, log_probs: Tensor, gold: Tensor) -> Tensor:
        with torch.autocast(log_probs.device.type, enabled=False):
            gold_excess = self.gold_share - self.spread[gold]
            return gold_excess * F.nll_loss(log_probs, gold, reduction="none") - log_probs @ self.spread - self.entropy
