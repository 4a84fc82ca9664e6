import math
from argparse import Namespace

import pytest
import torch
from helpers import CPU
from hypothesis import given
from hypothesis import strategies as st

from common.distributed import World
from common.evaluation import CutShort, Metric, Patience, map_batches, map_by_length

ARGS = Namespace(precision="fp32")


def test_a_metric_knows_which_way_is_up():
    assert max([1, 2], key=Metric("bleu", True).gain) == 2 and max([1, 2], key=Metric("loss", False).gain) == 1


def test_patience_counts_the_epochs_in_which_no_validation_gained():
    patience, history = Patience(), []
    for scores in ([-5], [-5], [], [-6, -4, -7], [math.nan, math.inf], [-4.5], [0]):
        history.append([patience.observe(score) for score in scores].count(True))
        patience.end_epoch()
        history[-1] = history[-1], patience.epochs_without_gain
    assert history == [(1, 0), (0, 1), (0, 2), (1, 0), (0, 1), (0, 2), (1, 0)] and patience.best == 0


def test_a_gain_of_any_kind_ends_the_wait_at_once():
    patience = Patience(epochs_without_gain=3)
    patience.note_gain()
    assert patience.epochs_without_gain == 0
    patience.end_epoch()
    assert patience == Patience()


@pytest.mark.parametrize(("precision", "dtype"), [("auto", torch.float32), ("bf16", torch.bfloat16)])
def test_batches_run_without_gradients_in_the_given_precision(precision, dtype):
    args = Namespace(precision=precision)
    (output,) = map_batches(torch.nn.Linear(2, 2), [torch.ones(2)], World(CPU), args)
    assert output.dtype == dtype and not output.requires_grad and torch.is_grad_enabled()


def test_each_batch_is_run_once_and_every_process_gets_all_results_in_order(in_worlds):
    def work(world):
        return [map_batches(lambda batch: (batch, world.rank), range(count), world, ARGS) for count in (0, 1, 5)]

    assert in_worlds(work) == [[[(batch, batch % 2) for batch in range(count)] for count in (0, 1, 5)]] * 2


def test_a_stop_request_in_one_process_cuts_all_short(in_worlds):
    def work(world):
        done = []
        world.stop_requested = lambda: world.rank == 1 and len(done) == 1
        with pytest.raises(CutShort):
            map_batches(done.append, range(6), world, ARGS)
        return done

    assert in_worlds(work) == [[0, 2, 4], [1]]


def test_a_stop_request_during_the_last_batch_loses_nothing():
    done = []
    assert len(map_batches(done.append, range(3), World(CPU, stop_requested=lambda: len(done) == 3), ARGS)) == 3


@given(st.lists(st.text("ab", max_size=9), max_size=20), st.integers(1, 20))
def test_items_are_batched_by_length_and_come_back_in_their_order(items, budget):
    lengths = []

    def work(batch):
        assert len(batch) == 1 or len(batch) * max(map(len, batch)) <= budget
        lengths.extend(map(len, batch))
        return [item.upper() for item in batch]

    assert map_by_length(work, items, len, budget, World(CPU), ARGS) == [item.upper() for item in items]
    assert lengths == sorted(map(len, items))
