"""bf16 on a CPU. oneDNN compiles a kernel for each new shape, which takes longer than twenty small products.

Every batch has another number of tokens, so linear layers get some rows of padding, and their shapes repeat.
"""

import math

import torch.nn.functional as F
from torch import Tensor

SIZES_PER_DOUBLING = 8
SMALLEST_STEP = 16


def rounded_up(rows: int) -> int:
    step = max(SMALLEST_STEP, 2 ** (rows.bit_length() - 1) // SIZES_PER_DOUBLING)
    return step * math.ceil(rows / step)


def padded_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, under its own argument names."""
    rows = input.flatten(0, -2) if input.ndim > 1 else input[None]
    padded = F.pad(rows, (0, 0, 0, rounded_up(len(rows)) - len(rows)))
    return F.linear(padded, weight, bias)[: len(rows)].view(*input.shape[:-1], *weight.shape[:-1])
