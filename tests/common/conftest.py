import contextlib
import itertools
import multiprocessing
import os
import signal
import socket
import time
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import helpers
import pytest
import torch

from common import distributed
from common.cli import signals
from common.storage import code, experiment


class Toy:
    """Launches of toy_script.py, in this process."""

    def __init__(self):
        self.script = helpers.imported(Path(__file__).with_name("toy_script.py"))

    def parse(self, *arguments):
        return self.script.parse_args(helpers.words(arguments))

    def call(self, *arguments):
        return helpers.call("--run_dir run", *arguments, main=self.script.main)

    def train(self, *arguments):
        result = self.call(*arguments)
        assert result.status == 0, result.err
        return result

    @contextlib.contextmanager
    def signalled(self, number, owner, name, call_number=1):
        """Within the block, this process gets the signal just before that call of a function."""
        original, calls = getattr(owner, name), itertools.count(1)

        def signalling(*arguments):
            if next(calls) == call_number:
                signal.raise_signal(number)
            return original(*arguments)

        with mock.patch.object(owner, name, signalling), mock.patch.object(signals.atexit, "register"):
            yield


@pytest.fixture
def toy(monkeypatch):
    # Recording the code and the versions would take most of a launch's time.
    monkeypatch.setattr(code, "read_source", lambda script, _: {script.name: code.CodeFile.read(script)})
    monkeypatch.setattr(experiment, "add_launch", lambda *_: None)
    return Toy()


def results_of_two_forks(work):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def process(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", RANK=str(rank))
        torch.save(work(), f"result-of-{rank}")

    jobs = [multiprocessing.get_context("fork").Process(target=process, args=(rank,)) for rank in range(2)]
    deadline = time.monotonic() + 180
    try:
        for job in jobs:
            job.start()
        while running := [job.sentinel for job in jobs if job.is_alive()]:
            assert not any(job.exitcode for job in jobs) and time.monotonic() < deadline
            wait(running, timeout=1)
        assert [job.exitcode for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
            job.join()
    return [torch.load(f"result-of-{rank}", weights_only=False) for rank in range(2)]


@pytest.fixture
def forked():
    """`forked(work)` calls it in two processes, placed as by a launcher, and gives their results by rank."""
    return results_of_two_forks


@pytest.fixture
def in_worlds():
    """The same for `work(world)`, once the processes have met."""

    def joined(work):
        with distributed.launch("cpu") as world:
            result = work(world)
            world.sum(torch.zeros(1))  # the store lives in the first process, which must not leave early
        return result

    return lambda work: results_of_two_forks(lambda: joined(work))
