"""What can end a launch, and the exit status of each."""

import importlib
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

import torch

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL, which clusters with RequeueExit=75 requeue
LONGEST_MESSAGE = 2000


class InputError(ValueError):
    """A flag or file that the user must mend. The message names the file, line and cause."""

    def __init__(self, message: object) -> None:
        text = str(message)  # it may quote a whole damaged line
        super().__init__(text if len(text) <= LONGEST_MESSAGE else f"{text[:1400]} ... {text[-500:]}")


class RunError(RuntimeError):
    """A failure that the message explains better than a traceback would."""


class Interrupted(BaseException):
    """A signal stopped the launch, and nothing unsaved is left."""

    def __init__(self, signal_name: str, is_saved: bool = False) -> None:
        super().__init__(signal_name)
        self.is_saved = is_saved  # by all processes together; else there was nothing to save yet


def require(module: str, extra: str, package: str | None = None) -> ModuleType:
    """Import an optional library, or say how to install it."""
    package = package or module
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'{package} is needed ({error}). Run: pip install {package}   (or, in a clone: pip install ".[{extra}]")'
        ) from error


def explain(error: BaseException) -> str | None:
    """One line for a failure that is no bug; None for anything else, which then gets its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, MemoryError):  # Python's or NumPy's, and so of data rather than of tensors
        return "out of memory while handling the data; the job needs more"
    if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        if any(frame.name in ("__init__", "_apply") and "nn" in Path(frame.filename).parts for frame in frames):
            return "out of memory: the model itself does not fit; check the flags that give its size"
        return "out of memory: lower --micro_batch and launch again; that does not change the experiment"
    if isinstance(error, InputError | RunError) or (isinstance(error, OSError) and _raised_in_plumbing(frames)):
        return str(error)
    return None


def describe(error: BaseException) -> str:
    return explain(error) or f"{type(error).__name__}: {error}"


def _raised_in_plumbing(frames: traceback.StackSummary) -> bool:
    """In `common/` or `tasks/` an OSError tells of the machine. In a script it may come from the user's own edit."""
    root = Path(__file__).resolve().parents[2]
    libraries = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
    for path in (Path(frame.filename).resolve() for frame in reversed(frames) if not frame.filename.startswith("<")):
        if path.is_relative_to(root / "common") or path.is_relative_to(root / "tasks"):
            return True
        if path.parent == root or not any(map(path.is_relative_to, libraries)):
            return False
    return False
