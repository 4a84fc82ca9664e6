"""Each fast path equals a slow, plain reference."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, random_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import train_nmt
from common import attention, cpu, optim, smoothing
from common.cli.errors import RunError
from common.distributed import World
from common.dropout import dropout
from common.gradients import MOST_SKIPS_IN_A_ROW, Gradients
from tasks.nmt.text import Pair
from tasks.nmt.updates import Batch

PAIRS = [Pair([4, 5, 6, 7, 8], [9]), Pair([10], [11, 12, 13, 14]), Pair([], []), Pair([15, 16], [17, 18])]


@pytest.mark.parametrize("epsilon", [0.0, 0.1])
@pytest.mark.parametrize("kl", [False, True])
@pytest.mark.parametrize("forbidden", [[], [0, 1, 7]])
def test_smoothed_losses(monkeypatch, epsilon, kl, forbidden):
    monkeypatch.setattr(smoothing, "CHUNK_LOGITS_CPU", 1)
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

    loss = smoothing.LabelSmoothing(30, epsilon, [0] * kl, forbidden, kl).double()
    total, each = loss.fused(states, classifier, gold)
    torch.testing.assert_close(loss(logits, gold), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(each, expected.detach(), rtol=1e-5, atol=1e-5)
    inputs = [states, *classifier.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(total * 3, inputs), torch.autograd.grad(expected.sum() * 3, inputs), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_loss_in_16_bits(dtype):
    torch.manual_seed(0)
    classifier, states, gold = nn.Linear(8, 30), torch.randn(50, 8, requires_grad=True), torch.randint(30, (50,))
    loss, inputs = smoothing.LabelSmoothing(30, 0.1), [states, *classifier.parameters()]
    with torch.autocast("cpu", dtype):
        total, _ = loss.fused(states, classifier, gold)
    expected = loss(classifier(states), gold).sum()
    torch.testing.assert_close(total, expected, rtol=1e-2, atol=0)
    torch.testing.assert_close(
        torch.autograd.grad(total, inputs), torch.autograd.grad(expected, inputs), rtol=0, atol=0.05
    )


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_packed_attention_equals_one_sequence_at_a_time(lengths, causal, long):
    torch.manual_seed(0)
    query_lengths = [each for each, _ in lengths]
    key_lengths = query_lengths if causal else [each + long * attention.LONGEST_PLAIN_ATTENTION for _, each in lengths]
    readers, read = (attention.Packed([[0] * n for n in each], CPU, causal) for each in (query_lengths, key_lengths))
    q = torch.randn(sum(query_lengths), 6, requires_grad=True)
    kv = torch.randn(sum(key_lengths), 12, requires_grad=True)
    (queries,) = readers.split_heads(q, 2)
    fast = readers.merge_heads(attention.attend(queries, read.memory(*read.split_heads(kv, 2, parts=2))))

    rows = []
    for one_q, one_kv in zip(q.split(query_lengths), kv.split(key_lengths), strict=True):
        parts = [x.view(-1, 2, 3).transpose(0, 1) for x in (one_q, *one_kv.chunk(2, 1))]
        rows.append(F.scaled_dot_product_attention(*parts, is_causal=causal).transpose(0, 1).flatten(1))
    plain, grad = torch.cat(rows), torch.randn_like(fast)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(torch.autograd.grad(fast, [q, kv], grad), torch.autograd.grad(plain, [q, kv], grad))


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
    assert torch.equal(dropout(x, rate, add_to=x), x + first)
    assert dropout(x, rate, training=False) is x


def test_muon_equals_its_formula():
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape)) for shape in [(4, 6), (6, 4), (5, 5), (4, 6)]]
    plain, averages = [param.detach().clone() for param in params], [torch.zeros_like(param) for param in params]
    muon = optim.Muon(params, lr=0.1, momentum=0.9, weight_decay=0.2)
    for _ in range(3):
        for param, weight, average in zip(params, plain, averages, strict=True):
            param.grad = torch.randn_like(param)
            average.mul_(0.9).add_(param.grad)
            u, s, v = torch.linalg.svd(param.grad + 0.9 * average, full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            weight.mul_(1 - 0.1 * 0.2).sub_(0.1 * 0.2 * max(weight.shape) ** 0.5 * (u * s) @ v)
        muon.step()
    torch.testing.assert_close([param.data for param in params], plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("flags", ["", "--use_ams --weight_decay 0.1", "--clip_grad_norm 0.1 --micro_batch 10"])
def test_training_step_equals_a_plain_one(flags):
    fast, plain = (random_model(f"--drop 0 {flags}", forbidden=[0, 1, 19]).train() for _ in range(2))
    args = fast.args
    gradients = Gradients(train_nmt.make_optimizers(fast, args), World(CPU), "fp32")
    adam = torch.optim.Adam(plain.parameters(), 0.01, (0.9, 0.98), 1e-9, args.weight_decay, args.use_ams)
    for _ in range(3):
        losses, _ = train_nmt.train_step(fast, gradients, [PAIRS[:1], PAIRS[1:]], 0.01, World(CPU))
        adam.zero_grad()
        singles = [Batch([pair], CPU) for pair in PAIRS]
        each = [plain.smoothing(plain.logits(plain(batch)), batch.gold).sum() for batch in singles]
        (sum(each) / 11).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), args.clip_grad_norm or math.inf)
        adam.step()
        assert losses.tolist() == pytest.approx([each[0].item(), sum(each[1:]).item()], rel=1e-5)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=2e-4)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_update_that_is_not_finite_leaves_no_trace(optimizer, precision):
    models = [random_model(f"--optimizer {optimizer} --weight_decay 0.1") for _ in range(2)]
    for model, values in zip(models, [(1, 2), (1, math.nan, math.inf, 2)], strict=True):
        gradients = Gradients(train_nmt.make_optimizers(model, model.args), World(CPU), precision)

        def update(value, gradients=gradients):
            gradients.zero()
            gradients.scale(sum((param * value).sin().sum() for param in gradients.params)).backward()
            gradients.exchange()
            gradients.step(gradients.clip(1.0), lr=0.01)

        for value in values:
            update(value)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert gradients.skipped_updates() == 2
    assert gradients.scaler.get_scale() == (2**14 if precision == "fp16" else 1)
    with pytest.raises(RunError, match="not finite"):
        for _ in range(MOST_SKIPS_IN_A_ROW):
            update(math.nan)


def test_any_optimiser_works_with_its_own_rate():
    param = nn.Parameter(torch.zeros(2))
    gradients = Gradients([torch.optim.SGD([{"params": [param], "lr_factor": 3}])], World(CPU), "fp32")
    for value in (1, math.nan):
        gradients.zero()
        (param * value).sum().backward()
        gradients.step(gradients.clip(None), lr=0.5)
    assert param.tolist() == [-1.5, -1.5]


@pytest.mark.parametrize("length", [5, 20])
def test_attention_with_dropout_and_a_learned_bias(length):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, length, size, requires_grad=True) for size in (4, 4, 4, length)]
    queries, keys, values, bias = inputs
    outputs = []
    for read in (torch.eye(length).expand(2, 3, -1, -1), values):  # the first shows which weights this seed keeps
        torch.manual_seed(1)
        outputs.append(attention.attend(queries, attention.Memory(keys, read, bias[:1]), drop=0.25))
    kept, fast = outputs[0].detach() > 0, outputs[1]
    plain, grad = ((queries @ keys.mT / 2 + bias[:1]).softmax(3) * kept / 0.75) @ values, torch.randn_like(fast)
    assert 0.6 < kept.float().mean() < 0.9
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(torch.autograd.grad(fast, inputs, grad), torch.autograd.grad(plain, inputs, grad))


@pytest.mark.parametrize("offset", [-500, 0, 500])
def test_fused_loss_with_logits_beyond_the_range_of_exp(offset):
    torch.manual_seed(0)
    classifier, states, gold = nn.Linear(8, 30), torch.randn(50, 8, requires_grad=True), torch.randint(30, (50,))
    classifier.bias.data += offset
    loss = smoothing.LabelSmoothing(30, 0.1)
    fast, plain = loss.fused(states, classifier, gold)[0], loss(classifier(states), gold).sum()
    torch.testing.assert_close(fast, plain, rtol=1e-4, atol=0)
    torch.testing.assert_close(torch.autograd.grad(fast, states), torch.autograd.grad(plain, states), rtol=0, atol=1e-3)


@pytest.mark.parametrize("has", [{}, {"sse4a": True, "avx512_f": True}])
def test_a_tuned_cpu_multiplies_in_full_fp32_and_is_put_back(monkeypatch, has):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
    x = torch.randn(300, 300, generator=torch.Generator().manual_seed(0))
    with cpu.tuned():
        torch.testing.assert_close((x @ x).double(), x.double() @ x.double(), rtol=0, atol=2e-4)
    assert torch.get_float32_matmul_precision() == "highest" and torch.tensor(1e-40) * 1 > 0
