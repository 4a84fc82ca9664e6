"""Minimum Bayes risk decoding with chrF: of a sentence's samples, the one most like all of them.

Each is compared with the samples' mean n-gram counts, and not with every other, so the cost is linear in their number.
"""

from collections import Counter
from collections.abc import Sequence

from tasks.nmt.paragraphs import Translation

ORDERS = range(1, 7)  # as in sacreBLEU's chrF
BETA = 2  # recall counts twice


def choose(samples: Sequence[Translation]) -> Translation:
    ngrams = [[_ngrams(sample.text, order) for order in ORDERS] for sample in samples]
    totals: list[Counter[str]] = [Counter() for _ in ORDERS]
    for of_sample in ngrams:
        for total, counts in zip(totals, of_sample, strict=True):
            total.update(counts)
    utilities = [_chrf(of_sample, totals, len(samples)) for of_sample in ngrams]
    return samples[utilities.index(max(utilities))]


def _ngrams(text: str, order: int) -> Counter[str]:
    characters = "".join(text.split())
    return Counter(characters[start : start + order] for start in range(len(characters) - order + 1))


def _chrf(ngrams: Sequence[Counter[str]], totals: Sequence[Counter[str]], samples: int) -> float:
    """Against a reference that has each n-gram `total / samples` times."""
    precision = recall = 0.0
    for counts, total in zip(ngrams, totals, strict=True):
        if counts:
            matches = sum(min(count, total[ngram] / samples) for ngram, count in counts.items())
            precision += matches / counts.total() / len(ORDERS)
            recall += matches / (total.total() / samples) / len(ORDERS)
    if not recall:
        return 0.0
    return (1 + BETA**2) * precision * recall / (BETA**2 * precision + recall)
