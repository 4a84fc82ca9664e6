"""Which process failed first. The others see only a closed connection, or the SIGTERM with which torchrun ends them."""

import os
import socket

import torch.distributed as dist

from common.cli import errors
from common.cli.errors import Interrupted, RunError


class Peers:
    """Each process leaves word of its end in the launch's store. One that is gone without a word was killed."""

    def __init__(self, store: dist.Store, rank: int, places: list[tuple[str, int]]) -> None:
        """`places` has each process's host and id."""
        self._store = store
        self._rank = rank
        self._has_left_word = False
        host = socket.gethostname()
        on_this_host = {peer: pid for peer, (name, pid) in enumerate(places) if name == host}
        self._neighbours = {peer: pid for peer, pid in on_this_host.items() if _exists(pid)}  # containers hide some

    def root_cause(self, error: BaseException) -> BaseException:
        if self._has_left_word:
            return error
        self._has_left_word = True
        if isinstance(error, Interrupted) and error.is_saved:  # all agreed on it, and the store may be gone
            return error
        try:
            failure = self._first_failure(error)
        except dist.DistError:  # the store has ended with its process
            return error
        speaks_for_itself = not isinstance(error, Interrupted) and errors.explain(error)
        if not failure or speaks_for_itself or failure.endswith(f" failed: {errors.describe(error)}"):
            return error
        if self._rank > 0 and " failed: " in failure:  # the cause has been given once, by its own process
            return error if isinstance(error, Interrupted) else RunError(failure.partition(":")[0])
        return RunError(failure)

    def _first_failure(self, error: BaseException) -> str:
        self._store.set(f"ended/{self._rank}", "")
        gone = [peer for peer, pid in self._neighbours.items() if not _exists(pid)]
        if killed := [peer for peer in gone if not self._store.check([f"ended/{peer}"])]:
            failure = f"process {killed[0]} was killed, as happens when memory runs out"
        elif isinstance(error, Exception):
            failure = f"process {self._rank} failed: {errors.describe(error)}"
        else:
            return self._store.get("failure").decode() if self._store.check(["failure"]) else ""
        return self._store.compare_set("failure", "", failure).decode()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
