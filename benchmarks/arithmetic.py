"""The floating-point operations of matrix products, as PyTorch counts them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from common import attention


def _added_product(_: Any, left: Sequence[int], right: Sequence[int], **__: Any) -> int:
    return 2 * left[0] * left[1] * right[1]


def _matrix_by_vector(matrix: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * matrix[0] * matrix[1]


@contextlib.contextmanager
def counted() -> Iterator[FlopCounterMode]:
    """Attention and LSTMs take their plain forms, which the counter sees. Hand over one item at a time: no padding."""
    also = {torch.ops.aten.addmm_: _added_product, torch.ops.aten.mv: _matrix_by_vector}
    with (
        mock.patch.object(attention, "LONGEST_PLAIN_ATTENTION", 0),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=also) as counter,
    ):
        yield counter
