"""Stop signals. A handler only sets a flag; the processes agree on it between updates."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from common.errors import EXIT_INTERRUPTED, Interrupted

NAMES = "SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"
ORPHAN_GRACE_SECONDS = 60


class StopSignals:
    """Until `defer` is called there is nothing to save, so the first signal raises Interrupted."""

    def __init__(self) -> None:
        self.received: str | None = None
        self._deferred = False
        for number in (getattr(signal, name) for name in NAMES if hasattr(signal, name)):
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
                signal.signal(number, self._handle)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            threading.Thread(target=self._watch_launcher, args=(os.getppid(),), daemon=True).start()

    def defer(self) -> None:
        self._deferred = True

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.received:  # SLURM and torchrun both send TERM; the second must not abort the save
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

    def unwind(number: int, _: FrameType | None) -> None:
        raise Interrupted(signal.Signals(number).name)

    names = NAMES if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    for number in numbers:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is unwind:
                signal.signal(number, signal.SIG_DFL)


def leave_to_parent(*_: object) -> None:
    """For a worker. SLURM and a terminal signal every process, and its death would end the run before it saved."""
    for name in (name for name in NAMES if hasattr(signal, name)):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
