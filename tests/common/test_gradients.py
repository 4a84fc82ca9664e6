import functools
import math

import pytest
import torch
from helpers import CPU
from torch import nn

from common import gradients
from common.cli.errors import RunError
from common.distributed import World
from common.gradients import MOST_SKIPS_IN_A_ROW, SkippedUpdates
from common.optim import Muon

ROWS = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))


def branches():
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("shared", "rare", "tied", "unused", "frozen")})
    model["tied"].weight = model["shared"].weight
    model["frozen"].requires_grad_(False)
    return model


def grads_of(shard, world):
    """Only the last row passes through the branch `rare`."""
    model = branches()
    for index in shard:
        x = model["tied"](model["frozen"](model["shared"](ROWS[index])))
        (model["rare"](x) if index == 5 else x).square().sum().backward()
    gradients.all_reduce(model, world)
    return {name: param.grad for name, param in model.named_parameters()}


def test_gradients_are_those_of_one_process_however_the_rows_are_shared(in_worlds):
    splits = [(range(3), range(3, 6)), ([], range(6)), (range(6), [])]
    first, second = in_worlds(lambda world: [grads_of(shards[world.rank], world) for shards in [*splits, ([], [])]])
    expected = grads_of(range(6), World(CPU))
    assert expected["unused.weight"] is None and expected["frozen.weight"] is None
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, [expected] * 3 + [dict.fromkeys(expected)])


def test_a_gradient_that_was_replaced_or_removed_counts_as_it_is(in_worlds):
    def work(world):
        model = nn.Linear(3, 2)
        model.in_double = nn.Parameter(torch.zeros(1, dtype=torch.float64))
        model(ROWS).sum().backward()
        model.weight.grad = torch.arange(6.0).view(3, 2).T * (world.rank + 1)
        model.in_double.grad = torch.ones(1, dtype=torch.float64)
        if world.rank == 0:
            model.bias.grad = None
        gradients.all_reduce(model, world)
        return [param.grad for param in model.parameters()]

    expected = [3 * torch.arange(6.0).view(3, 2).T, torch.full((2,), 6.0), torch.full((1,), 2.0, dtype=torch.float64)]
    torch.testing.assert_close(in_worlds(work), [expected] * 2, rtol=0, atol=0)


def test_buffers_become_those_of_the_first_process_unless_they_are_not_persistent(in_worlds):
    def work(world):
        norm = nn.BatchNorm1d(3)
        norm.register_buffer("scratch", torch.tensor(world.rank), persistent=False)
        for _ in range(1 + world.rank):
            norm(ROWS[world.rank :: 2]).sum().backward()
        gradients.all_reduce(norm, world)
        return norm.state_dict(), norm.scratch.item()

    alone = nn.BatchNorm1d(3)
    alone(ROWS[::2])
    torch.testing.assert_close(in_worlds(work), [(alone.state_dict(), rank) for rank in (0, 1)], rtol=0, atol=0)


def test_a_fused_optimiser_gets_gradients_in_the_layout_of_its_weights(in_worlds):
    def work(world):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model(torch.randn(2, 3, 4, 4)[world.rank :: world.size]).square().sum().backward()
        gradients.all_reduce(model, world)
        torch.optim.Adam(model.parameters(), 0.1, fused=True).step()
        return model.state_dict()

    torch.testing.assert_close(in_worlds(work), [work(World(CPU))] * 2)


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "fused adam": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
    "fused sgd": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
    "muon": Muon,
}


class OnGpu(torch.Tensor):
    """Takes the path of a GPU, whose kernels a CPU has too."""

    is_cpu = False


class Training:
    def __init__(self, optimizer, precision="fp32", norm_type=torch.Tensor):
        torch.manual_seed(0)
        self.params = [nn.Parameter(torch.randn(shape)) for shape in [(3, 4), (4, 3)]]
        self.optimizer = OPTIMIZERS[optimizer](self.params, lr=0.01, weight_decay=0.1)
        self.scaler = gradients.make_scaler(precision, CPU)
        self.skipped = SkippedUpdates(CPU)
        self.norm_type = norm_type

    def updates(self, *values):
        """Whether each was handed to the optimiser."""
        allowed = []
        for value in values:
            self.optimizer.zero_grad()
            self.scaler.scale(sum((param * value).sin().sum() for param in self.params)).backward()
            self.scaler.unscale_(self.optimizer)
            grad_norm = nn.utils.clip_grad_norm_(self.params, 1.0).as_subclass(self.norm_type)
            allowed.append(self.skipped.allows([self.optimizer], grad_norm))
            if allowed[-1]:
                self.optimizer.step()
            self.scaler.update()
        return allowed


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_update_that_is_not_finite_leaves_no_trace(optimizer, precision):
    clean, spoilt = Training(optimizer, precision), Training(optimizer, precision)
    clean.updates(1, 2)
    assert spoilt.updates(1, math.nan, math.inf, 2) == [True, False, False, True]
    torch.testing.assert_close(spoilt.params, clean.params, rtol=0, atol=0)
    assert spoilt.skipped.total() == 2
    assert spoilt.scaler.get_scale() == (2**14 if precision == "fp16" else 1)
    with pytest.raises(RunError, match="not finite"):
        spoilt.updates(*[math.nan] * MOST_SKIPS_IN_A_ROW)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_on_a_gpu_the_optimisers_that_can_skip_by_themselves_do(optimizer):
    clean, spoilt = Training(optimizer), Training(optimizer, norm_type=OnGpu)
    clean.updates(1, 2, 3)
    allowed = spoilt.updates(math.nan, 1, 2, math.inf, 3)
    assert allowed == ([True] * 5 if optimizer in ("fused adam", "muon") else [False, True, True, False, True])
    torch.testing.assert_close(spoilt.params, clean.params, rtol=0, atol=0)
    assert spoilt.skipped.total() == 2


def test_skips_in_a_row_count_across_a_resume_and_a_diverged_run_is_not_saved():
    almost = [math.nan] * (MOST_SKIPS_IN_A_ROW - 1)
    first, resumed = Training("muon", norm_type=OnGpu), Training("muon", norm_type=OnGpu)
    first.updates(*almost, 1, *almost)
    resumed.skipped.load_state_dict(first.skipped.state_dict())
    assert resumed.skipped.total() == 2 * len(almost)
    resumed.updates(math.nan)
    with pytest.raises(RunError, match="not finite"):
        resumed.skipped.state_dict()


def test_a_process_that_had_no_loss_can_still_unscale():
    training = Training("sgd", "fp16")
    for param in training.params:
        param.grad = torch.full_like(param, 2.0**16)
    training.scaler.unscale_(training.optimizer)
    assert (training.params[0].grad == 1).all()
