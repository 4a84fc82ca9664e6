import gzip
import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from caption_helpers import call, parse, write_json
from helpers import write
from hypothesis import given
from hypothesis import strategies as st

from tasks.caption import ngrams, ptb, scoring, text
from tasks.caption.reward import Reward, reference_ids

sentences = st.lists(st.sampled_from("abcd"), max_size=9)


@pytest.fixture(scope="module")
def reference(flickr):
    return json.loads((flickr / "metric_golden.json").read_text())


@pytest.mark.parametrize("form", ["pretokenised", "ptb"])
def test_scores_equal_pycocoevalcaps(reference, form):
    source, split = ("raw", ptb.tokens) if form == "ptb" else (form, str.split)
    candidates = [split(item[source]["candidate"]) for item in reference["items"]]
    references = [list(map(split, item[source]["references"])) for item in reference["items"]]
    for item, candidate, own in zip(reference["items"], candidates, references, strict=True):
        assert list(map(" ".join, [candidate, *own])) == [item[form]["candidate"], *item[form]["references"]]
    corpus, items = scoring.of_words(candidates, references)
    assert {key: corpus[key] for key in scoring.KEYS} == pytest.approx(reference["corpus"][form], rel=1e-9)
    wanted = [[item[form]["scores"][key] for key in scoring.KEYS] for item in reference["items"]]
    np.testing.assert_allclose(items, wanted, rtol=1e-9, atol=1e-30)


def test_the_reward_equals_3ms(reference, flickr):
    records = map(json.loads, (flickr / "captions.jsonl").read_text().splitlines())
    captions = [record["captions"] for record in records if record["split"] == "train"]
    training = [[text.words_of(caption, rm_punc=False, any_script=False) for caption in own] for own in captions]
    items = [item["pretokenised"] for item in reference["items"]]
    scored = [[each.split() for each in (item["candidate"], *item["references"])] for item in items]
    ids = reference_ids(training + scored, text.Vocabulary([]))
    frequencies = ngrams.document_frequencies(ids[: len(training)])
    assert len(frequencies["ngram"]) == reference["reward_table"]["distinct_ngrams"]
    table = ngrams.tabulate([own[1:] for own in ids[len(training) :]], frequencies)
    rewards = ngrams.Matches(table, [own[0] for own in ids[len(training) :]], range(len(items))).cider()
    np.testing.assert_allclose(rewards, [item["reward"] for item in reference["items"]], rtol=1e-9)


def test_personality_captions_scores(flickr):
    content = json.loads(gzip.decompress((flickr / "personality_test_text.json.gz").read_bytes()))
    candidates = [item["candidate"].split() for item in content["items"]]
    corpus, _ = scoring.of_words(candidates, [[x.split() for x in item["references"]] for item in content["items"]])
    assert {key: corpus[key] for key in scoring.KEYS} == pytest.approx(content["corpus"]["pretokenised"], rel=1e-9)


def grams(words, n):
    return Counter(tuple(words[at : at + n]) for at in range(len(words) - n + 1))


@given(st.lists(st.tuples(sentences, st.lists(sentences, min_size=1, max_size=3)), min_size=1, max_size=5))
def test_cider_and_bleu_equal_their_definitions(items):
    def vector(words, n):
        documents = [sum((grams(x, n) for x in own), Counter()) for _, own in items]
        return {
            g: c * math.log(len(items) / max(1, sum(g in x for x in documents))) for g, c in grams(words, n).items()
        }

    found = scoring.matches(*zip(*items, strict=True))
    for (candidate, own), cider, counts in zip(items, found.cider(), found.bleu_statistics(), strict=True):
        total = 0
        for n in range(1, 5):
            for words in own:
                one, other = vector(candidate, n), vector(words, n)
                shared = sum(min(one[g], other[g]) * other[g] for g in one.keys() & other.keys())
                norm = math.hypot(*one.values()) * math.hypot(*other.values())
                total += shared and shared / norm * math.exp(-((len(candidate) - len(words)) ** 2) / 72)
            assert counts[n - 1] == sum(
                min(c, max(grams(x, n)[g] for x in own)) for g, c in grams(candidate, n).items()
            )
        assert cider == pytest.approx(10 * total / 4 / len(own), abs=1e-9)
        assert counts[-1] == min((abs(len(x) - len(candidate)), len(x)) for x in own)[1]


@given(sentences, sentences)
def test_longest_common_subsequence(one, other):
    table = np.zeros((len(one) + 1, len(other) + 1), int)
    for i, j in np.ndindex(len(one), len(other)):
        table[i + 1, j + 1] = table[i, j] + 1 if one[i] == other[j] else max(table[i, j + 1], table[i + 1, j])
    assert scoring.common_subsequence(one, other) == table[-1, -1]


@given(st.text(max_size=60))
def test_tokenisers_lose_no_letter_and_give_no_blank(caption):
    for words in (ptb.tokens(caption), text.words_of(caption, False)):
        assert all(word.split() == [word] for word in words)
        assert not Counter(each for each in caption.lower() if each in "xyz0123") - Counter("".join(words))


@pytest.mark.parametrize("rm_punc", [False, True])
def test_words_become_text_again(rm_punc):
    caption = "the man's t-shirt isn't red" + ", is it?" * (not rm_punc)
    assert text.text_of(text.words_of(caption, rm_punc)) == caption


def test_trimming():
    cases = {"a dog with a": "a dog", "a dog in the .": "a dog .", "with a": "with a", "a dog": "a dog", "": ""}
    assert {each: " ".join(text.trimmed(each.split(), text.FUNCTION_WORDS)) for each in cases} == cases


def test_the_reward_counts_the_end_token_and_gives_nothing_for_unk():
    vocabulary = text.Vocabulary(["a", "dog", "cat"])
    references = [[["a", "dog"]], [["a", "cat", "UNK"]], [["zebra"]]]
    whole, cut, unk, rare = Reward(references, vocabulary, parse())([[1, 2, 0], [1, 2], [4], [4]], [0, 0, 1, 2])
    assert whole > cut > unk == rare == 0
    assert (
        Reward(references, vocabulary, parse("--cider_reward_weight 0 --bleu_reward_weight 2"))([[1, 3, 2, 0]], [1])
        < 0.1
    )


def test_score_pairs_predictions_by_any_name():
    write(
        "references.csv", ["image,style,caption", "1.jpg,fun,a dog runs", "1.jpg,sad,a cat", "2.jpg,fun,two birds fly"]
    )
    flags = "score --reference references.csv --input"

    def score(*entries, more=""):
        return call(
            flags,
            write_json("p.json", [dict(zip(("image_id", "caption", "style"), x, strict=False)) for x in entries]),
            more,
        )

    result = score(
        ("1.jpg_fun", "A dog runs."),
        (1, "a cat", "SAD"),
        ("2", "two birds fly"),
        ("9", "none"),
        more="--predictions each.json --partial",
    )
    assert result.json["ROUGE_L"] == 1 and result.json["by_style"]["fun"]["items"] == 2
    assert "1 prediction(s) have no reference" in result.err and "CIDEr" in json.loads(Path("each.json").read_text())[0]
    assert score(("1.jpg", "a cat")).refused("entry 1", "1.jpg_fun", "1.jpg_sad")
    assert score(("1.jpg", "a cat"), more="--style sad").json["CIDEr"] is None
    assert score((2, "a"), ("2.jpg", "b")).refused("entry 2", "second prediction")
    assert score((7, "a")).refused("7 is not among the references", "--partial")
    assert score((7, "a"), more="--partial").refused("no prediction has a reference")
    assert score((2, "a"), more="--style glum").refused("fun, sad")
