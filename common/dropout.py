"""Dropout whose CPU masks are cut from bulk random bits: PyTorch's own draws them one by one, ten times slower."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 1 << 16  # the rate is rounded to a multiple of 1 / LEVELS


def dropout(x: Tensor, rate: float, training: bool = True, add_to: Tensor | None = None) -> Tensor:
    """`F.dropout(x)`, or `add_to + F.dropout(x)` in one pass. It follows `torch.manual_seed`."""
    if training and rate > 0:
        if is_plain_cpu(x):
            return _Drop.apply(x, add_to, *kept_mask(x, rate))
        x = F.dropout(x, rate)
    return x if add_to is None else add_to + x


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


def is_plain_cpu(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def kept_mask(x: Tensor, rate: float) -> tuple[Tensor, float]:
    """Zeros and ones in the shape of x, and the factor that keeps the mean."""
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    draws = generator.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
    mask = torch.empty_like(x, memory_format=torch.contiguous_format)
    np.greater_equal(draws, dropped, out=mask.view(-1).numpy())
    return mask, LEVELS / (LEVELS - dropped)


class _Drop(torch.autograd.Function):
    """One pass each way. Autograd would make a second one for the factor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, add_to: Tensor | None, mask: Tensor, gain: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.gain = gain
        return torch.addcmul(x.new_zeros(()) if add_to is None else add_to, x, mask, value=gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (mask,) = ctx.saved_tensors
        of_x = torch.addcmul(grad.new_zeros(()), grad, mask, value=ctx.gain)
        return of_x, grad if ctx.needs_input_grad[1] else None, None, None
