import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau, SequentialLR, StepLR

from common.cli.errors import InputError
from common.schedules import Schedule, lr_multiplier

RATES = [0.1, 0.2, 0.4, 0.3, 0.2, 0.1]
PEAK = 0.4


class Loop:
    """SGD on gradients of -1, so that each weight moves by the rate that was really used."""

    def __init__(self, *groups, rates=RATES, peak=PEAK):
        self.optimizer = torch.optim.SGD([self.group(**options) for options in groups or [{}]], lr=peak)
        self.schedulers = [Schedule(self.optimizer, lambda update: rates[min(update, len(rates)) - 1], peak)]

    def group(self, **options):
        return {"params": [nn.Parameter(torch.zeros((), dtype=torch.float64))], **options}

    def rates(self, updates, group=-1):
        used = []
        for _ in range(updates):
            (weight,) = self.optimizer.param_groups[group]["params"]
            before = weight.item()
            weight.grad = -torch.ones_like(weight)
            self.optimizer.step()
            used.append(weight.item() - before)
            for scheduler in self.schedulers:
                scheduler.step()
        return pytest.approx(used)


def scaled(factor, rates=RATES):
    return [factor * rate for rate in rates]


SHARES = [({}, 1), ({"lr": 0.1}, 0.25), ({"lr_factor": 3}, 3), ({"lr": 0.1, "lr_factor": 2}, 0.5), ({"lr": 0.0}, 0)]


@pytest.mark.parametrize(("options", "factor"), SHARES, ids=str)
def test_a_group_follows_in_proportion_to_its_own_rate_and_factor(options, factor):
    assert Loop({}, options).rates(6) == scaled(factor)
    assert Loop({}, options).rates(6, group=0) == RATES


@pytest.mark.parametrize(("options", "factor"), SHARES, ids=str)
def test_so_does_one_that_is_added_later_from_its_first_update(options, factor):
    loop = Loop()
    loop.rates(1)
    loop.optimizer.add_param_group(loop.group(**options))
    assert loop.rates(5) == scaled(factor, RATES[1:])


@pytest.mark.parametrize("place", [0, 1], ids=["before", "after"])
@pytest.mark.parametrize(
    ("make", "factors"),
    [
        (lambda optimizer: StepLR(optimizer, 2, 0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (lambda optimizer: ExponentialLR(optimizer, 0.9), [0.9**update for update in range(6)]),
    ],
    ids=["StepLR", "ExponentialLR"],
)
def test_another_scheduler_multiplies_it(make, factors, place):
    loop = Loop({"lr_factor": 2})
    loop.schedulers.insert(place, make(loop.optimizer))
    assert loop.rates(6) == [2 * rate * factor for rate, factor in zip(RATES, factors, strict=True)]


def test_it_can_begin_a_sequence_of_schedulers():
    loop = Loop()
    loop.schedulers = [SequentialLR(loop.optimizer, [*loop.schedulers, ExponentialLR(loop.optimizer, 0.5)], [3])]
    assert loop.rates(6) == [0.1, 0.2, 0.4, 0.4, 0.2, 0.1]


def test_a_reduction_on_a_plateau_lasts():
    loop = Loop()
    plateau = ReduceLROnPlateau(loop.optimizer, factor=0.5, patience=0)
    for start, factor in [(0, 1), (2, 0.5), (4, 0.25)]:
        plateau.step(1.0)
        assert loop.rates(2) == scaled(factor, RATES[start : start + 2])


def test_a_rate_that_is_set_by_hand_is_used_and_sets_the_proportion():
    loop = Loop()
    (group,) = loop.optimizer.param_groups
    loop.rates(1)
    group["lr"] = 0.0
    assert loop.rates(2) == [0, 0]
    group["lr"] = 3.0
    assert loop.rates(3) == [3, 2, 1]


@pytest.mark.parametrize(("options", "factor"), SHARES, ids=str)
def test_rates_of_zero_do_not_erase_a_groups_proportion(options, factor):
    rates = [0, 0, 0.2, 0.4, 0, 0.1]
    loop = Loop(options, rates=rates)
    loop.schedulers.append(StepLR(loop.optimizer, 99))
    assert loop.rates(6) == scaled(factor, rates)


def test_a_peak_of_zero_divides_by_nothing():
    assert Loop(rates=[0.0], peak=0.0).rates(3) == [0, 0, 0]
    assert Loop({"lr_factor": 2}, peak=0.0).rates(6) == scaled(2)


def test_a_groups_own_rate_is_not_lost_in_silence_under_a_peak_of_zero():
    with pytest.raises(InputError, match="peak is 0"):
        Loop({"lr": 0.1}, rates=[0.0], peak=0.0)


@pytest.mark.parametrize(
    ("shape", "after_warmup"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("noam", [math.sqrt(2 / update) for update in range(3, 8)]),
        ("linear", [0.75, 0.5, 0.25, 0, 0]),
        ("cosine", [(1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2, 0, 0]),
    ],
)
def test_shapes(shape, after_warmup):
    multipliers = [lr_multiplier(shape, update, warmup=2, total=5) for update in range(1, 8)]
    assert multipliers == pytest.approx([0.5, 1, *after_warmup])
    assert 0 < lr_multiplier(shape, 1, warmup=0, total=5) <= 1
