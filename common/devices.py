"""The device, and how it computes: precision, `torch.compile`, and the settings that make a CPU faster.

Precision is that of forward passes. Weights, gradients and optimiser states are always fp32.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.cli.errors import InputError
from common.cpu_bf16 import padded_linear

F = TypeVar("F", bound=Callable[..., Any])
MOST_GRAPHS = 64  # of one function; it has one for each shape of module that runs it, and for sizes of 1
_compiling = ContextVar("compiling", default=False)
DRIVER_FILE = Path("/proc/driver/nvidia/version")
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str | torch.device, local_rank: int = 0) -> torch.device:
    """What `--device` means for the process of this rank on its node."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or _gpus_are_allocated() else "cpu"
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
    if not torch.cuda.is_available():
        raise _unusable("PyTorch can use no GPU")
    visible = torch.cuda.device_count()
    if visible == 1 and "LOCAL_RANK" not in os.environ:  # srun --gpus-per-task shows each task its own GPU alone
        local_rank = 0
    index = local_rank if device.index is None else device.index
    if index >= visible:
        raise InputError(f"--device {name}: needs GPU {index}, but {visible} GPUs are visible")
    return torch.device("cuda", index)


def _gpus_are_allocated() -> bool:
    """Whether this launch was meant to have a GPU. On the CPU instead, a job would be requeued for ever."""
    env = os.environ
    if "CUDA_VISIBLE_DEVICES" in env:
        return env["CUDA_VISIBLE_DEVICES"].strip() not in ("", "-1", "NoDevFiles")
    if "SLURM_JOB_ID" in env:
        return bool(env.get("SLURM_JOB_GPUS") or env.get("SLURM_STEP_GPUS"))
    return torch.version.cuda is not None and os.path.exists("/dev/nvidia0")


def _unusable(problem: str) -> InputError:
    version = re.search(r"\d{3}\.[\d.]+", DRIVER_FILE.read_text()) if DRIVER_FILE.exists() else None
    driver = f"NVIDIA driver {version[0]}" if version else "no NVIDIA driver"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
    return InputError(
        f"{problem}: torch {torch.__version__} is built for {build}, and this machine has {driver}. PyTorch's default "
        "wheel (cu130) needs driver 580 and a GPU newer than the V100; with an older driver or GPU, install its cu126 "
        "wheel. To compute on the CPU, give --device cpu"
    )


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


class ReplacedLinear(TorchFunctionMode):
    """Within it, `linear` does the work of every linear layer. Modules and their hooks stay as they are."""

    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self.linear = linear

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and not torch.compiler.is_compiling():  # it would compile each size anew
            function = self.linear
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def autocast(precision: str, device: torch.device) -> Iterator[None]:
    dtype = dtype_of(precision, device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, dtype, enabled=dtype != torch.float32))
        if device.type == "cpu" and dtype == torch.bfloat16:
            stack.enter_context(ReplacedLinear(padded_linear))
        yield


@contextlib.contextmanager
def compiling(enabled: bool) -> Iterator[None]:
    """Within the block, what is `@compilable` runs compiled. Search and checks, with other layouts, stay outside."""
    token = _compiling.set(enabled)
    try:
        yield
    finally:
        _compiling.reset(token)


def compilable(function: F) -> F:
    """Marks a function or method for `--compile`. It should hold tensor code alone: no NumPy, no loop over time."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not _compiling.get():
            return function(*arguments, **options)
        return _compiled(function)(*arguments, **options)

    return cast(F, call)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph serves batches of every length."""
    shapes: Any = importlib.import_module("torch.fx.experimental._config")
    dynamo: Any = importlib.import_module("torch._dynamo.config")
    autograd: Any = importlib.import_module("torch._functorch.config")
    shapes.use_duck_shape = False  # else two sizes that happen to be equal in the first batch are taken to be one
    dynamo.skip_nnmodule_hook_guards = False  # else a hook that is added later never fires
    dynamo.recompile_limit = MOST_GRAPHS
    autograd.donated_buffer = False  # else `retain_graph` is refused
    return torch.compile(function, dynamic=True)


def is_bare(module: nn.Module, kind: type) -> bool:
    """Whether a fast path may stand in for the module: it is just that class, with no wrapper, subclass or hook."""
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    has_hooks = any(getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in hooks)
    return type(module) is kind and not has_hooks and "forward" not in vars(module)


@contextlib.contextmanager
def configured(device: torch.device, precision: str, deterministic: bool) -> Iterator[None]:
    """The process-wide settings of a command."""
    with contextlib.ExitStack() as stack:
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at the first product
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if device.type == "cpu":
            stack.enter_context(tuned_cpu())
        else:
            _start_gpu(device)
            stack.enter_context(tf32(precision != "fp32"))
        yield


def _start_gpu(device: torch.device) -> None:
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # a wheel that has no code for this GPU fails only now
    except RuntimeError as error:
        raise _unusable(f"{device} cannot be used ({str(error).splitlines()[0]})") from error
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and every batch has another


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Whether a GPU's fp32 products may use its tensor cores, which round the factors to 10 bits."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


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
