"""A matrix that every step of a recurrence multiplies by.

Autograd would form the whole matrix's gradient at each step and add them up, which takes longer than the steps
themselves. Here each step's inputs and output gradients are set aside, and one product gives their sum.
"""

from typing import Any

import torch
from torch import Tensor

FEW_ROWS = 64  # up to here, a CPU is a third faster with the matrix on the left


class Reused:
    """`Reused(weight)(x, add)` is `add + x @ weight.T`. Make one for each forward pass."""

    def __init__(self, weight: Tensor) -> None:
        kind = weight.device.type
        self.weight = weight.detach().to(
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        )
        self.uses: list[tuple[Tensor, Tensor]] = []
        self.link = (
            _WeightGradient.apply(weight, self.uses) if torch.is_grad_enabled() and weight.requires_grad else None
        )

    def __call__(self, x: Tensor, add: Tensor) -> Tensor:
        x, add = x.to(self.weight.dtype), add.to(self.weight.dtype)
        if self.link is None:
            return _product(x, add, self.weight)
        return _Use.apply(x, add.expand(len(x), -1), self.link, self.weight, self.uses)


def _product(x: Tensor, add: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu and len(x) <= FEW_ROWS:
        return add.expand(len(x), -1).clone(memory_format=torch.contiguous_format).add_((weight @ x.T.contiguous()).T)
    return torch.addmm(add, x, weight.T)


class _WeightGradient(torch.autograd.Function):
    """Every use depends on this node's output, so its backward pass comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, uses: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.uses = uses
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        inputs, grads = (torch.cat(each) for each in zip(*ctx.uses, strict=True))
        ctx.uses.clear()
        return grads.T @ inputs, None


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, add: Tensor, link: Tensor, weight: Tensor, uses: list[Any]) -> Tensor:
        ctx.save_for_backward(x, link, weight)
        ctx.uses = uses
        return _product(x, add, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, link, weight = ctx.saved_tensors
        ctx.uses.append((x.detach(), grad))
        return grad @ weight if ctx.needs_input_grad[0] else None, grad, link.detach(), None, None
