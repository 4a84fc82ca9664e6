"""Preparing games on several cores."""

import collections
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import TypeVar

from common.cli import signals
from common.cli.errors import RunError

T = TypeVar("T")
R = TypeVar("R")
WITHOUT_WORKERS = 8  # so many tasks are done before any process is started for the rest


def in_parallel(work: Callable[[T], R], tasks: Iterable[T], workers: int | None) -> Generator[R, None, None]:
    """`map` on so many processes, or on every core, reading only a few tasks ahead."""
    workers = workers or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
    remaining = iter(tasks)
    for done, task in enumerate(remaining, 1):
        yield work(task)
        if workers > 1 and done == WITHOUT_WORKERS:
            break
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _serve_parent)
    running = collections.deque[Future[R]]()
    try:
        for task in remaining:
            running.append(pool.submit(work, task))
            if len(running) > 4 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    except BrokenExecutor as error:
        raise RunError(
            "a process that prepares games was killed, perhaps for want of memory; lower --num_dataloader_workers"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    """A worker leaves stop signals to its parent, and does not outlive it."""
    signals.ignore()

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
