"""The label-smoothed loss of a linear classifier, without ever holding all the logits.

For a state h, the logits are z = W h + b, and the smoothed target is q = spread + gold_excess * onehot(gold). Then

    loss = logsumexp(z) - q . z        d loss / d z = softmax(z) - q

Only logsumexp(z) needs all the logits, so they are formed a chunk of tokens at a time, together with the gradients.
Shapes: N tokens; D width; V classes; R tokens of one chunk.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.devices import is_bare
from common.smoothing import LabelSmoothing

FORBIDDEN_LOGIT = -50.0  # no probability in fp32, yet every loss stays finite
# Logits held at once: what stays in a CPU's cache, or enough to keep a GPU busy.
CHUNK_LOGITS_CPU = 1 << 21
CHUNK_LOGITS_GPU = 1 << 26
KERNEL_ROWS = 48  # the width of a CPU's kernel; a chunk is two or more of these
LARGEST_TOTAL = 2.0**64  # far enough from overflow for the products that follow


def applies(smoothing: LabelSmoothing, logits_of: Callable[[Tensor], Tensor], classifier: nn.Linear) -> bool:
    """Whether `summed` computes what `smoothing(logits_of(states), gold)` would, and passes over no hook.

    It does if all that `logits_of` does is to call the classifier and fill in the forbidden classes. That is read from
    its calls, not its results, so an edit is seen even while it changes no value, as a loose cap does at first.
    """
    if not (is_bare(classifier, nn.Linear) and is_bare(smoothing, LabelSmoothing)):
        return False
    states, raw_logits, logits = (torch.empty(0, 0) for _ in range(3))  # placeholders, known by their identity
    plain_calls = [
        _Call(F.linear, (states, classifier.weight, classifier.bias), result=raw_logits),
        _Call(Tensor.index_fill, (raw_logits, 1, smoothing.forbidden, FORBIDDEN_LOGIT), result=logits),
    ]
    try:
        with _DryRun(plain_calls):
            return logits_of(states) is logits
    except _OtherCall:
        return False


def summed(smoothing: LabelSmoothing, states: Tensor, classifier: nn.Linear, gold: Tensor) -> tuple[Tensor, Tensor]:
    """States (N, D) and gold ids (N,) -> the sum to call `backward` on, and its detached terms (N,)."""
    weight: Tensor = classifier.weight  # (V, D)
    bias: Tensor = weight.new_zeros(len(weight)) if classifier.bias is None else classifier.bias
    spread = smoothing.spread  # (V,)
    gold_excess = smoothing.gold_share - spread[gold]  # (N,)
    if len(smoothing.forbidden):  # their logits are never formed
        weight = weight.index_select(0, smoothing.allowed)
        bias = bias.index_select(0, smoothing.allowed)
        spread = spread[smoothing.allowed]
        gold = torch.searchsorted(smoothing.allowed, gold)

    # Only the large products are in the autocast's precision.
    device_type = states.device.type
    product_dtype = weight.dtype
    if torch.is_autocast_enabled(device_type):
        product_dtype = torch.get_autocast_dtype(device_type)
    with torch.autocast(device_type, enabled=False):
        states = states.to(weight.dtype)
        return _FusedLoss.apply(
            states, weight, bias, _Targets(gold, gold_excess, spread), smoothing.entropy, product_dtype
        )


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: Tensor


class _OtherCall(Exception):
    """The code under a `_DryRun` does something else than was expected."""


class _DryRun(TorchFunctionMode):
    """Answers the expected calls of torch functions, in order, and raises at any other. None of them is run."""

    def __init__(self, expected: list[_Call]) -> None:
        super().__init__()
        self.expected = iter(expected)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        call = next(self.expected, None)
        if call is None or function != call.function or kwargs:
            raise _OtherCall
        if list(map(_identity, args)) != list(map(_identity, call.arguments)):
            raise _OtherCall
        return call.result


def _identity(argument: Any) -> Any:
    return id(argument) if isinstance(argument, Tensor) else argument


class _Targets(NamedTuple):
    """q = spread + gold_excess * onehot(gold)."""

    gold: Tensor  # (N,)
    gold_excess: Tensor  # (N,)
    spread: Tensor  # (V,)


class _CrossEntropy(NamedTuple):
    """That of each token, and the gradients of their sum."""

    values: Tensor  # (N,)
    grad_states: Tensor  # (N, D)
    grad_weight: Tensor  # (V, D)
    grad_bias: Tensor  # (V,)


class _FusedLoss(torch.autograd.Function):
    """The forward pass computes the gradients too, and the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: _Targets,
        entropy: float,
        product_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        cross_entropy = None
        if states.is_cpu and product_dtype == weight.dtype:
            cross_entropy = _in_one_pass(states, weight, bias, targets)
        if cross_entropy is None:
            cross_entropy = _in_chunks(states, weight, bias, targets, product_dtype)
        losses = cross_entropy.values - entropy
        ctx.save_for_backward(cross_entropy.grad_states, cross_entropy.grad_weight, cross_entropy.grad_bias)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        grad_states, grad_weight, grad_bias = (grad * grad_total for grad in ctx.saved_tensors)
        return grad_states, grad_weight, grad_bias, None, None, None


def _chunks(states: Tensor, classes: int) -> list[slice]:
    budget = CHUNK_LOGITS_CPU if states.is_cpu else CHUNK_LOGITS_GPU
    rows = KERNEL_ROWS * max(2, round(budget / classes / KERNEL_ROWS))
    return [slice(start, start + rows) for start in range(0, len(states), rows)]


def _in_chunks(
    states: Tensor, weight: Tensor, bias: Tensor, targets: _Targets, product_dtype: torch.dtype
) -> _CrossEntropy:
    """For any logits, device and precision."""
    values = states.new_empty(len(states))
    grad_states = torch.empty_like(states)
    grad_weight = torch.zeros_like(weight)
    grad_bias = torch.zeros_like(bias)
    states, weight, bias = (tensor.to(product_dtype) for tensor in (states, weight, bias))
    for rows in _chunks(states, len(weight)):
        gold = targets.gold[rows, None]  # (R, 1)
        gold_excess = targets.gold_excess[rows, None]  # (R, 1)
        log_probs = torch.addmm(bias, states[rows], weight.T).log_softmax(1, dtype=values.dtype)  # (R, V)
        values[rows] = -(log_probs @ targets.spread) - (gold_excess * log_probs.gather(1, gold))[:, 0]

        # Near zero loss softmax(z) and q almost cancel, so their difference is taken before rounding to 16 bits.
        grad_logits = log_probs.exp_().sub_(targets.spread).scatter_add_(1, gold, -gold_excess)  # (R, V)
        grad_bias += grad_logits.sum(0)
        grad_logits = grad_logits.to(product_dtype)
        grad_states[rows] = grad_logits @ weight
        grad_weight += grad_logits.T @ states[rows]
    return _CrossEntropy(values, grad_states, grad_weight, grad_bias)


def _in_one_pass(states: Tensor, weight: Tensor, bias: Tensor, targets: _Targets) -> _CrossEntropy | None:
    """For a CPU in fp32, with one pass over the logits besides the products. None if a token's loss is too large.

    Two more columns make the products do the rest: [W, b, 1] . [h, 1, -z_gold] = z - z_gold, so the gold logit stands
    in for the peak; and the product of the exponentials with the column of ones is their sum.
    """
    gold, gold_excess, spread = targets
    gold_weight = weight.index_select(0, gold)  # (N, D)
    gold_logits = (states * gold_weight).sum(1) + bias[gold]  # (N,)
    wide_weight = torch.cat([weight, bias[:, None], torch.ones_like(bias[:, None])], dim=1)  # (V, D + 2)
    wide_states = torch.cat([states, torch.ones_like(states[:, :1]), -gold_logits[:, None]], dim=1)  # (N, D + 2)
    states_in_bits = wide_states / math.log(2)  # exp2 is much cheaper than exp
    weighted_sums = torch.empty_like(wide_states)  # of the rows of `wide_weight`, by the exponentials
    wide_grad = torch.zeros_like(wide_weight)
    for rows in _chunks(states, len(weight)):
        exponentials = (wide_weight @ states_in_bits[rows].T.contiguous()).exp2_()  # (V, R), the faster way round
        weighted_sums[rows] = (wide_weight.T @ exponentials).T
        wide_grad.addmm_(exponentials, wide_states[rows] / weighted_sums[rows, -1:])
    totals = weighted_sums[:, -1]  # (N,)
    if not (totals < LARGEST_TOTAL).all():
        return None

    # That was logsumexp(z) with its gradients. Subtract q . z, which has the spread's part and the gold class's.
    spread_weight = spread @ weight  # (D,)
    values = totals.log() + gold_logits - gold_excess * gold_logits - states @ spread_weight - spread @ bias
    grad_states = weighted_sums[:, :-2] / totals[:, None] - spread_weight
    grad_states.addcmul_(gold_weight, gold_excess[:, None], value=-1)
    grad_weight = wide_grad[:, :-2].addr(spread, -states.sum(0))
    grad_weight.index_add_(0, gold, states * -gold_excess[:, None])
    grad_bias = wide_grad[:, -2] - spread * len(states)
    grad_bias.index_add_(0, gold, -gold_excess)
    return _CrossEntropy(values, grad_states, grad_weight, grad_bias)
