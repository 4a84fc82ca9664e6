"""Parallel text, vocabularies and the corpus cache."""

import gzip
import io
from collections import Counter
from pathlib import Path

import pytest
import sentencepiece
import torch
from helpers import CPU, DATA, SHAPE, call, parse, write
from hypothesis import given
from hypothesis import strategies as st

from common.cli.errors import InputError
from common.data import cache
from common.data.skipped import Skipped
from common.distributed import World
from tasks.nmt import embeddings, subwords, text, vocabulary
from tasks.nmt.data import batching, corpus
from tasks.nmt.data.dataset import Dataset
from tasks.nmt.neutron import files as neutron
from tasks.nmt.text import Pair, TextFile

WORD = st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters="▁"), min_size=1, max_size=6)
IDS = st.lists(st.integers(3, 6), min_size=1, max_size=4)
AWKWARD = ["a <pad> b <eos> <unk> <s> c", "@@", "x@@ y @@ z", "Ǆ ﬁ ½ “q” &quot; 日本語"]


def prepared(*flags):
    args = parse(*flags)
    vocabularies, data, (dev,) = Dataset(args).prepare(World(CPU))
    (train,) = data.corpora
    pairs = [pair for index in range(len(train.batch_tokens)) for pair in train.batch(index)]
    decoded = sorted(tuple(known.decode(ids) for known, ids in zip(vocabularies, pair, strict=True)) for pair in pairs)
    return decoded, train.skipped().counts | Counter(held_out=train.statistics.get("held out", 0)), dev


def with_dev(*flags):
    write("dev.a", ["x", "x"]), write("dev.b", ["y", "y"])
    return prepared("--train_src a --train_tgt b --dev_src dev.a --dev_tgt dev.b", *flags)


def test_whole_pairs_are_dropped_and_counted():
    write("a", ["one", "", "three", "one", "too long a line", "six\tsix\xa0six", "seven\rseven"])
    write("b", ["eins", "zwei", " ", "eins", "lang", "sechs", "sieben\u2028sieben", "", ""])
    pairs, counts, dev = with_dev("--tokenizer words --max_len 3 --deduplicate")
    assert pairs == [("one", "eins"), ("seven seven", "sieben sieben"), ("six six six", "sechs")]
    assert counts[text.EMPTY_SIDE] == 2
    assert counts[batching.DUPLICATES] == counts["pair(s) over 3 tokens dropped (--max_len)"] == 1
    assert len(dev.pairs) == 2


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "words"])
def test_awkward_text_stays_text(tokenizer):
    write("a", AWKWARD), write("b", AWKWARD[::-1])
    assert with_dev("--tokenizer", tokenizer)[0] == sorted(zip(AWKWARD, AWKWARD[::-1], strict=True))


def test_bad_files_are_refused_before_training():
    flags = SHAPE, "--train_src a --train_tgt b --run_dir run"
    write("a", ["x"] * 5), write("b", ["y"] * 3)
    assert call(*flags).refused("a has 5 lines", "b has 3")
    Path("b").write_bytes(b"y\ny\ncaf\xe9\ny\ny\n")
    assert call(*flags).refused("b, line 3", "0xe9")
    write("b", [""] * 5)
    assert call(*flags).refused("too few pairs")
    assert call(SHAPE, "--train_src a --train_tgt missing").refused("missing", "No such file")
    assert call("--train_src a").refused("--train_tgt")
    assert not list(Path("run").glob("*.pth")) and not list(Path("cache").rglob(".partial*"))


def test_a_blank_last_line_does_not_hide_a_missing_one():
    write("a", ["1", "2", "3", ""]), write("b", ["1", "3", ""])
    with pytest.raises(InputError, match="a has 4 lines but b has 3"):
        list(text.read_parallel([TextFile("a"), TextFile("b")]))


def test_cleaning_by_ratio_and_rare_words():
    write("a", ["a a", "a", "b a", "a a a"]), write("b", ["a a", "a a a a", "a a", "c a a"])
    pairs, counts, _ = with_dev("--tokenizer words --vocab_size 5 --max_ratio 3 --max_unk_share 0.4")
    assert pairs == [("a a", "a a"), ("a a a", "<unk> a a")]
    assert (
        counts["pair(s) with a length ratio over 3 dropped"]
        == counts["pair(s) with too many unknown tokens dropped"]
        == 1
    )


def test_one_vocabulary_does_not_serve_two_sides_by_accident():
    write("a", ["one"]), write("b", ["eins"]), write("v", ["1 one"])
    result = call("prepare --train_src a --train_tgt b --dev_src a --dev_tgt b --src_vocab v --vocab_size 9")
    assert result.refused("--tgt_vocab") and "--vocab_size has no effect" in result.err


def test_data_dir_reads_the_public_multi30k_layout():
    Path("d [x]").mkdir()
    for language, word in [("en", "dog"), ("de", "hund"), ("fr", "chien")]:
        Path(f"d [x]/train.lc.norm.tok.{language}.gz").write_bytes(gzip.compress(f"{word}\n".encode()))
        write(f"d [x]/val.lc.norm.tok.{language}", [f"{word} {word}"])
    pairs, _, dev = prepared("--data_dir", Path("d [x]"), "--tokenizer words")
    assert pairs == [("dog", "hund")] and dev.references == [["hund hund"]]


def test_held_out_pairs_are_not_trained_on():
    write("a", [f"s{index % 50}" for index in range(200)]), write("b", [f"t{index}" for index in range(200)])
    pairs, counts, dev = prepared("--train_src a --train_tgt b --tokenizer words --dev_size 5")
    assert len(dev.pairs) == 5 and len(pairs) == 180 and counts["held_out"] == 20
    assert not {f"s{int(each[1:]) % 50}" for (each,) in dev.references} & {source for source, _ in pairs}


def test_the_cache_follows_the_content():
    write("a", ["one"]), write("b", ["eins"])
    with_dev("--tokenizer words")
    write("b", ["zwei"])
    assert with_dev("--tokenizer words")[0] == [("one", "zwei")]
    for path in Path("cache").rglob("data.h5"):
        path.write_bytes(path.read_bytes()[:100])
    assert with_dev("--tokenizer words")[0] == [("one", "zwei")]


@pytest.mark.parametrize("line", ["un@@ believ@@ able @@ news", "▁un believ able ▁@@ ▁news"])
def test_segmented_text_is_recognised_and_joined(line):
    write("a", ["one"]), write("c", ["two"]), write("b", [line])
    pairs, _, dev = prepared("--train_src a --train_tgt b --dev_src c --dev_tgt b")
    assert pairs[0][1] == dev.references[0][0] == "unbelievable @@ news"


def test_a_supplied_sentencepiece_model_with_other_special_ids():
    model = io.BytesIO()
    lines = ["the dog barks", "der hund bellt"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=280, model_type="bpe", byte_fallback=True
    )
    Path("m.model").write_bytes(model.getvalue())
    write("a", ["the dog 犬"]), write("b", ["der hund"])
    assert with_dev("--spm_model m.model")[0] == [("the dog 犬", "der hund")]
    with pytest.raises(InputError, match="a: is not a SentencePiece"):
        with_dev("--spm_model a")


def test_unknown_words_are_counted_and_without_unk_dropped():
    assert vocabulary.of_words(["a"], "words", True).encode_and_count(["a", "a b <eos>"]) == ([[4], [4, 3, 3]], {1: 2})
    assert vocabulary.of_words(["a"], "words", False).encode_and_count(["a b a"]) == ([[3, 3]], {0: 1})


@given(st.lists(st.lists(WORD, min_size=1, max_size=5).map(" ".join), min_size=1, max_size=5), st.booleans())
def test_vocabularies_give_the_text_back(lines, use_unk):
    for known in (
        vocabulary.count_words(lines, 999, "words", use_unk),
        subwords.learn_sentencepiece(lines, 999, "bpe", 1.0, use_unk),
    ):
        encoded = vocabulary.Vocabulary.from_dict(known.to_dict()).encode(lines)
        assert [known.decode(ids) for ids in encoded] == lines
        assert min(map(min, encoded)) >= known.specials


@given(st.lists(st.lists(WORD, max_size=4), min_size=1, max_size=5).filter(any))
def test_vcb_ids_follow_reading_order(rows):
    write("v.vcb", [" ".join([str(99 - index), *row]) + "\r\n" for index, row in enumerate(rows)])
    tokens = neutron.read_vocabulary("v.vcb", "words", True, "utf-8").tokens
    assert tokens[4:] == list(dict.fromkeys(word for row in rows for word in row))


@pytest.mark.parametrize("lines", [["5 a", "the 4"], ["5 a", "6 b"]])
def test_another_kind_of_vocabulary_file_is_refused(lines):
    with pytest.raises(InputError, match="v, line 2"):
        neutron.read_vocabulary(write("v", lines), "words", True, "utf-8")


@given(st.lists(st.floats(-9, 9, width=32), min_size=3, max_size=3), st.booleans())
def test_text_embeddings(vector, header):
    known = vocabulary.of_words(["a", "b"], "words", True)
    lines = ["3 3"] * header + ["a " + " ".join(map(repr, vector)), "", "<unk> 1 2 3", ". . . 7 7 7"]
    table = embeddings.read_embeddings(write("e", lines), known, 3, "utf-8")
    torch.testing.assert_close(table, torch.tensor([[1.0, 2, 3]] * 4 + [vector, [1, 2, 3]]))
    with pytest.raises(InputError, match="e, line 1: expected a word and 2 numbers"):
        embeddings.read_embeddings("e", known, 2, "utf-8")


@given(st.lists(st.builds(Pair, IDS, IDS), min_size=1, max_size=40), st.integers(1, 60), st.booleans())
def test_the_corpus_holds_its_pairs_in_sorted_batches(pairs, budget, deduplicate):
    skipped = Skipped()
    batches = list(batching.cut_batches(batching.sort(pairs, deduplicate, Path(), skipped, "a"), budget, 5, 32, 4))
    cache.write(
        Path("c.h5"),
        Path(),
        lambda file: corpus.write_statistics(file, corpus.write_batches(file, batches, 7), skipped),
    )
    with cache.open_sound(Path("c.h5"), Path()) as file:
        stored = corpus.Corpus(file)
        assert [stored.batch(index) for index in range(len(batches))] == batches
    flat = [pair for batch in batches for pair in batch]
    assert sorted(map(repr, flat)) == sorted((set if deduplicate else list)(map(repr, pairs)))
    assert skipped.counts[batching.DUPLICATES] == len(pairs) - len(flat)
    assert flat == sorted(flat, key=lambda pair: (pair.length(), len(pair.target)))
    assert all(len(batch) == 1 or sum(pair.length() - 3 for pair in batch) <= budget for batch in batches)


@pytest.mark.skipif(not (DATA / "nmt/multi30k/raw").is_dir(), reason="Multi30k is absent; set PENTATRAIN_DATA")
def test_raw_multi30k_survives_segmentation():
    lines = list(text.read_parallel([TextFile(str(DATA / f"nmt/multi30k/raw/train.{each}")) for each in ("en", "de")]))
    pairs, _, _ = prepared("--data_dir", DATA / "nmt/multi30k/raw", "--vocab_size 1000 --share_emb")
    assert len(lines) == 29000 and lines[16509].target == "@@"
    assert pairs == sorted((line.source, line.target) for line in lines if line.number != 4750)  # also in val.en
