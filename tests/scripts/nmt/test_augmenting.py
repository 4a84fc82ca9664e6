"""Joined pairs, copied words, and the mark on pairs that are unlike the dev set."""

import itertools
import random
from collections import Counter

import pytest
from helpers import CPU, parse, write

from common.distributed import World
from tasks.nmt import demo
from tasks.nmt.augmenting import Augmenter
from tasks.nmt.data.dataset import Dataset
from tasks.nmt.likeness import is_marked

PAIRS = list(dict(demo.sentence_pair(random.Random(index)) for index in range(200)).items())


def plain_and_augmented(*flags):
    """A corpus in which every third target has another spelling, in capitals."""
    write("dev.tsv", ["en\tde", *map("\t".join, PAIRS[:20])])
    rows = [(source, target if index % 3 else target.upper()) for index, (source, target) in enumerate(PAIRS[20:])]
    write("train.tsv", ["en\tde", *map("\t".join, rows)])
    args = parse("--data_dir . --share_emb --vocab_size 90", *flags)
    vocabularies, data, dev_sets = Dataset(args).prepare(World(CPU))
    batches = [data.batch(index) for index in range(len(data.batch_tokens))]
    augmented = Augmenter(vocabularies, data, dev_sets, args)(batches, (1, 0))
    return vocabularies[0], list(itertools.chain(*batches)), list(itertools.chain(*augmented))


def test_joined_pairs_stay_parallel_and_keep_one_tag():
    known, plain, joined = plain_and_augmented("--join_share 0.5 --corpus_tags de")
    assert 0.4 < len(joined) / len(plain) < 0.8
    unused = {(tuple(source[1:]), tuple(target)) for source, target in plain}
    for (tag, *source), target in joined:
        assert [tag] == known.tag_ids("de")
        while source or target:
            starts = [pair for pair in unused if pair == (tuple(source[: len(pair[0])]), tuple(target[: len(pair[1])]))]
            first = max(starts, key=lambda pair: len(pair[0]))
            unused.remove(first)
            source, target = source[len(first[0]) :], target[len(first[1]) :]
    assert not unused


def test_the_same_whole_words_are_copied_into_both_sides():
    known, plain, varied = plain_and_augmented("--copy_share 0.5")

    def words(ids):
        return Counter(known.decode(ids).split())

    for before, after in zip(plain, varied, strict=True):
        added = words(after.source) - words(before.source)
        assert words(after.source) == words(before.source) + added
        assert words(after.target) == words(before.target) + added
    assert sum(map(tuple.__ne__, plain, varied)) / len(plain) == pytest.approx(0.5, abs=0.12)


def test_another_spelling_is_marked_and_never_joined_to_the_dev_sets():
    known, plain, varied = plain_and_augmented("--unlike_share 0.4")
    assert sum(map(is_marked, varied)) / len(plain) == pytest.approx(0.4, abs=0.02)
    known, _, varied = plain_and_augmented("--unlike_share 0.4 --join_share 0.5")
    assert all(known.decode(pair.target).islower() for pair in varied if not is_marked(pair))
