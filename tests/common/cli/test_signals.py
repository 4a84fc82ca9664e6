"""A sweep in Python calls `main` again and again, and must keep its own handlers however each launch ends."""

import signal
import threading

import pytest
from helpers import status

from common.run import Run

NUMBERS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP


@pytest.fixture(params=["default", "custom"])
def handlers(request):
    """Those in place before the launch, which are checked after it."""
    defaults = dict.fromkeys(NUMBERS, signal.SIG_DFL) | {signal.SIGINT: signal.default_int_handler}
    wanted = (
        defaults if request.param == "default" else defaults | {signal.SIGTERM: print, signal.SIGHUP: signal.SIG_IGN}
    )
    before = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    yield wanted
    assert {number: signal.signal(number, handler) for number, handler in before.items()} == wanted


def test_handlers_are_restored_after_a_launch_that_finishes_is_refused_or_fails(toy, handlers):
    toy.train("--max_steps 1")
    assert toy.call("--nonsense").refused("unknown flag")
    assert toy.call("--lr 1").refused("different experiment")
    assert toy.call("--run_dir run/status.json").refused("cannot make this folder")
    toy.script.score = None
    assert toy.call().status == 1


@pytest.mark.parametrize("during", ["check", "must_stop"])
def test_and_after_one_that_a_signal_stops(toy, handlers, during):
    with toy.signalled(signal.SIGTERM, Run, during):
        assert toy.call().status == 75
    assert (status()["state"], status()["reason"]) == ("interrupted", "SIGTERM")


def test_under_nohup_a_hangup_stays_ignored(toy, handlers):
    with toy.signalled(signal.SIGHUP, Run, "must_stop"):
        assert toy.call("--max_steps 1").status == (0 if handlers[signal.SIGHUP] == signal.SIG_IGN else 75)


def test_a_launch_in_another_thread_needs_no_handlers(toy):
    thread = threading.Thread(target=toy.call, args=["--max_steps 1"])
    thread.start()
    thread.join()
    assert status()["state"] == "finished"
