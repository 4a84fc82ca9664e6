"""Dropout whose CPU masks are cut from bulk random bits. PyTorch and its compiler draw them one by one, far slower."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 1 << 16  # the rate is rounded to a multiple of 1 / LEVELS


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    """`F.dropout`. It follows `torch.manual_seed`."""
    if not training or rate == 0:
        return x
    if not x.is_cpu:
        return F.dropout(x, rate)
    return (x * scaled_mask(x.shape, rate)).to(x.dtype)


def scaled_mask(shape: torch.Size, rate: float) -> Tensor:
    """0 with probability `rate`, and else the factor that keeps the mean."""
    draw = _draw_as_operator if torch.compiler.is_compiling() else _draw
    return draw(torch.randint(1 << 62, ()), shape, rate)


def _draw(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    dropped_levels = min(round(rate * LEVELS), LEVELS - 1)
    size = math.prod(shape)
    draws = np.random.SFC64(int(seed)).random_raw(size // 4 + 1).view(np.uint16)  # four from each 64 bits
    mask = torch.empty(shape, dtype=torch.float32)
    np.greater_equal(draws[:size], dropped_levels, out=mask.view(-1).numpy())
    return mask.mul_(LEVELS / (LEVELS - dropped_levels))


# The compiler calls an operator as it is.
_draw_as_operator = torch.library.custom_op("pentatrain::dropout_mask", _draw, mutates_args=())
_draw_as_operator.register_fake(lambda seed, shape, rate: seed.new_empty(shape, dtype=torch.float32))
