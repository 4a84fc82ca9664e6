"""Beam search, and the verbs that use a trained model."""

import gzip
import json
import random
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import sacrebleu
import sentencepiece
import torch
from helpers import CPU, call, launch, random_model, records, stored, train, write

import train_nmt
from tasks.nmt import demo
from tasks.nmt.batch import Batch
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import EOS

SOURCES, TARGETS = zip(*(demo.sentence_pair(random.Random(1000 + index)) for index in range(24)), strict=True)


def plain_search(ensemble, source, width, alpha):
    """One sentence, with no cache: every prefix is read anew."""
    beam = [(0.0, 0.0, [])]
    for _ in range(len(source) + 2 + 64):
        candidates = [each for each in beam if each[2][-1:] == [EOS]]
        for _, total, ids in (each for each in beam if each[2][-1:] != [EOS]):
            batch = Batch([Pair(source, ids)], CPU)
            probs = torch.stack([model.logits(model(batch))[-1].softmax(0) for model in ensemble]).mean(0)
            for token, value in enumerate(probs.log().tolist()):
                if token not in (0, 1, 3, *ensemble[0].vocabularies[1].forbidden):
                    divisor = len(ids) + 1 if alpha == "avg" else ((6 + len(ids)) / 6) ** alpha
                    candidates.append(((total + value) / divisor, total + value, [*ids, token]))
        beam = sorted(candidates, reverse=True)[:width]
        if all(ids[-1] == EOS for _, _, ids in beam):
            break
    return [([each for each in ids if each != EOS], score) for score, _, ids in beam]


@torch.no_grad()
@pytest.mark.parametrize(("models", "width", "alpha"), [(1, 1, 0), (1, 3, 0), (2, 3, 1.0), (1, 9, 0.6), (1, 4, "avg")])
def test_beam_search_equals_a_plain_one(models, width, alpha):
    ensemble = [random_model("--lipschitz_scale 2", 10, [5], seed) for seed in range(models)]
    for model in ensemble:
        model.classifier.bias[EOS] = 1.0
    sources = [[4, 6, 7, 8, 9, 4], [9], [6, 6, 7]]
    for source, found in zip(sources, train_nmt.beam_search(ensemble, sources, width, alpha, width), strict=True):
        ids, scores = zip(*plain_search(ensemble, source, width, alpha), strict=True)
        assert [each.ids for each in found] == list(ids)
        assert [each.score for each in found] == pytest.approx(scores, rel=1e-4)


@torch.no_grad()
def test_each_sentence_has_its_own_length_limit_and_no_specials():
    model = random_model()
    model.classifier.bias[:4] = torch.tensor([30, 30, -30, 30])
    found = train_nmt.beam_search([model], [[4], [5] * 298], 2, 0.0, 1)
    assert [len(best[0].ids) for best in found] == [3 + 64, 300 + 75]
    assert min(min(best[0].ids) for best in found) >= 4


def test_a_translation_does_not_depend_on_its_batch(trained):
    model = train_nmt.load(trained, beam_size=3, length_penalty=0.6)
    together = train_nmt.predict(model, SOURCES)
    assert together == [train_nmt.predict(model, [line])[0] for line in SOURCES]
    assert len(set(together)) > 12


def test_one_output_line_for_each_input_line(trained):
    one, two = train_nmt.predict(train_nmt.load(trained), SOURCES[:2])
    odd = SOURCES[1].replace(" ", "\u2028", 1).replace(" ", "\r", 1).replace(" ", "\x85\x0c", 1)
    result = launch("predict --model", trained, stdin=f"\ufeff\n{SOURCES[0]}\r\n \t\n{odd}\n\n")
    assert result.lines == ["", one, "", two, ""]


def test_nbest_and_compressed_output(trained):
    flags = "predict --model", trained, "--input", write("in", [SOURCES[0], ""])
    assert call(*flags, "--nbest 3 --output out.gz").status == 0
    first, blank = map(json.loads, gzip.decompress(Path("out.gz").read_bytes()).splitlines())
    assert first[0]["text"] == call(*flags).lines[0] and blank == [{"text": "", "score": 0}]
    assert first[0]["score"] > first[1]["score"] > first[2]["score"] and len(first) == 3
    assert call(*flags, "--nbest 9").refused("--beam_size")


def test_bad_input_leaves_an_earlier_output_alone(trained):
    write("out", ["precious"])
    result = call("predict --model", trained, "--output out --input", write("in", ["the dog", "the dog " * 2000]))
    assert result.refused("in, line 2", "2048")
    assert call("predict --model", trained, "--output out --input out").refused("would overwrite")
    assert Path("out").read_text() == "precious\n"
    assert call("rank --model", trained, "--input in --reference in").lines[1:] == ["inf"]


def test_eval_takes_another_set_of_the_data_folder():
    for name, part in [("train", slice(0, 12)), ("val", slice(12, 18)), ("test", slice(18, 24))]:
        write(f"{name}.en", SOURCES[part]), write(f"{name}.de", TARGETS[part])
    train("--data_dir . --max_steps 1")
    expected = call("eval --model run --input test.en --reference test.de").json
    assert call("eval --model run --dev_set test").json == expected != call("eval --model run").json
    assert call("eval --model run --dev_set nothing").refused("nothing.en")


def test_pruning_keeps_what_the_text_needs(trained):
    whole = train_nmt.load(trained, beam_size=1)
    expected = train_nmt.predict(whole, SOURCES[:3])
    pair = "--input", write("a", SOURCES[:3]), "--reference", write("b", expected)
    assert call("prune --output small.pth --model", trained, *pair).status == 0
    small = train_nmt.load("small.pth", beam_size=1)
    assert len(small.classifier.weight) < len(whole.classifier.weight) / 2
    assert train_nmt.predict(small, SOURCES[:3]) == expected


def test_eval_score_and_rank_agree(trained):
    pair = "--input", write("src", SOURCES), "--reference", write("tgt", TARGETS)
    result = call("eval --model", trained, *pair).json
    hypotheses = call("predict --model", trained, "--input src").lines
    scored = call("score --input", write("hyp", hypotheses), "--reference tgt").json
    assert scored == {key: result[key] for key in result.keys() - {"loss", "error"}}
    assert scored["bleu"] == sacrebleu.corpus_bleu(hypotheses, [TARGETS]).score > 5
    assert "tok:none" in call("score --input hyp --reference tgt --bleu_tokenize none").json["bleu_signature"]
    tokens = [len(ids) + 1 for ids in train_nmt.load(trained).vocabularies[1].encode(TARGETS)]
    ranks = np.array(call("rank --model", trained, *pair).lines, float)
    assert np.average(ranks, weights=tokens) == pytest.approx(result["loss"], abs=1e-5)


def test_rank_keeps_duplicates_and_empty_lines_in_place(trained):
    sources, targets = [SOURCES[0], "", SOURCES[0], SOURCES[0], ""], [TARGETS[0], "x", TARGETS[1], TARGETS[0], ""]
    ranks = call("rank --model", trained, "--input", write("a", sources), "--reference", write("b", targets)).lines
    assert len(ranks) == 5 and float(ranks[0]) == pytest.approx(float(ranks[3])) and float(ranks[0]) < float(ranks[2])


def test_eval_without_input_repeats_the_best_validation(trained):
    best = next(each for each in records(trained, "bleu") if each["step"] == stored(trained, "best.pth")["step"])
    result = call("eval --beam_size 1 --model", trained).json
    assert result == {key: best[key] for key in result}


def test_average_of_the_ring(trained):
    ring = sorted(trained.glob("periodic-*.pth"))
    assert len(ring) == 3 and call("average --output mean.pth --model", *ring).status == 0
    weights = [stored(trained, path.name)["model"]["classifier.bias"] for path in ring]
    torch.testing.assert_close(stored(".", "mean.pth")["model"]["classifier.bias"], sum(weights) / 3)
    assert len(call("predict --model mean.pth", *ring, "--input", write("in", SOURCES)).lines) == len(SOURCES)
    train("--max_steps 0 --vocab_size 100")
    assert call("average --output no.pth --model run", trained).refused("different vocabularies")


@pytest.mark.parametrize(
    "flags",
    [
        "--nlayer 2 1 --forbidden_indexes auto",
        "--computation_order v2 --ease_optimization false --share_emb false --bindDecoderEmb false",
        "--computation_order v2 --norm_output false --nlayer 1 2",
    ],
)
def test_ctranslate2_translates_as_we_do(flags):
    train("--max_steps 80 --lr 0.02 --drop 0", flags)
    assert call("export --model run --output exported").status == 0
    source, target = (sentencepiece.SentencePieceProcessor(f"exported/{side}.spm") for side in ("source", "target"))
    translator, pieces = ctranslate2.Translator("exported"), source.encode(list(SOURCES), out_type=str)
    found = translator.translate_batch(pieces, beam_size=1, max_decoding_length=64)
    ours = train_nmt.predict(train_nmt.load("run", beam_size=1), SOURCES)
    for line, each in zip(ours, found, strict=True):
        pieces_found = each.hypotheses[0]
        was_cut = len(pieces_found) == 64  # ours goes on a little longer
        assert line.startswith(target.decode(pieces_found)) if was_cut else line == target.decode(pieces_found)
    assert len(set(ours)) > 5

    scores = translator.score_batch(pieces, target.encode(list(TARGETS), out_type=str))
    ranks = call(
        "rank --model run --label_smoothing 0 --input", write("a", SOURCES), "--reference", write("b", TARGETS)
    )
    np.testing.assert_allclose([-np.mean(each.log_probs) for each in scores], np.array(ranks.lines, float), atol=1e-4)
