"""Dropout whose CPU masks are cut from bulk random bits: PyTorch's own draws them one by one, ten times slower."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 1 << 16  # the rate is rounded to a multiple of 1 / LEVELS


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    """`F.dropout`. It follows `torch.manual_seed`."""
    if not training or rate == 0:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    return (x * scaled_mask(x.shape, rate)).to(x.dtype)


def scaled_mask(shape: torch.Size, rate: float) -> Tensor:
    """0 with probability `rate`, and else the factor that keeps the mean."""
    dropped_levels = min(round(rate * LEVELS), LEVELS - 1)
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    draws = generator.random_raw(shape.numel() // 4 + 1).view(np.uint16)  # four from each 64 bits
    mask = torch.empty(shape, dtype=torch.float32)
    np.greater_equal(draws[: shape.numel()], dropped_levels, out=mask.view(-1).numpy())
    return mask.mul_(LEVELS / (LEVELS - dropped_levels))
