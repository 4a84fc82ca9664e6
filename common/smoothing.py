"""Label-smoothed losses: a plain one on logits, and a fused one that never holds all the logits.

Shapes: N tokens, D width, V classes, R rows of one chunk.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Logits held at once: what stays in a CPU's cache, or enough to keep a GPU busy.
CHUNK_LOGITS_CPU = 1 << 21
CHUNK_LOGITS_GPU = 1 << 26
FEWEST_CHUNK_ROWS = 128


class LabelSmoothing(nn.Module):
    """The loss against q, which gives 1 - epsilon to the gold class and spreads epsilon evenly over the others.

    `unsmoothed` classes get no share of epsilon. `forbidden` ones get none either, and have no probability.
    With `kl` the loss is KL(q || p), which is the cross-entropy less the entropy of q.
    """

    spread: Tensor
    allowed: Tensor
    column: Tensor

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
        self.entropy = -self.gold_share * math.log(self.gold_share) - epsilon * math.log(share) if kl and share else 0.0
        self.register_buffer("spread", smoothed * share, persistent=False)  # (V,) q of a class that is not the gold
        self.register_buffer("allowed", allowed.nonzero()[:, 0], persistent=False)
        self.register_buffer("column", allowed.cumsum(0) - 1, persistent=False)  # (V,) class -> place in `allowed`

    def forward(self, logits: Tensor, gold: Tensor) -> Tensor:
        """The loss of each token, (N, V), (N,) -> (N,). Forbidden classes must have very low, finite logits."""
        log_probs = logits.float().log_softmax(-1)
        gold_log_probs = log_probs.gather(1, gold[:, None])[:, 0]
        spread_log_probs = (log_probs * self.spread).sum(1)
        return -(self.gold_share - self.spread[gold]) * gold_log_probs - spread_log_probs - self.entropy

    def fused(self, states: Tensor, classifier: nn.Linear, gold: Tensor) -> tuple[Tensor, Tensor]:
        """`self(classifier(states), gold)`: its sum, to call `backward` on, and its detached terms (N,).

        Logits are formed a chunk at a time, with their gradients, and not at all for forbidden classes.
        """
        weight: Tensor = classifier.weight
        bias: Tensor = weight.new_zeros(len(weight)) if classifier.bias is None else classifier.bias
        spread, gold_excess = self.spread, self.gold_share - self.spread[gold]
        if len(self.allowed) < len(weight):
            weight, bias, spread = (x.index_select(0, self.allowed) for x in (weight, bias, spread))
            gold = self.column[gold]
        kind = states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        with torch.autocast(kind, enabled=False):
            return _FusedLoss.apply(
                states.to(weight.dtype), weight, bias, gold, gold_excess, spread, self.entropy, dtype
            )


class _FusedLoss(torch.autograd.Function):
    """loss = logsumexp(z) - q . z for z = W h + b, so d loss / d z = softmax(z) - q.

    q = spread + gold_excess * onehot(gold). Its `spread` part is the same for all tokens and needs no logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor,
        gold: Tensor,
        gold_excess: Tensor,
        spread: Tensor,
        entropy: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        spread_weight = spread @ weight  # (D,)
        losses = -(states @ spread_weight) - spread @ bias - entropy
        grad_states = -spread_weight.expand_as(states)
        grad_weight = torch.outer(spread, -states.sum(0))
        grad_bias = spread * -len(states)

        # Logits are in bits: exp2 is much cheaper than exp on a CPU.
        bits = 1 / math.log(2)
        states_in_bits, bias_in_bits, low_weight = (states * bits).to(dtype), (bias * bits).to(dtype), weight.to(dtype)
        budget = CHUNK_LOGITS_CPU if states.device.type == "cpu" else CHUNK_LOGITS_GPU
        chunk = max(FEWEST_CHUNK_ROWS, budget // len(weight))
        for start in range(0, len(states), chunk):
            rows = slice(start, start + chunk)
            target, excess = gold[rows, None], gold_excess[rows, None]  # (R, 1)
            z = torch.addmm(bias_in_bits, states_in_bits[rows], low_weight.T).to(weight.dtype)  # (R, V)
            gold_z, peak = z.gather(1, target), z.amax(1, keepdim=True)
            total = z.sub_(peak).exp2_().sum(1, keepdim=True)
            losses[rows] += (total.log2() + peak - excess * gold_z)[:, 0] / bits
            # z becomes total * (softmax - gold part of q); the division is left to the narrower factors.
            z.scatter_add_(1, target, -excess * total)
            if dtype == weight.dtype:
                grad_states[rows].addcdiv_(z @ weight, total)
                grad_weight.addmm_(z.T, states[rows] / total)
                grad_bias.addmv_(z.T, 1 / total[:, 0])
            else:  # 16 bits have no room for the undivided values, nor for sums over many chunks
                grad_bias += z.div_(total).sum(0)
                z = z.to(dtype)
                grad_states[rows] += z @ low_weight
                grad_weight += z.T @ states[rows].to(dtype)
        ctx.save_for_backward(grad_states, grad_weight, grad_bias)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None, None, None, None, None
