"""Minimum Bayes risk decoding with chrF: of a sentence's samples, the one most like all of them.

Each is compared with every other. Against their mean n-gram counts, a sample that runs on would win by its recall.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tasks.nmt.paragraphs import Translation

ORDERS = range(1, 7)  # as in sacreBLEU's chrF
BETA = 2  # recall counts twice
MOST_SAMPLES = 1024  # the cost grows with their square


def choose(samples: Sequence[Translation]) -> Translation:
    utilities = pairwise_chrf([sample.text for sample in samples]).sum(1)
    return samples[int(utilities.argmax())]


def pairwise_chrf(texts: Sequence[str]) -> np.ndarray:
    """(hypothesis, reference), from 0 to 1."""
    matches = np.stack([_shared_ngrams(texts, order) for order in ORDERS])  # (order, hypothesis, reference)
    lengths = matches.diagonal(axis1=1, axis2=2)  # a text shares all its n-grams with itself
    orders = (lengths > 0).sum(0)  # a very short text lacks the higher ones
    orders_of_both = np.minimum.outer(orders, orders)
    precision = (matches / lengths[:, :, None].clip(min=1)).sum(0) / orders_of_both.clip(min=1)
    recall = precision.T
    return (1 + BETA**2) * precision * recall / (BETA**2 * precision + recall).clip(min=1e-16)


def _shared_ngrams(texts: Sequence[str], order: int) -> np.ndarray:
    """(text, text). Each repeat of an n-gram has a column of its own, so that a product gives the clipped counts."""
    columns: dict[tuple[str, int], int] = {}
    rows = []
    for text in texts:
        repeats = [(ngram, repeat) for ngram, count in _ngrams(text, order).items() for repeat in range(count)]
        rows.append([columns.setdefault(each, len(columns)) for each in repeats])
    present = np.zeros((len(texts), len(columns)), np.float32)
    for number, row in enumerate(rows):
        present[number, row] = 1
    return (present @ present.T).astype(float)


def _ngrams(text: str, order: int) -> Counter[str]:
    characters = "".join(text.split())
    return Counter(characters[start : start + order] for start in range(len(characters) - order + 1))
