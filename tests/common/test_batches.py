import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import batches


@given(st.lists(st.integers(1, 50), max_size=100), st.sampled_from([1, 2, 3, 64]), st.integers(1, 200))
def test_shards_and_micro_batches_cover_an_update_once(lengths, processes, budget):
    shards = [batches.shard(sorted(lengths), rank, processes) for rank in range(processes)]
    pieces = [piece for shard in shards for piece in batches.micro_batches(shard, int, budget)]
    assert sorted(each for piece in pieces for each in piece) == sorted(lengths)
    assert all(len(piece) == 1 or len(piece) * max(piece) <= budget for piece in pieces)
    assert max(map(sum, shards)) - min(map(sum, shards)) <= max(lengths, default=0)


@pytest.mark.parametrize("number", [lambda: torch.rand(()).item(), np.random.rand, random.random])
def test_noise_differs_by_seed_step_and_process(number):
    def draw(*key):
        batches.seed_noise(*key)
        return number()

    assert len({draw(*key) for key in [(1, 0, 0), (1, 0, 0), (2, 0, 0), (1, 1, 0), (1, 0, 1)]}) == 4


@pytest.mark.parametrize("stop", range(6))
def test_epochs_go_on_from_any_update(stop):
    def plan(epoch):
        return [(epoch, place) for place in range(2 + epoch)]

    first, resumed = batches.Epochs(plan), batches.Epochs(plan)
    updates = [first.next_update() for _ in range(stop)]
    resumed.load_state_dict(first.state_dict())
    assert resumed.just_ended == (stop in (2, 5))
    assert updates + [resumed.next_update() for _ in range(stop, 9)] == plan(0) + plan(1) + plan(2)
