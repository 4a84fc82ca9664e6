"""Dropout whose CPU masks are cut from bulk random bits: PyTorch's own draws them one by one, ten times slower."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 1 << 16  # the rate is rounded to a multiple of 1 / LEVELS


def dropout(x: Tensor, rate: float, training: bool = True, add_to: Tensor | None = None) -> Tensor:
    """`F.dropout(x)`, or `add_to + F.dropout(x)` in one pass. It follows `torch.manual_seed`."""
    if training and rate > 0:
        if x.device.type == "cpu" and x.dtype == torch.float32 and not torch.compiler.is_compiling():
            mask = _scaled_mask(x, rate)
            return x * mask if add_to is None else torch.addcmul(add_to, x, mask)
        x = F.dropout(x, rate)
    return x if add_to is None else add_to + x


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


def _scaled_mask(x: Tensor, rate: float) -> Tensor:
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    draws = generator.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
    mask = np.multiply(draws >= dropped, np.float32(LEVELS / (LEVELS - dropped)), dtype=np.float32)
    return torch.from_numpy(mask).view(x.shape)
