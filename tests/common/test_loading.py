import random
import threading

import numpy as np
import pytest
import torch

from common import loading


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(loading, "AHEAD_ON", {"cpu"})


def loader(draw=int):
    def build(update):
        draw()
        return 6 // update, threading.current_thread() is not threading.main_thread()

    return loading.Loader(build, torch.device("cpu"))


def test_an_update_that_was_not_foreseen_is_built_on_the_spot_and_errors_arrive():
    load = loader().load
    assert [load(1, 2), load(2, 0), load(3, None), load(6, 0)] == [(6, False), (3, True), (2, False), (1, False)]
    with pytest.raises(ZeroDivisionError):
        load(0, None)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_a_build_that_draws_from_a_global_stream_stays_on_the_training_thread(draw):
    load = loader(draw).load
    assert [load(1, 2), load(2, 3)] == [(6, False), (3, False)]
