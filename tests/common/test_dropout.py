import math

import pytest
import torch

from common.dropout import dropout


@pytest.mark.parametrize("rate", [0.001, 0.3, 0.9])
def test_dropout_has_the_right_distribution_and_follows_the_seed(rate):
    x = torch.ones(1001, 499, requires_grad=True)
    torch.manual_seed(1)
    first, second = dropout(x, rate), dropout(x, rate)
    error = 4 * math.sqrt(rate * (1 - rate) / x.numel())
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=error)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(rate**2, abs=2 * error)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert torch.equal(dropout(x, rate), first)
    assert dropout(x, rate, training=False) is x
