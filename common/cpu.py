"""Process-wide settings that make a CPU faster. Commands apply them; a notebook may use `with cpu.tuned():`."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def tuned() -> Iterator[None]:
    _keep_freed_memory()
    torch.set_flush_denormal(True)  # tiny probabilities would otherwise slow some CPUs down many times over
    switched = _switch_to_onednn()
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        if switched:
            torch.set_float32_matmul_precision("highest")


def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and pays page faults to get it back."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, 1 << 30)
        libc.mallopt(trim_threshold, 1 << 30)


def _switch_to_onednn() -> bool:
    """On an AMD CPU with AVX-512, oneDNN's fp32 products are twice as fast as MKL's.

    PyTorch hands them over only if oneDNN may round to bf16, which it does only with AMX; a probe makes sure. The
    choice never rests on a timing, so every launch on one machine computes the same bits.
    """
    has: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    onednn: Any = torch.backends.mkldnn
    is_amd, untouched = has.get("sse4a"), onednn.matmul.fp32_precision in ("none", "ieee")
    if not (is_amd and has.get("avx512_f") and untouched) or has.get("amx_tile"):
        return False
    torch.set_float32_matmul_precision("medium")
    probe = torch.full((256, 256), 1 + 2.0**-20)
    if not (exact := torch.equal(probe @ torch.eye(256), probe)):
        torch.set_float32_matmul_precision("highest")
    return exact
