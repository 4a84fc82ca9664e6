import pytest
import torch
from torch import nn

from common.smoothing import LabelSmoothing
from tasks.nmt import fused_loss


def problem(tokens):
    torch.manual_seed(0)
    return nn.Linear(8, 30), torch.randn(tokens, 8, requires_grad=True), torch.randint(3, 30, (tokens,))


def gradients(loss, states, classifier):
    return torch.autograd.grad(3 * loss, [states, *classifier.parameters()])


@pytest.mark.parametrize("forbidden", [[], [1, 2]])
@pytest.mark.parametrize(("epsilon", "kl"), [(0.0, False), (0.1, False), (0.1, True)])
def test_it_equals_the_plain_loss_over_several_chunks(epsilon, kl, forbidden, monkeypatch):
    monkeypatch.setattr(fused_loss, "CHUNK_LOGITS_CPU", 1)
    classifier, states, gold = problem(300)
    smoothing = LabelSmoothing(30, epsilon, [0] * kl, forbidden, kl)
    plain = smoothing(classifier(states).index_fill(1, smoothing.forbidden, fused_loss.FORBIDDEN_LOGIT), gold)
    total, terms = fused_loss.summed(smoothing, states, classifier, gold)
    torch.testing.assert_close(terms, plain.detach())
    expected = gradients(plain.sum(), states, classifier)
    torch.testing.assert_close(gradients(total, states, classifier), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("offset", "scale"), [(-500, 1), (500, 1), (0, 200)])
def test_logits_beyond_the_range_of_exp(offset, scale):
    classifier, states, gold = problem(50)
    classifier.bias.data = offset + scale * classifier.bias.data
    classifier.weight.data *= scale
    smoothing = LabelSmoothing(30, 0.1)
    fast, plain = fused_loss.summed(smoothing, states, classifier, gold)[0], smoothing(classifier(states), gold).sum()
    torch.testing.assert_close(fast, plain, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        gradients(fast, states, classifier), gradients(plain, states, classifier), rtol=1e-3, atol=0.01
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("certainty", [0, 12], ids=["untrained", "near zero loss"])
def test_in_16_bits_its_gradient_is_as_good_as_autocasts(dtype, certainty):
    classifier, states, gold = problem(200)
    classifier.weight.data = nn.functional.normalize(classifier.weight.data, dim=1) * (1 + certainty) ** 0.5
    states = (states * 0.1 + certainty**0.5 * classifier.weight[gold]).detach().requires_grad_()
    smoothing = LabelSmoothing(30, 0.1)
    exact = gradients(smoothing(classifier(states), gold).sum(), states, classifier)
    with torch.autocast("cpu", dtype):
        losses = fused_loss.summed(smoothing, states, classifier, gold)[0], smoothing(classifier(states), gold).sum()
    fused, plain = (gradients(loss, states, classifier) for loss in losses)
    for ours, autocasts, reference in zip(fused, plain, exact, strict=True):
        assert (ours - reference).norm() <= 2 * (autocasts - reference).norm()
