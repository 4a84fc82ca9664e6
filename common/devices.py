"""The device, and how it computes: precision, `torch.compile`, and the settings that make a CPU faster.

Precision is that of forward passes. Weights, gradients and optimiser states are always fp32.
"""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.cli.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str | torch.device, local_rank: int = 0) -> torch.device:
    """What `--device` means for the process of this rank on its node."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"--device {name}: not a device; use auto, cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"--device {name}: only cpu and cuda are supported")
    if device.index is not None and local_rank > 0:
        raise InputError(f"--device {name} would put all processes of a node on one GPU; use --device cuda")
    visible = torch.cuda.device_count()
    if visible == 1 and "LOCAL_RANK" not in os.environ:  # srun --gpus-per-task shows each task its own GPU alone
        local_rank = 0
    index = local_rank if device.index is None else device.index
    if index >= visible:
        raise InputError(f"--device {name}: needs GPU {index}, but {visible} GPUs are visible")
    return torch.device("cuda", index)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def dtype_of(precision: str, device: torch.device) -> torch.dtype:
    """What `--precision` means on this device."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if has_bf16(device) else torch.float16


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = dtype_of(precision, device)
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def compile_each(layers: Iterable[nn.Module]) -> None:
    """In place, so that names in the state dict stay as they are. One graph serves batches of every length."""
    # Else two sizes that happen to be equal in the first batch are taken to be one, and the next batch compiles anew.
    shapes: Any = importlib.import_module("torch.fx.experimental._config")
    shapes.use_duck_shape = False
    for layer in layers:
        layer.compile(dynamic=True)


def eager(compiled: bool) -> contextlib.AbstractContextManager[Any]:
    """For evaluation and search, whose layouts would each need graphs of their own."""
    return torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext()


def is_bare(module: nn.Module, kind: type) -> bool:
    """Whether a fast path may stand in for the module: it is just that class, with no wrapper, subclass or hook."""
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    has_hooks = any(getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in hooks)
    return type(module) is kind and not has_hooks and "forward" not in vars(module)


@contextlib.contextmanager
def tuned_cpu() -> Iterator[None]:
    """Process-wide settings. Commands apply them; a notebook may use `with tuned_cpu():`."""
    _keep_freed_memory()
    torch.set_flush_denormal(True)  # tiny probabilities would otherwise slow some CPUs down many times over
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and pays page faults to get it back."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, 1 << 30)
        libc.mallopt(trim_threshold, 1 << 30)
