"""Stop signals. A handler only sets a flag; the processes agree on it between updates."""

import atexit
import contextlib
import os
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

from common.cli.errors import EXIT_INTERRUPTED, Interrupted

NAMES = "SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"
ORPHAN_GRACE_SECONDS = 60
RETRY_SECONDS = 0.01
F = TypeVar("F", bound=Callable[..., Any])
_shielded: set[CodeType] = set()
_waiting: list[int] = []  # postponed signals


def _numbers() -> list[signal.Signals]:
    """Those that this system has. Only the main thread can handle any."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


def shielded(callback: F) -> F:
    """Marks a function that C code calls, and would crash if it raised. A stop signal waits until it has returned."""
    _shielded.add(callback.__code__)
    return callback


def _postponed(number: int, frame: FrameType | None) -> bool:
    """Whether this is no place to raise. In a finaliser, Python would print the exception and drop it."""
    running = [caller.f_code for caller, _ in traceback.walk_stack(frame)] if frame else []
    if not any(
        code in _shielded or code.co_name == "__del__" or code.co_filename == weakref.__file__ for code in running
    ):
        return False
    _waiting.append(number)
    retry = threading.Timer(RETRY_SECONDS, send_postponed)
    retry.daemon = True
    retry.start()
    return True


def send_postponed() -> None:
    """Call this between shielded calls. The timer alone may never hit the gaps, if those calls take all the time."""
    try:
        number = _waiting.pop()
    except IndexError:
        return
    os.kill(os.getpid(), number)


class StopSignals:
    """Until `defer` is called there is nothing to save, so the first signal raises Interrupted."""

    def __init__(self) -> None:
        self.received: str | None = None
        self._deferred = False
        # Under nohup, SIGHUP stays ignored.
        numbers = [
            number for number in _numbers() if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
        ]
        self._replaced = {number: signal.signal(number, self._handle) for number in numbers}
        if "TORCHELASTIC_RUN_ID" in os.environ:
            threading.Thread(target=self._watch_launcher, args=(os.getppid(),), daemon=True).start()

    def defer(self) -> None:
        self._deferred = True

    def restore(self) -> None:
        """Put back the handlers from before."""
        for number, handler in self._replaced.items():
            signal.signal(number, handler)
        if self.received:  # its repeats must not kill a process that is already on its way out, and hide its status
            atexit.register(ignore)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received:  # SLURM and torchrun both send TERM; the second must not abort the save
            return
        if not self._deferred and _postponed(number, frame):
            return
        self.received = signal.Signals(number).name
        if not self._deferred:
            raise Interrupted(self.received)

    def _watch_launcher(self, launcher: int) -> None:
        """torchrun dies of SIGUSR1 or SIGKILL without telling its workers."""
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(ORPHAN_GRACE_SECONDS)
        os._exit(EXIT_INTERRUPTED)


@contextlib.contextmanager
def as_exceptions() -> Iterator[None]:
    """A signal that would kill the process unwinds it instead, so that no half-written file stays behind."""

    def unwind(number: int, frame: FrameType | None) -> None:
        if not _postponed(number, frame):
            raise Interrupted(signal.Signals(number).name)

    defaults = signal.SIG_DFL, signal.default_int_handler
    replaced = {number: signal.signal(number, unwind) for number in _numbers() if signal.getsignal(number) in defaults}
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)


def ignore(*_: object) -> None:
    """For a worker. SLURM and a terminal signal every process, and its death would end the run before it saved."""
    for number in _numbers():
        signal.signal(number, signal.SIG_IGN)
