"""Named loss terms. An update minimises the sum over the names of weight * sum / count.

Each sum and each count is over the whole update, so any number of processes and micro-batches gives the same result.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from common.cli.errors import RunError
from common.distributed import World
from common.logs import Value


class LossTerms:
    """The terms of one update."""

    def __init__(self, counts: Mapping[str, float], world: World, weights: Mapping[str, float] | None = None) -> None:
        """`counts` are those of this process's shard. A term that has no weight has the weight 1. Collective."""
        self.world = world
        self.counts = world.sum_by_name(counts)
        self.weights = dict(weights or {})
        self._sums = {name: torch.zeros((), device=world.device) for name in self.counts}

    def factor(self, name: str) -> float:
        """What the term's sum is multiplied by. A term with nothing to count is left out."""
        if name not in self.counts:
            raise RunError(f"the loss {name!r} has no count: in `loss_counts`, say what its sum is divided by")
        return self.weights.get(name, 1.0) / self.counts[name] if self.counts[name] else 0.0

    def add(self, sums: Mapping[str, Tensor]) -> Tensor:
        """Note the sums of one micro-batch. Returns its part of the update's loss, to call `backward` on."""
        loss = torch.zeros((), device=self.world.device)
        for name, total in sums.items():
            if total.ndim:
                raise RunError(f"the loss {name!r} has the shape {list(total.shape)}; return its sum")
            loss = loss + self.factor(name) * total
            self._sums[name] += total.detach()
        return loss

    def metrics(self, total_key: str = "train_loss", term_key: str = "train_{}_loss") -> dict[str, Value]:
        """The update's loss, and each term as (sum, count), for `Tally.add`. Collective."""
        sums = dict(zip(self._sums, self.world.sum(torch.stack(list(self._sums.values()))), strict=True))
        metrics: dict[str, Value] = {total_key: sum(self.factor(name) * total for name, total in sums.items())}
        if len(sums) > 1 or self.weights:  # else the one term is the loss itself
            metrics |= {term_key.format(name): (total, self.counts[name]) for name, total in sums.items()}
        return metrics
