"""BLEU, ROUGE-L and CIDEr-D as pycocoevalcap 1.2 computes them, under its keys."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common.compare.bootstrap import p_value
from common.evaluation import Metric
from tasks.caption import ngrams, ptb
from tasks.caption.records import Record
from tasks.caption.text import FUNCTION_WORDS

KEYS = "Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr"
CIDER = Metric("CIDEr", higher_is_better=True)
BETA = 1.2
ENDING_WORDS = 3
Words = Sequence[str]


def common_subsequence(one: Words, other: Words) -> int:
    """Its greatest length, a row of the table at a time in the bits of one integer (Allison and Dix 1986)."""
    places: dict[str, int] = {}
    for index, word in enumerate(one):
        places[word] = places.get(word, 0) | 1 << index
    row = 0
    for word in other:
        either = row | places.get(word, 0)
        row = either & ~(either - (row << 1 | 1))
    return row.bit_count()


def rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    candidate, references = (
        candidate or [""],
        [reference or [""] for reference in references],
    )  # empty text is one token
    shared = [common_subsequence(candidate, reference) for reference in references]
    precision = max(shared) / len(candidate)
    recall = max(length / len(reference) for length, reference in zip(shared, references, strict=True))
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision) if precision else 0.0


def matches(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> ngrams.Matches:
    ids: dict[str, int] = defaultdict(lambda: len(ids))
    table = ngrams.tabulate(
        [[[ids[word] for word in reference] for reference in item_references] for item_references in references]
    )
    return ngrams.Matches(
        table, [[ids[word] for word in candidate] for candidate in candidates], range(len(candidates))
    )


def of_words(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> tuple[dict[str, Any], np.ndarray]:
    """The corpus scores, and (items, KEYS) those of each item.

    CIDEr weighs an n-gram by how few items have it. So it is None for a single item, or if all have the same n-grams.
    """
    ngram_matches = matches(candidates, references)
    statistics = ngram_matches.bleu_statistics()
    rouge = [rouge_l(*pair) for pair in zip(candidates, references, strict=True)]
    items = np.column_stack([ngrams.bleu(statistics), rouge, ngram_matches.cider()])
    corpus = [*ngrams.bleu(statistics.sum(0)).tolist(), *items[:, -2:].mean(0).tolist()]
    if np.allclose(ngram_matches.table["idf"], 0, atol=1e-12):
        corpus[-1] = None
    written = [word for candidate in candidates for word in candidate]
    endings = Counter(tuple(candidate[-ENDING_WORDS:]) for candidate in candidates)
    habits = {
        "bad_count_rate": sum(bool(candidate) and candidate[-1] in FUNCTION_WORDS for candidate in candidates)
        / len(candidates),
        "commonest_ending_share": max(endings.values()) / len(candidates),
        "distinct_words": len(set(written)) / max(1, len(written)),
        "mean_length": len(written) / len(candidates),
        "items": len(candidates),
        "n": len(candidates),
    }
    return dict(zip(KEYS, corpus, strict=True)) | habits, items


def score(
    captions: Sequence[str], records: Sequence[Record], tokens: Callable[[str], Words] = ptb.tokens
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The metrics, overall and with each style as a corpus of its own; and each caption with its own scores."""
    candidates = [tokens(caption) for caption in captions]
    references = [[tokens(reference) for reference in record.captions] for record in records]
    overall, items = of_words(candidates, references)
    places = defaultdict(list)
    for index, record in enumerate(records):
        places[record.style].append(index)
    by_style = {}
    for style in sorted(filter(None, places)):
        style_references = [references[index] for index in places[style]]
        by_style[style], _ = of_words([candidates[index] for index in places[style]], style_references)
    undefined = {"CIDEr": None} if overall["CIDEr"] is None else {}
    details = [
        record.identity() | {"caption": caption} | dict(zip(KEYS, item_scores, strict=True)) | undefined
        for record, caption, item_scores in zip(records, captions, items.tolist(), strict=True)
    ]
    return overall | {"by_style": by_style}, details


def against(own: Sequence[str], other: Sequence[str], records: Sequence[Record]) -> dict[str, float | None]:
    """The CIDEr of the `other` captions, and the p of a paired bootstrap for its difference from that of the `own`."""
    (_, own_details), (scores, other_details) = (score(captions, records) for captions in (own, other))
    if scores["CIDEr"] is None:
        return {"CIDEr": None, "p": None}
    ratios = (np.array([(detail["CIDEr"], 1) for detail in details]) for details in (own_details, other_details))
    return {"CIDEr": scores["CIDEr"], "p": p_value(*ratios)}
