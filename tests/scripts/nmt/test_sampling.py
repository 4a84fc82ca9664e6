"""Sampling, the choice among samples, and lists and scores from Python."""

import json
import random
from collections import Counter

import pytest
import sacrebleu
import torch
from helpers import CPU, call, parse, random_model, write
from hypothesis import given, settings
from hypothesis import strategies as st

import train_nmt
from common.cli.errors import InputError
from tasks.nmt import consensus, demo, scoring
from tasks.nmt.batch import Batch
from tasks.nmt.paragraphs import Translation
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import EOS

SOURCES, TARGETS = zip(*(demo.sentence_pair(random.Random(2000 + index)) for index in range(12)), strict=True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [0, 0.1, 0.4, 0.2, 0.3, 0]),
        ("--temperature 0.5", [0, 1 / 30, 16 / 30, 4 / 30, 9 / 30, 0]),
        ("--top_k 2", [0, 0, 4 / 7, 0, 3 / 7, 0]),
        ("--top_p 0.75", [0, 0, 4 / 9, 2 / 9, 3 / 9, 0]),
        ("--top_k 3 --top_p 0.75", [0, 0, 4 / 7, 0, 3 / 7, 0]),
        ("--top_k 99 --top_p 0.01", [0, 0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_these_probabilities(flags, expected):
    uniforms = torch.cat([torch.arange(1000) / 1000, torch.tensor([1 - 2**-24])])
    log_probs = torch.tensor([0, 0.1, 0.4, 0.2, 0.3, 0]).log().expand(len(uniforms), -1)
    counts = Counter(train_nmt.sample_tokens(log_probs, uniforms, parse(flags)).tolist())
    assert [counts[token] / 1000 for token in range(6)] == pytest.approx(expected, abs=0.003)
    assert all(expected[token] for token in counts)


@torch.no_grad()
def test_a_samples_score_is_its_log_probability():
    model = random_model("--lipschitz_scale 2 --length_penalty avg", 10)
    model.classifier.bias[EOS] = 1.0
    draws = [train_nmt.Draw(source, (0, 0, number)) for number, source in enumerate([[4, 5, 6], [7], [4, 5, 6]] * 4)]
    samples = train_nmt.sample([model], draws, model.args)
    assert len({len(ids) for ids, _ in samples}) > 3
    for draw, (ids, score) in zip(draws, samples, strict=True):
        batch = Batch([Pair(draw.source, ids)], CPU)
        assert -torch.nn.functional.cross_entropy(model.logits(model(batch)), batch.gold) == pytest.approx(
            score, rel=1e-4
        )


def test_samples_follow_the_seed_and_not_the_batch(trained):
    flags = "predict --model", trained, "--input", write("in", [*SOURCES, "", SOURCES[0]])
    drawn = call(*flags, "--search sample").lines
    assert (
        drawn
        == call(*flags, "--search sample --micro_batch 30").lines
        != call(*flags, "--search sample --seed 1").lines
    )
    assert drawn[-2] == "" and drawn[-1] != drawn[0]
    lists = [json.loads(line) for line in call(*flags, "--samples 3").lines]
    assert [samples[0]["text"] for samples in lists] == drawn and {len(samples) for samples in lists} == {3}
    assert call(*flags, "--search sample --top_k 1").lines == call(*flags, "--beam_size 1").lines
    for idle in (
        "--top_k 5",
        "--temperature 2",
        "--mbr_samples 4",
        "--samples 2 --nbest 2",
        "--samples 2 --search mbr",
    ):
        assert call(*flags, idle).refused(idle.split()[0])


def test_lists_scores_and_samples_from_python(trained):
    model = train_nmt.load(trained, label_smoothing=0)
    first, second = (train_nmt.predict(model, SOURCES, samples=2, top_p=0.95) for _ in range(2))
    assert first != second and train_nmt.predict(model, SOURCES, samples=2, top_p=0.95, seed=model.args.seed) == first
    lists = train_nmt.predict(model, SOURCES, nbest=3, length_penalty="avg")
    assert [best[0]["text"] for best in lists] == train_nmt.predict(model, SOURCES, length_penalty="avg")
    assert model.args.length_penalty == 0

    pairs = "--input", write("a", SOURCES), "--reference", write("b", TARGETS)
    expected = list(map(float, call("rank --label_smoothing 0 --model", trained, *pairs).lines))
    assert train_nmt.rank(model, zip(SOURCES, TARGETS, strict=True)) == pytest.approx(expected, abs=1e-5)
    for wrong in ({"isize": 8}, {"top_p": 2, "samples": 1}, {"temperature": 0}):
        with pytest.raises(InputError, match=next(iter(wrong))):
            train_nmt.predict(model, SOURCES, **wrong)


def test_mbr_takes_the_sample_that_is_most_like_the_others(trained):
    texts = [
        "something else",
        "the dog barks",
        "the dog barks loudly",
        "a dog barks loudly",
        "the dog sings loudly",
        "",
    ]
    pairwise = [sum(sacrebleu.sentence_chrf(text, [other]).score for other in texts) for text in texts]
    assert consensus.choose([Translation(text, 0) for text in texts]).text == texts[pairwise.index(max(pairwise))]

    model = train_nmt.load(trained)
    samples = train_nmt.predict(model, SOURCES, samples=8, seed=1)
    chosen = train_nmt.predict(model, SOURCES, search="mbr", mbr_samples=8, seed=1)
    assert all(text in [each["text"] for each in drawn] for text, drawn in zip(chosen, samples, strict=True))
    singles = [[drawn[number]["text"] for drawn in samples] for number in range(8)]
    mean_of_singles = sum(sacrebleu.corpus_chrf(single, [TARGETS]).score for single in singles) / 8
    assert sacrebleu.corpus_chrf(chosen, [TARGETS]).score > mean_of_singles


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.text("abñ ", max_size=16), min_size=1, max_size=5))
def test_the_chrf_of_every_pair_of_samples_is_sacrebleus(texts):
    expected = [sacrebleu.sentence_chrf(text, [other]).score for text in texts for other in texts]
    assert (100 * consensus.pairwise_chrf(texts)).flatten().tolist() == pytest.approx(expected)


def test_mbr_passes_over_a_sample_that_runs_on():
    run_on = "the cat " + "under green hills beyond every river while nobody sleeps " * 6
    texts = ["the dog barks", "the dog sings", "a dog barks", run_on]
    assert consensus.choose([Translation(text, 0) for text in texts]).text == "the dog barks"
    assert call("--config demo --search mbr --mbr_samples 1025").refused("1,024 samples at most")


def test_every_score_is_sacrebleus_and_has_its_signature():
    hypotheses = [" ".join(target.split()[:-1]) for target in TARGETS]
    scores = scoring.score(hypotheses, [[target] for target in TARGETS], "auto")
    bleu = sacrebleu.corpus_bleu(hypotheses, [TARGETS])
    assert scores["brevity_penalty"] == bleu.bp < 1 and scores["length_ratio"] == bleu.sys_len / bleu.ref_len
    assert scores["chrf++"] == sacrebleu.corpus_chrf(hypotheses, [TARGETS], word_order=2).score != scores["chrf"]
    assert "nw:0" in scores["chrf_signature"] and "nw:2" in scores["chrf++_signature"]
