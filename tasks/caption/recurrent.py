"""The fast path of `--fast_recurrence`: a linear layer that every step of a recurrence calls.

Autograd would form the whole matrix's gradient at each step and add them up, which takes longer than the steps
themselves. Here each step's inputs and output gradients are set aside, and one product gives their sum.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import devices

FEW_ROWS = 64  # up to here, a CPU is a third faster with the matrix on the left


def for_many_steps(layer: nn.Linear, fast: bool) -> Callable[[Tensor], Tensor]:
    """The layer, or a faster stand-in for one forward pass. One that is wrapped, hooked or replaced stays itself."""
    if fast and not torch.compiler.is_compiling() and devices.is_bare(layer, nn.Linear):
        return _Reused(layer)
    return layer


class _Reused:
    def __init__(self, layer: nn.Linear) -> None:
        device_type = layer.weight.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else layer.weight.dtype
        self.weight = layer.weight.detach().to(dtype)
        self.bias = None if layer.bias is None else layer.bias.to(dtype)
        self.uses: list[tuple[Tensor, Tensor]] = []  # each step's input, and the gradient of its output
        self.link = None
        if torch.is_grad_enabled() and layer.weight.requires_grad:
            self.link = _WeightGradient.apply(layer.weight, self.uses)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.link is None:
            return _linear(x, self.weight, self.bias)
        return _Use.apply(x, self.weight, self.bias, self.link, self.uses)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_cpu or len(x) > FEW_ROWS:
        return F.linear(x, weight, bias)
    product = (weight @ x.T.contiguous()).T.contiguous()
    return product if bias is None else product + bias


class _WeightGradient(torch.autograd.Function):
    """Every use depends on this node's output, so its backward pass comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, uses: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.uses = uses
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        inputs = torch.cat([x for x, _ in ctx.uses])
        grads = torch.cat([grad for _, grad in ctx.uses])
        ctx.uses.clear()
        return grads.T @ inputs, None


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, link: Tensor, uses: list[Any]) -> Tensor:
        ctx.save_for_backward(x, weight, link)
        ctx.uses = uses
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, link = ctx.saved_tensors
        ctx.uses.append((x.detach(), grad))
        x_grad = grad @ weight if ctx.needs_input_grad[0] else None
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        return x_grad, None, bias_grad, link.detach(), None
