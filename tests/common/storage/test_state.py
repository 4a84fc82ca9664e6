"""Whatever torch's optimisers and schedulers a loop uses, and whatever it does to them, it resumes bit for bit."""

import collections
import io
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest
import torch
from helpers import CPU
from torch import nn, optim
from torch.optim import lr_scheduler as lrs
from torch.optim import swa_utils

from common import gradients
from common.cli.errors import RunError
from common.evaluation import Patience
from common.optim import Muon
from common.schedules import Schedule
from common.storage.state import NOT_SAVED, Saver

STEPS = 8
OPTIMIZERS = {
    name: getattr(optim, name)
    for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "SGD")
} | {
    "fused AMSGrad": partial(optim.AdamW, amsgrad=True, fused=True),
    "Nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "Muon": Muon,
    "torch's Muon": optim.Muon,
}


def warm_up(optimizer):
    peak = optimizer.defaults["lr"]
    return Schedule(optimizer, lambda update: peak * update / 10, peak)


SCHEDULERS = {
    "Schedule": [warm_up],
    "Schedule and StepLR": [warm_up, partial(lrs.StepLR, step_size=3, gamma=0.5)],
    "Schedule in a chain": [lambda each: lrs.ChainedScheduler([warm_up(each), lrs.ExponentialLR(each, 0.9)])],
    "LambdaLR": [partial(lrs.LambdaLR, lr_lambda=lambda step: 1 / (1 + step))],
    "MultiplicativeLR": [partial(lrs.MultiplicativeLR, lr_lambda=lambda step: 0.9)],
    "MultiStepLR": [partial(lrs.MultiStepLR, milestones=[2, 6])],
    "PolynomialLR": [partial(lrs.PolynomialLR, total_iters=9, power=2)],
    "CosineAnnealingLR": [partial(lrs.CosineAnnealingLR, T_max=9)],
    "WarmRestarts": [partial(lrs.CosineAnnealingWarmRestarts, T_0=2, T_mult=2)],
    "CyclicLR": [lambda each: lrs.CyclicLR(each, 0.001, each.defaults["lr"], step_size_up=2, mode="triangular2")],
    "OneCycleLR": [lambda each: lrs.OneCycleLR(each, each.defaults["lr"], total_steps=10)],
    "SequentialLR": [lambda each: lrs.SequentialLR(each, [lrs.LinearLR(each), lrs.ExponentialLR(each, 0.9)], [3])],
    "SWALR": [partial(swa_utils.SWALR, swa_lr=0.001, anneal_epochs=6)],
}


@dataclass
class State:
    model: nn.Module
    optimizers: list
    schedulers: list
    step: int = 0
    extra: Any = None
    constant: Any = field(default=None, metadata=NOT_SAVED)


class Training:
    """Three layers. At first the optimiser holds those named by `held`."""

    def __init__(self, optimizer=optim.Adam, schedulers=(warm_up,), lr=0.05, held=(0, 1, 2), prepare=None, edit=None):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3)))
        self.optimizer = optimizer([model[index].weight for index in held], lr=lr)
        self.state = State(model, [self.optimizer], [make(self.optimizer) for make in schedulers])
        self.edit = edit
        if prepare:
            prepare(self.state)
        self.saver = Saver(self.state, {})

    def until(self, step):
        state = self.state
        while state.step < step:
            if self.edit:
                self.edit(state)
            torch.manual_seed(state.step)
            state.model.zero_grad()
            state.model(torch.randn(4, 3)).sub(1).square().mean().backward()
            self.optimizer.step()
            for scheduler in state.schedulers:
                scheduler.step()
            state.step += 1
        return self

    def checkpoint(self):
        file = io.BytesIO()
        torch.save([self.state.model.state_dict(), self.state.step, self.saver.state_dict()], file)
        file.seek(0)
        return torch.load(file, weights_only=True)

    def resuming(self, earlier, same_experiment=True):
        weights, self.state.step, saved = earlier.checkpoint()
        self.state.model.load_state_dict(weights)
        self.saver.load_state_dict(saved, same_experiment)
        return self

    @property
    def rates(self):
        return [group["lr"] for group in self.optimizer.param_groups]


def assert_same(one, other):
    torch.testing.assert_close(one.state.model.state_dict(), other.state.model.state_dict(), rtol=0, atol=0)
    assert one.rates == other.rates


def resumed_at_every_step(same_experiment=True, **options):
    """That run, checked against an unbroken one, and the latter."""
    training = Training(**options)
    for step in range(1, STEPS + 1):
        training = Training(**options).resuming(training, same_experiment).until(step)
    unbroken = Training(**options).until(STEPS)
    assert_same(training, unbroken)
    return training, unbroken


plain_or_forced = pytest.mark.parametrize("same_experiment", [True, False], ids=["plain", "forced"])


@plain_or_forced
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser(name, same_experiment):
    resumed_at_every_step(same_experiment, optimizer=OPTIMIZERS[name])


@plain_or_forced
@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler(name, same_experiment):
    resumed_at_every_step(same_experiment, schedulers=SCHEDULERS[name])


@plain_or_forced
@pytest.mark.parametrize("name", ["Schedule", "Schedule and StepLR"])
def test_groups_that_the_loop_adds(name, same_experiment):
    def add(state):
        if state.step == 2:
            state.optimizers[0].add_param_group({"params": state.model[2].parameters(), "lr_factor": 0.1})
        if state.step == 4:
            state.optimizers[0].add_param_group({"params": state.model[0].parameters(), "lr": 0.2, "eps": 0.1})

    options = {"schedulers": SCHEDULERS[name], "held": [1], "edit": add}
    if same_experiment:
        resumed_at_every_step(**options)
    else:  # their proportions are found again from their rates, and so only to rounding
        forced = Training(**options).resuming(Training(**options).until(5), False).until(STEPS)
        unbroken = Training(**options).until(STEPS)
        assert forced.rates == pytest.approx(unbroken.rates)
        torch.testing.assert_close(forced.state.model.state_dict(), unbroken.state.model.state_dict())


@plain_or_forced
@pytest.mark.parametrize("name", ["fused AMSGrad", "Nesterov", "Muon"])
def test_freezing_and_thawing(name, same_experiment):
    def swap(state):
        if state.step in (2, 6):
            for layer in state.model[:2]:
                layer.requires_grad_(not layer.weight.requires_grad)

    def freeze_first(state):
        state.model[0].requires_grad_(False)

    resumed_at_every_step(same_experiment, optimizer=OPTIMIZERS[name], prepare=freeze_first, edit=swap)


def test_a_rate_that_was_set_by_hand():
    def halve(state):
        if state.step == 3:
            state.optimizers[0].param_groups[0]["lr"] /= 2

    resumed, _ = resumed_at_every_step(edit=halve)
    assert resumed.rates == pytest.approx([0.05 * 0.9 / 2])


@plain_or_forced
def test_reductions_on_a_plateau(same_experiment):
    def prepare(state):
        state.extra = lrs.ReduceLROnPlateau(state.optimizers[0], factor=0.5, patience=2)

    resumed, _ = resumed_at_every_step(same_experiment, prepare=prepare, edit=lambda state: state.extra.step(1.0))
    assert resumed.rates == pytest.approx([0.05 * 0.9 / 4])


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)}], ids=["SWA", "EMA"])
def test_an_averaged_model(options):
    def prepare(state):
        state.extra = swa_utils.AveragedModel(state.model, **options)

    runs = resumed_at_every_step(prepare=prepare, edit=lambda state: state.extra.update_parameters(state.model))
    torch.testing.assert_close(*(run.state.extra.state_dict() for run in runs), rtol=0, atol=0)


def count_up(counts, step):
    counts[step] += 1
    return counts


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (float, lambda total, step: total + step / 3),
        (lambda: None, lambda _, step: ("step", step)),
        (list, lambda steps, step: [*steps, step]),
        (set, lambda steps, step: steps | {step}),
        (dict, lambda rows, step: rows | {step: {"squares": [step**2]}}),
        (lambda: torch.zeros(()), lambda total, step: total.mul_(0.5).add_(step)),
        (collections.Counter, count_up),
        (lambda: collections.defaultdict(int), count_up),
        (Patience, lambda old, step: Patience(old.epochs_without_gain + 1, not old.gained, max(old.best, step))),
    ],
    ids=["float", "None", "list", "set", "dict", "tensor", "Counter", "defaultdict", "dataclass"],
)
def test_a_plain_field(make, change):
    resumed, unbroken = resumed_at_every_step(
        prepare=lambda state: setattr(state, "extra", make()),
        edit=lambda state: setattr(state, "extra", change(state.extra, state.step)),
    )
    assert resumed.state.extra == unbroken.state.extra and type(resumed.state.extra) is type(unbroken.state.extra)


def test_a_field_that_is_not_saved_or_is_new_keeps_its_fresh_value():
    earlier = Training(prepare=lambda state: setattr(state, "constant", print)).until(1)
    later = Training()
    later.saver.extras["patience"] = Patience(3)
    later.resuming(earlier)
    assert later.state.constant is None and later.saver.extras["patience"] == Patience(3)


@pytest.mark.parametrize(
    ("before", "after", "scale"), [("fp16", "fp16", 8), ("fp32", "fp16", 2**16), ("fp16", "fp32", 1)]
)
def test_the_precision_may_change(before, after, scale):
    earlier, later = Training(), Training()
    earlier.state.extra = gradients.make_scaler(before, CPU)
    earlier.state.extra.update(new_scale=8.0)
    later.state.extra = gradients.make_scaler(after, CPU)
    assert later.resuming(earlier).state.extra.get_scale() == scale


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_forced_resume_is_where_the_new_rate_and_schedule_would_have_put_it(name):
    options = {"schedulers": SCHEDULERS[name], "lr": 0.01}
    forced = Training(**options).resuming(Training().until(4), same_experiment=False)
    for step in (4, STEPS):
        assert forced.until(step).rates == Training(**options).until(step).rates


def test_a_forced_resume_keeps_the_moments_by_name_under_new_settings():
    earlier = Training(held=(0, 1)).until(3)
    forced = Training(partial(optim.AdamW, betas=(0.5, 0.6)), held=(2, 1)).resuming(earlier, same_experiment=False)
    kept, before = (run.optimizer.state[run.state.model[1].weight] for run in (forced, earlier))
    torch.testing.assert_close(kept, before, rtol=0, atol=0)
    assert len(forced.optimizer.state) == 1 and forced.optimizer.param_groups[0]["betas"] == (0.5, 0.6)
    forced.until(5)


@pytest.mark.parametrize("name", ["Adagrad", "Adamax", "Nesterov", "Muon"])
def test_another_kind_of_optimiser_starts_without_moments(name):
    earlier = Training().until(3)
    forced = Training(OPTIMIZERS[name]).resuming(earlier, same_experiment=False)
    fresh = Training(OPTIMIZERS[name], schedulers=(), lr=forced.rates[0])
    fresh.state.model.load_state_dict(earlier.state.model.state_dict())
    fresh.state.step = 3
    torch.testing.assert_close(*(run.until(4).state.model.state_dict() for run in (forced, fresh)), rtol=0, atol=0)


def test_what_could_not_be_resumed_is_named():
    training = Training().until(1)
    training.state.schedulers.append(lrs.StepLR(training.optimizer, 1))
    with pytest.raises(ValueError, match="added to its schedulers"):
        Training().resuming(training)
    with pytest.raises(ValueError, match="AMSGrad"):
        Training(OPTIMIZERS["fused AMSGrad"]).resuming(training, same_experiment=False)
    training.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(RunError, match="would not be saved"):
        training.checkpoint()
