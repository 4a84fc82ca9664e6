"""CIDEr-D and BLEU on sentences of ids, for many candidates at once.

The references are counted and weighted once, into a table sorted by a 64-bit hash of (item, n-gram). Scoring a batch
is then a few sorts and searches, with no loop over sentences.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

ORDERS = 4
SIGMA = 6.0
Sentence = Sequence[int]


class _Counts(NamedTuple):
    """One entry for each distinct n-gram of each sentence."""

    sentence: np.ndarray
    order: np.ndarray  # n - 1
    key: np.ndarray
    times: np.ndarray
    lengths: np.ndarray  # of each sentence


def _mix(key: np.ndarray, value: np.ndarray) -> np.ndarray:
    mixed = (key + value.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return mixed ^ (mixed >> np.uint64(32))


def _count(sentences: Sequence[Sentence]) -> _Counts:
    lengths = np.array([len(sentence) for sentence in sentences], np.int64)
    ids = np.fromiter(itertools.chain.from_iterable(sentences), np.int64, lengths.sum())
    owner = np.repeat(np.arange(len(sentences)), lengths)
    start = np.arange(len(ids))
    key = np.zeros(len(ids), np.uint64)
    parts = []
    left = lengths.cumsum()[owner] - start  # words from here to the end of the sentence
    for order in range(ORDERS):
        fits = left[start] > order
        start = start[fits]
        key = _mix(key[fits], ids[start + order])
        _, first, times = np.unique(_mix(key, owner[start]), return_index=True, return_counts=True)
        parts.append((owner[start[first]], np.full(len(first), order), key[first], times))
    sentence, orders, keys, times = map(np.concatenate, zip(*parts, strict=True))
    return _Counts(sentence, orders, keys, times, lengths)


def _look_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray, default: float) -> np.ndarray:
    if not len(keys):
        return np.full(len(wanted), default)
    place = keys.searchsorted(wanted).clip(max=len(keys) - 1)
    return np.where(keys[place] == wanted, values[place], default)


def _ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All ranges end to end: which one each element is from, and its value."""
    sizes = ends - starts
    which = np.repeat(np.arange(len(sizes)), sizes)
    return which, np.arange(len(which)) + (starts - (sizes.cumsum() - sizes))[which]


def _norms(counts: _Counts, weights: np.ndarray) -> np.ndarray:
    """(sentences, ORDERS); 1 in place of 0, where there is nothing to divide."""
    squares = np.bincount(counts.sentence * ORDERS + counts.order, weights**2, len(counts.lengths) * ORDERS)
    return np.sqrt(np.where(squares > 0, squares, 1.0)).reshape(-1, ORDERS)


def document_frequencies(documents: Sequence[Sequence[Sentence]]) -> dict[str, np.ndarray]:
    """Each n-gram's ln N - ln df. A document is the references of one item."""
    return {name: array for name, array in tabulate(documents).items() if name in ("ngram", "idf", "unseen_idf")}


def tabulate(
    references: Sequence[Sequence[Sentence]], frequencies: Mapping[str, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """The table, as named arrays, from the references of each item. Frequencies are theirs too, unless given."""
    sizes = np.array([len(item_references) for item_references in references])
    counts = _count([sentence for item_references in references for sentence in item_references])
    pair = _mix(counts.key, np.repeat(np.arange(len(sizes)), sizes)[counts.sentence])
    order = pair.argsort(kind="stable")
    pair = pair[order]
    if frequencies is None:
        is_first = np.concatenate([[True], pair[1:] != pair[:-1]])[: len(pair)]
        ngram, documents = np.unique(counts.key[order][is_first], return_counts=True)
        unseen = math.log(len(references))
        frequencies = {"ngram": ngram, "idf": unseen - np.log(documents), "unseen_idf": np.array([unseen])}
    idf = _look_up(frequencies["ngram"], frequencies["idf"], counts.key, frequencies["unseen_idf"][0])
    return {
        **frequencies,
        "pair": pair,
        "reference": counts.sentence[order].astype(np.int32),
        "times": counts.times[order].astype(np.int32),
        "norms": _norms(counts, counts.times * idf),
        "lengths": counts.lengths,
        "first_reference": np.concatenate([[0], sizes.cumsum()]),
    }


class Matches:
    """Candidates against a table's references. `items` says which item each one is for."""

    def __init__(self, table: Mapping[str, np.ndarray], candidates: Sequence[Sentence], items: Sequence[int]) -> None:
        self.table = table
        self.items = np.asarray(items, np.int64)
        self.counts = _count(candidates)
        pair = _mix(self.counts.key, self.items[self.counts.sentence])
        # Each n-gram of a candidate (`own`) with each reference that has it (`theirs`, a row of the table).
        self.own, self.theirs = _ranges(table["pair"].searchsorted(pair), table["pair"].searchsorted(pair, "right"))

    def cider(self) -> np.ndarray:
        table = self.table
        counts = self.counts
        caption_ngrams = self.own
        idf = _look_up(table["ngram"], table["idf"], counts.key, table["unseen_idf"][0])
        weights = counts.times * idf
        sentence = counts.sentence[caption_ngrams]
        order = counts.order[caption_ngrams]
        reference = table["reference"][self.theirs]
        theirs = table["times"][self.theirs] * idf[caption_ngrams]
        norms = _norms(counts, weights)[sentence, order] * table["norms"][reference, order]
        gap = counts.lengths[sentence] - table["lengths"][reference]  # equal to that in bigrams, as neither is empty
        terms = np.minimum(weights[caption_ngrams], theirs) * theirs / norms * np.exp(-(gap**2) / (2 * SIGMA**2))
        references = table["first_reference"][self.items + 1] - table["first_reference"][self.items]
        return 10 * np.bincount(sentence, terms, len(self.items)) / (ORDERS * references)

    def bleu_statistics(self) -> np.ndarray:
        """(candidates, 2 ORDERS + 2): clipped matches, n-grams, its length and the closest reference length."""
        table = self.table
        counts = self.counts
        size = len(self.items)
        most = np.zeros(len(counts.key), np.int32)
        np.maximum.at(most, self.own, table["times"][self.theirs])
        cell = counts.sentence * ORDERS + counts.order
        matches = np.bincount(cell, np.minimum(counts.times, most), size * ORDERS).reshape(size, ORDERS)
        totals = (counts.lengths[:, None] - np.arange(ORDERS)).clip(min=0)
        which, reference = _ranges(table["first_reference"][self.items], table["first_reference"][self.items + 1])
        lengths = table["lengths"][reference]
        ranked = np.lexsort((lengths, abs(lengths - counts.lengths[which]), which))
        closest = lengths[ranked[which.searchsorted(np.arange(size))]]
        return np.column_stack([matches, totals, counts.lengths, closest])


def bleu(statistics: np.ndarray) -> np.ndarray:
    """(..., ORDERS) BLEU-1 to 4, from one candidate's statistics or their sum, with pycocoevalcap's constants."""
    precisions = (statistics[..., :ORDERS] + 1e-15) / (statistics[..., ORDERS : 2 * ORDERS] + 1e-9)
    ratio = (statistics[..., -2:-1] + 1e-15) / (statistics[..., -1:] + 1e-9)
    return precisions.cumprod(-1) ** (1 / np.arange(1, ORDERS + 1)) * np.exp(np.minimum(0, 1 - 1 / ratio))
