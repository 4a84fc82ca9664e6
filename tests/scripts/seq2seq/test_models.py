"""Packed, cached and batched paths against plain ones."""

import pytest
import torch
from helpers import CPU
from seq2seq_helpers import VARIANTS, random_model

import train_seq2seq
from tasks.seq2seq.batch import Batch
from tasks.seq2seq.encoding import EOS, Example
from tasks.seq2seq.problem import Generator


def examples(model, count=5):
    return Generator(model.args, "").training(range(count))


def logits(model, some):
    batch = Batch(some, model.args, CPU)
    return model(batch)[batch.answer]


def plain_search(model, source, width):
    """The spec's search, for one example, running the whole model again for every hypothesis."""
    args, live, pool = model.args, [([], 0.0)], []
    limit = min(args.max_output_len, len(source) if args.architecture == "encoder_only" else 99)
    for length in range(limit + 1):
        options = [
            (ids, token, total + value)
            for ids, total in live
            for token, value in enumerate(logits(model, [Example(source, ids)])[-1].log_softmax(0).tolist())
        ]
        options.sort(key=lambda each: -each[2])
        hopeless = pool and pool[-1][1] >= options[0][2] / (args.max_output_len + 1) ** args.beam_length_penalty
        if len(pool) == width and (args.beam_early_stopping or hopeless):
            break
        live = []
        for ids, token, total in options:
            if token == EOS and len(live) < width:
                pool.append((ids, total / (length + 1) ** args.beam_length_penalty))
            elif len(live) < width and length < limit:
                live.append(([*ids, token], total))
        pool = sorted(pool, key=lambda each: -each[1])[:width]
    return pool


@pytest.mark.parametrize("variant", VARIANTS)
@torch.inference_mode()
def test_results_do_not_depend_on_the_batch(variant):
    model = random_model(f"{VARIANTS[variant]} --operand_distribution log_uniform")
    some = examples(model)
    assert len({len(each.source) for each in some}) > 1
    torch.testing.assert_close(logits(model, some), torch.cat([logits(model, [each]) for each in some]))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("width", "flags"), [(1, ""), (3, ""), (2, "--beam_early_stopping false --beam_length_penalty 0.5")]
)
@torch.inference_mode()
def test_search_equals_a_plain_one(variant, width, flags):
    model = random_model(f"{VARIANTS[variant]} {flags} --beam_eval true --operand_distribution log_uniform")
    *_, last = model.stacks.values()
    last.proj.weight.mul_(0.5), last.proj.bias[EOS].add_(0.7)  # so that answers end at different lengths
    some = examples(model)
    batch, rows = Batch(some, model.args, CPU), [0, 2, 3, 4]
    for row, found in zip(rows, train_seq2seq.search(model, batch, model.encode(batch), rows, width), strict=True):
        expected = plain_search(model, some[row].source, width)
        assert [each.ids for each in found] == [ids for ids, _ in expected]
        assert [each.score for each in found] == pytest.approx([score for _, score in expected], abs=1e-4)


def test_initialisation_flags():
    flags = "--enc_gated true --biased_gates true --gate_bias -3 --enc_act true --enc_loop_idx 0 --act_biased true"
    weights = random_model(f"{flags} --act_bias 2 --xav_init true").state_dict()
    assert set(weights["encoder.layers.0.layer.gate.gate2.bias"].tolist()) == {-3}
    assert weights["encoder.layers.0.halt_prob.bias"].item() == 2
    assert not weights["decoder.layers.0.ffn.lin2.bias"].any()
    assert weights["decoder.layers.0.ffn.lin2.weight"].abs().max() > 64**-0.5  # PyTorch's own bound
    gated = random_model("--gated true --enc_loop_idx -2 --n_enc_layers 2")
    assert all(layer.gate for layer in gated.encoder.layers) and not gated.decoder.layers[0].gate


@torch.inference_mode()
def test_cross_attention_stops_at_max_src_len():
    model = random_model("--max_src_len 3")
    batch = Batch(examples(model), model.args, CPU)
    assert {memory.keys.size(2) for memory in model.encode(batch)} == {3}
