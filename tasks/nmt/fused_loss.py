"""The label-smoothed loss of a linear classifier, without ever holding all the logits.

Shapes: N tokens, D width, V classes, R rows of one chunk.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.devices import is_bare
from common.smoothing import LabelSmoothing

# Logits held at once: what stays in a CPU's cache, or enough to keep a GPU busy.
CHUNK_LOGITS_CPU = 1 << 21
CHUNK_LOGITS_GPU = 1 << 26
FEWEST_CHUNK_ROWS = 48  # and chunks are a multiple of this, which is the width of a CPU's kernel
LARGEST_TOTAL = 2.0**64  # far enough from overflow for the products that follow


def applies(smoothing: LabelSmoothing, logits_of: Callable[[Tensor], Tensor], classifier: nn.Linear) -> bool:
    """Whether `summed` computes what `smoothing(logits_of(states), gold)` would, and passes over no hook.

    It does if all that `logits_of` does is to call the classifier and fill in the forbidden classes.
    """
    if not (is_bare(classifier, nn.Linear) and is_bare(smoothing, LabelSmoothing)):
        return False
    states = classifier.weight.new_zeros(0, classifier.in_features)
    with _Trace() as trace:
        logits_of(states)
    if [call[0] for call in trace.calls] != [F.linear, Tensor.index_fill]:
        return False
    (_, inputs, weight, bias), (_, *fill_arguments) = trace.calls
    is_classifier = inputs is states and weight is classifier.weight and bias is classifier.bias
    return is_classifier and any(argument is smoothing.forbidden for argument in fill_arguments)


def summed(smoothing: LabelSmoothing, states: Tensor, classifier: nn.Linear, gold: Tensor) -> tuple[Tensor, Tensor]:
    """The sum to call `backward` on, and its detached terms (N,).

    Logits are formed a chunk at a time, with their gradients, and not at all for forbidden classes.
    """
    weight: Tensor = classifier.weight
    bias: Tensor = weight.new_zeros(len(weight)) if classifier.bias is None else classifier.bias
    spread = smoothing.spread
    gold_excess = smoothing.gold_share - spread[gold]
    if len(smoothing.forbidden):
        weight = weight.index_select(0, smoothing.allowed)
        bias = bias.index_select(0, smoothing.allowed)
        spread = spread[smoothing.allowed]
        gold = torch.searchsorted(smoothing.allowed, gold)
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    with torch.autocast(kind, enabled=False):
        return _FusedLoss.apply(
            states.to(weight.dtype), weight, bias, gold, gold_excess, spread, smoothing.entropy, dtype
        )


class _Trace(TorchFunctionMode):
    """Notes each call of a torch function, as (function, *arguments)."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((function, *args))
        return function(*args, **(kwargs or {}))


class _FusedLoss(torch.autograd.Function):
    """loss = logsumexp(z) - q . z for z = W h + b, so d loss / d z = softmax(z) - q.

    q = spread + gold_excess * onehot(gold). Only the softmax's part needs all the logits.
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
        spread_weight, gold_weight = spread @ weight, weight.index_select(0, gold)  # (D,), (N, D)
        gold_logits = (states * gold_weight).sum(1) + bias[gold]
        one_pass = states.is_cpu and dtype == weight.dtype
        parts = _softmax_parts_in_one_pass(states, weight, bias, gold_logits) if one_pass else None
        log_totals, grad_states, grad_weight, grad_bias = parts or _softmax_parts(states, weight, bias, dtype)
        losses = log_totals - gold_excess * gold_logits - states @ spread_weight - spread @ bias - entropy
        grad_states = (grad_states - spread_weight).addcmul_(gold_weight, gold_excess[:, None], value=-1)
        grad_weight = grad_weight.addr(spread, -states.sum(0)).index_add_(0, gold, states * -gold_excess[:, None])
        grad_bias = (grad_bias - spread * len(states)).index_add_(0, gold, -gold_excess)
        ctx.save_for_backward(grad_states, grad_weight, grad_bias)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None, None, None, None, None


def _chunks(states: Tensor, classes: int) -> list[slice]:
    budget = CHUNK_LOGITS_CPU if states.is_cpu else CHUNK_LOGITS_GPU
    size = FEWEST_CHUNK_ROWS * max(2, round(budget / classes / FEWEST_CHUNK_ROWS))
    return [slice(start, start + size) for start in range(0, len(states), size)]


def _softmax_parts(states: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """logsumexp(z) (N,), and its sum's gradients by the states, the weight and the bias. Products are in `dtype`."""
    log_totals, of_states = states.new_empty(len(states)), torch.empty_like(states)
    of_weight, of_bias = torch.zeros_like(weight), torch.zeros_like(bias)
    states, weight, bias = states.to(dtype), weight.to(dtype), bias.to(dtype)
    for rows in _chunks(states, len(weight)):
        z = torch.addmm(bias, states[rows], weight.T).to(of_weight.dtype)  # (R, V)
        peak = z.amax(1, keepdim=True)
        total = z.sub_(peak).exp_().sum(1, keepdim=True)
        log_totals[rows] = (total.log() + peak)[:, 0]
        of_bias += z.div_(total).sum(0)
        z = z.to(dtype)
        of_states[rows] = z @ weight
        of_weight += z.T @ states[rows]
    return log_totals, of_states, of_weight, of_bias


def _softmax_parts_in_one_pass(
    states: Tensor, weight: Tensor, bias: Tensor, gold_logits: Tensor
) -> tuple[Tensor, ...] | None:
    """The same, with one pass over the logits besides the products. None if a token's loss is too large for that.

    Two more columns let the products add the bias, shift by the gold logit, and sum the exponentials.
    """
    wide_weight = torch.cat([weight, bias[:, None], torch.ones_like(bias[:, None])], dim=1)  # (V, D + 2)
    wide_states = torch.cat([states, torch.ones_like(states[:, :1]), -gold_logits[:, None]], dim=1)  # (N, D + 2)
    in_bits = wide_states / math.log(2)  # exp2 is much cheaper than exp
    sums, of_weight = torch.empty_like(wide_states), torch.zeros_like(wide_weight)
    for rows in _chunks(states, len(weight)):
        powers = (wide_weight @ in_bits[rows].T.contiguous()).exp2_()  # (V, R): the products are fastest this way round
        sums[rows] = (wide_weight.T @ powers).T
        of_weight.addmm_(powers, wide_states[rows] / sums[rows, -1:])
    totals = sums[:, -1]
    if not (totals < LARGEST_TOTAL).all():
        return None
    return totals.log() + gold_logits, sums[:, :-2] / totals[:, None], of_weight[:, :-2], of_weight[:, -2]
