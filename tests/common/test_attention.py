"""Packed attention and the cache of a search equal plain attention over one sequence at a time."""

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU
from hypothesis import given
from hypothesis import strategies as st

from common import attention
from common.attention import Beams, KeyValues, Packed, attend

HEADS = 2


@pytest.fixture(params=["plain", "sdpa"])
def either_path(request, monkeypatch):
    if request.param == "sdpa":
        monkeypatch.setattr(attention, "LONGEST_PLAIN_ATTENTION", 0)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_packed_attention_equals_one_sequence_at_a_time(lengths, causal, long):
    torch.manual_seed(0)
    query_lengths = [each for each, _ in lengths]
    key_lengths = query_lengths if causal else [each + long * attention.LONGEST_PLAIN_ATTENTION for _, each in lengths]
    readers, read = (Packed([[0] * n for n in each], CPU, causal) for each in (query_lengths, key_lengths))
    q = torch.randn(sum(query_lengths), 6, requires_grad=True)
    kv = torch.randn(sum(key_lengths), 12, requires_grad=True)
    (queries,) = readers.split_heads(q, 2)
    fast = readers.merge_heads(attend(queries, read.key_values(*read.split_heads(kv, 2, parts=2))))

    rows = []
    for one_q, one_kv in zip(q.split(query_lengths), kv.split(key_lengths), strict=True):
        parts = [x.view(-1, 2, 3).transpose(0, 1) for x in (one_q, *one_kv.chunk(2, 1))]
        rows.append(F.scaled_dot_product_attention(*parts, is_causal=causal).transpose(0, 1).flatten(1))
    plain, grad = torch.cat(rows), torch.randn_like(fast)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(torch.autograd.grad(fast, [q, kv], grad), torch.autograd.grad(plain, [q, kv], grad))


@pytest.mark.parametrize("length", [5, 20])
def test_attention_with_dropout_and_a_learned_bias(length):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, length, size, requires_grad=True) for size in (4, 4, 4, length)]
    queries, keys, values, bias = inputs
    positions = torch.arange(length).expand(2, -1)
    outputs = []
    for read in (torch.eye(length).expand(2, 3, -1, -1), values):  # the first shows which weights this seed keeps
        torch.manual_seed(1)
        outputs.append(attend(queries, KeyValues(keys, read, positions), drop=0.25, bias=bias[:1]))
    kept, fast = outputs[0].detach() > 0, outputs[1]
    plain, grad = ((queries @ keys.mT / 2 + bias[:1]).softmax(3) * kept / 0.75) @ values, torch.randn_like(fast)
    assert 0.6 < kept.float().mean() < 0.9
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(torch.autograd.grad(fast, inputs, grad), torch.autograd.grad(plain, inputs, grad))


def by_formula(qkv, bias, causal):
    """Self-attention within one sequence: (T, 3 * H * E), and a bias (H, T, T) -> (T, H * E)."""
    queries, keys, values = qkv.view(len(qkv), 3, HEADS, -1).permute(1, 2, 0, 3)
    scores = queries @ keys.mT / queries.size(2) ** 0.5 + bias
    if causal:
        scores = scores.masked_fill(torch.ones(len(qkv), len(qkv)).triu(1).bool(), -torch.inf)
    return (scores.softmax(2) @ values).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("shape", [(3, HEADS, 5, 5), (HEADS, 5, 5), (5, 5), (3, 1, 1, 5)], ids=str)
@pytest.mark.parametrize("hidden", ["padding", "future", "both"])
def test_a_bias_adds_to_the_scores_and_uncovers_nothing(either_path, hidden, shape):
    torch.manual_seed(0)
    lengths, causal = [5, 1, 3], hidden != "padding"
    tokens = Packed([[0] * length for length in lengths], CPU, causal)
    qkv, bias = torch.randn(9, 3 * HEADS * 4, requires_grad=True), torch.randn(shape, requires_grad=True)
    queries, keys, values = tokens.split_heads(qkv, HEADS, parts=3)
    key_values = tokens.key_values(keys, values)
    if hidden == "both":
        key_values = key_values._replace(mask=tokens.real[:, None, None, :])
    fast = tokens.merge_heads(attend(queries, key_values, bias=bias))

    biases = bias.expand(3, HEADS, 5, 5)
    sequences = zip(qkv.split(lengths), biases, lengths, strict=True)
    plain = torch.cat([by_formula(rows, added[:, :length, :length], causal) for rows, added, length in sequences])
    grad = torch.randn_like(plain)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        torch.autograd.grad(fast, [qkv, bias], grad), torch.autograd.grad(plain, [qkv, bias], grad)
    )


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_what_a_bias_holds_for_hidden_keys_never_matters(either_path, value):
    queries, keys, values = torch.randn(3, 1, HEADS, 4, 2)
    real = torch.tensor([True, True, True, False])
    key_values = KeyValues(keys, values, torch.arange(4)[None], real[None, None, None], causal=True)
    bias = torch.zeros(4, 4).masked_fill(~(torch.ones(4, 4).tril().bool() & real), value)
    expected = attend(queries, key_values)
    torch.testing.assert_close(attend(queries, key_values, bias=bias), expected)
    torch.testing.assert_close(expected[:, :, 0], values[:, :, 0])


def test_a_bias_in_fp32_serves_queries_in_bf16(either_path):
    qkv, bias = torch.randn(3, 1, HEADS, 4, 2), torch.randn(4, 4)
    outputs = [
        attend(queries, KeyValues(keys, values, torch.arange(4)[None], causal=True), bias=bias)
        for queries, keys, values in (qkv, qkv.bfloat16())
    ]
    torch.testing.assert_close(outputs[1], outputs[0].bfloat16(), rtol=0, atol=0.1)


def test_numbers_are_refused_as_a_mask_and_booleans_as_a_bias():
    x = torch.zeros(1, 1, 2, 2)
    with pytest.raises(TypeError, match="bias"):
        attend(x, KeyValues(x, x, torch.arange(2)[None], x))
    with pytest.raises(TypeError, match="mask"):
        attend(x, KeyValues(x, x, torch.arange(2)[None], causal=True), bias=x.bool())


class Decoder:
    """Two layers whose result rests on every kind of position: of tokens, of queries and of keys."""

    def __init__(self):
        self.embeddings = torch.randn(9, HEADS * 3)
        self.layers = torch.randn(2, HEADS * 3, 3 * HEADS * 3) / 2
        self.slopes = torch.tensor([0.5, -0.2])[:, None, None]

    def __call__(self, tokens):
        x = self.embeddings[tokens.ids] + tokens.positions[:, None].sin()
        cache = []
        for weights in self.layers:
            queries, keys, values = tokens.split_heads(x @ weights, HEADS, parts=3)
            cache.append(tokens.key_values(keys, values))
            distances = tokens.query_positions[:, None, :, None] - cache[-1].positions[:, None, None, :]
            x = tokens.merge_heads(attend(queries, cache[-1], bias=-self.slopes * distances))
        return x, cache

    def last_state(self, ids):
        positions = torch.arange(len(ids))
        x = self.embeddings[ids] + positions[:, None].sin()
        for weights in self.layers:
            x = by_formula(x @ weights, -self.slopes * (positions[:, None] - positions), causal=True)
        return x[-1]


@pytest.mark.parametrize("prompts", [[[], [], []], [[4, 5, 6], [7], [8, 4]]], ids=["no prompt", "prompt"])
def test_beams_have_true_positions_and_each_hypothesis_sees_its_own_past(either_path, prompts):
    torch.manual_seed(0)
    decoder, first_ids = Decoder(), torch.tensor([1, 2, 3])
    if prompts[0]:
        prompt = Packed(prompts, CPU, causal=True)
        beams = Beams(first_ids, prompt, decoder(prompt)[1])
    else:
        beams = Beams(first_ids)
    histories = [[[*ids, first]] for ids, first in zip(prompts, first_ids.tolist(), strict=True)]

    for width, kept in [(3, None), (3, None), (2, [0, 2]), (4, None), (1, [1]), (1, None)]:
        hypotheses = [ids for beam in histories for ids in beam]
        assert beams.positions.tolist() == [len(ids) - 1 for ids in hypotheses]
        assert beams.rows.tolist() == [row for row, beam in enumerate(histories) for _ in beam]
        torch.testing.assert_close(decoder(beams)[0], torch.stack([decoder.last_state(ids) for ids in hypotheses]))

        parents = torch.randint(len(histories[0]), (len(histories), width))
        ids = torch.randint(9, parents.shape)
        beams.advance(parents, ids, kept and torch.tensor(kept))
        histories = [
            [[*histories[row][parents[row, place]], ids[row, place].item()] for place in range(width)]
            for row in kept or range(len(histories))
        ]
