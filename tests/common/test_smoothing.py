import pytest
import torch
import torch.nn.functional as F
from torch import nn

from common.smoothing import LabelSmoothing


@pytest.mark.parametrize("epsilon", [0.0, 0.1])
@pytest.mark.parametrize("kl", [False, True])
@pytest.mark.parametrize("forbidden", [[], [0, 1, 7]])
def test_smoothed_losses(epsilon, kl, forbidden):
    torch.manual_seed(0)
    classifier, states = nn.Linear(8, 30).double(), (5 * torch.randn(300, 8).double()).requires_grad_()
    gold = torch.randint(8, 30, (300,))
    no_share = sorted({*forbidden, *[0] * kl})
    q = torch.full((300, 30), epsilon / (29 - len(no_share)), dtype=torch.float64)
    q[:, no_share] = 0
    q[range(300), gold] = 1 - epsilon
    logits = classifier(states).index_fill(1, torch.tensor(forbidden, dtype=torch.long), -1e4)
    log_probs = logits.log_softmax(1)
    expected = (F.kl_div(log_probs, q, reduction="none") if kl else -q * log_probs).sum(1)

    losses = LabelSmoothing(30, epsilon, [0] * kl, forbidden, kl)(logits, gold)
    torch.testing.assert_close(losses.double(), expected, rtol=1e-5, atol=1e-5)
    inputs = [states, *classifier.parameters()]
    grads = [torch.autograd.grad(terms.mean(), inputs, retain_graph=True) for terms in (losses, expected)]
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-6)
