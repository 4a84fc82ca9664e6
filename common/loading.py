"""Batches built ahead, so that a GPU does not wait for them. A CPU has no core to spare for that."""

import random
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from common.logs import log

U = TypeVar("U")
B = TypeVar("B")
AHEAD_ON = {"cuda"}


class Loader(Generic[U, B]):
    """`load(update, upcoming)` returns `build(update)`, and a thread starts on `build(upcoming)`.

    It holds no place in the data, so there is nothing to save: if the next update is another, it is built on the spot.
    A `build` that draws from the global random streams is never run ahead, as they are seeded for one update at a time.
    """

    def __init__(self, build: Callable[[U], B], device: torch.device) -> None:
        self._build = build
        self._device = device
        self._works_ahead = device.type in AHEAD_ON
        self._thread = ThreadPoolExecutor(1, initializer=self._use_device)
        self._ahead: tuple[U, Future[B]] | None = None

    def load(self, update: U, upcoming: U | None) -> B:
        if not self._works_ahead:
            return self._build(update)
        batches = self._take(update)
        self._ahead = None
        if self._works_ahead and upcoming is not None:
            self._ahead = upcoming, self._thread.submit(self._build, upcoming)
        return batches

    def _take(self, update: U) -> B:
        if self._ahead:
            expected, future = self._ahead
            if expected == update:
                return future.result()
            wait([future])  # so that two builds never run at once
        before = self._random_states()
        batches = self._build(update)
        if self._random_states() != before:
            log.info("the batches draw global random numbers, so they are not built ahead; `keyed_rng` would allow it")
            self._works_ahead = False
        return batches

    def _random_states(self) -> list[Any]:
        _, numpy_key, numpy_position, *_ = np.random.get_state()
        states = [random.getstate(), np.asarray(numpy_key).tolist(), numpy_position, torch.get_rng_state().tolist()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self._device).tolist())
        return states

    def _use_device(self) -> None:
        if self._device.type == "cuda":  # each thread has its own current GPU
            torch.cuda.set_device(self._device)
