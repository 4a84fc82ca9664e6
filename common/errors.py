"""What can end a launch, and the exit status of each."""

import importlib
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
    """One line for a failure that is no bug; None for anything else."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return "out of memory: lower --micro_batch and launch again; that does not change the experiment"
    if isinstance(error, InputError | RunError | OSError):
        return str(error)
    return None
