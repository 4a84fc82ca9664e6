"""Style accuracy. The judge is a logistic regression on a caption's words and pairs of words; it is never a reward.

Shapes: C captions; F n-grams that the judge knows; S styles.
"""

import itertools
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.data import cache
from tasks.caption import ptb
from tasks.caption.records import PLAIN_STYLE, Record

MOST_NGRAMS = 30_000
ITERATIONS = 60
PRIOR_VARIANCE = 0.5  # of each weight

Judge = dict[str, Any]  # `styles`, `ngrams` (F,) as hashes, and `weights` (F, S); a checkpoint carries it


def _ngrams(caption: str) -> list[int]:
    """Hashed, so that a stored judge holds no text. The empty one is in every caption, and so is the bias."""
    words = ptb.tokens(caption)
    pairs = map(" ".join, itertools.pairwise(["", *words, ""]))
    return sorted({zlib.crc32(ngram.encode(errors="replace")) for ngram in ("", *words, *pairs)})


def _bags(captions: Sequence[list[int]], known: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For `embedding_bag`: the rows of the known n-grams, end to end, and where each caption's start."""
    row_of = {ngram: row for row, ngram in enumerate(known)}
    rows = [[row_of[ngram] for ngram in ngrams if ngram in row_of] for ngrams in captions]
    starts = np.cumsum([0, *map(len, rows)])[:-1]
    return torch.tensor(list(itertools.chain.from_iterable(rows))), torch.from_numpy(starts)


def styles_of(records: Sequence[Record]) -> list[str]:
    return sorted({record.style for record in records if record.style and record.captions})


def fit(records: Sequence[Record]) -> Judge:
    """On these records' captions, which are in two styles or more. Each style weighs the same."""
    styles = styles_of(records)
    captions = [_ngrams(caption) for record in records for caption in record.captions]
    gold = torch.tensor([styles.index(str(record.style)) for record in records for _ in record.captions])  # (C,)
    counts = Counter(itertools.chain.from_iterable(captions))
    known = [ngram for ngram, count in counts.most_common(MOST_NGRAMS) if count > 1]
    rows, starts = _bags(captions, known)
    balance = len(gold) / len(styles) / gold.bincount()  # (S,)
    weights = torch.zeros(len(known), len(styles), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=ITERATIONS, history_size=8, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = F.embedding_bag(rows, weights, starts, mode="sum")  # (C, S)
        total = F.cross_entropy(logits, gold, balance, reduction="sum") + weights.square().sum() / (2 * PRIOR_VARIANCE)
        total.backward()
        return total

    optimizer.step(loss)
    return {"styles": styles, "ngrams": torch.tensor(known), "weights": weights.detach().half()}


def fit_once(records: Sequence[Record], args: Namespace) -> Judge:
    """Through the cache, so that all processes and all runs on this data have the same judge."""

    def build(file: cache.Draft) -> None:
        judge = fit(records)
        file.update({name: judge[name].numpy() for name in ("ngrams", "weights")})

    with cache.cached(args, "caption-judge", [[record.style, record.captions] for record in records], build) as file:
        return {"styles": styles_of(records)} | {name: torch.from_numpy(array[:]) for name, array in file.items()}


def verdicts(judge: Judge, captions: Sequence[str]) -> list[str | None]:
    """The style of each caption. An empty one has none."""
    rows, starts = _bags(list(map(_ngrams, captions)), judge["ngrams"].tolist())
    best = F.embedding_bag(rows, judge["weights"].double(), starts, mode="sum").argmax(1).tolist()
    return [judge["styles"][style] if caption else None for style, caption in zip(best, captions, strict=True)]


def _is_style(verdict: str | None, style: str | None) -> bool:
    return verdict is not None and verdict.casefold() == (style or PLAIN_STYLE).casefold()


def add_scores(
    judge: Judge,
    scores: dict[str, Any],
    details: Sequence[dict[str, Any]],
    records: Sequence[Record],
    asked: str | None = None,
) -> None:
    """Add to what `scoring.score` gave. `asked` is the style of all captions, if that is not their references' own."""
    of_captions = verdicts(judge, [detail["caption"] for detail in details])
    of_references = iter(verdicts(judge, [caption for record in records for caption in record.captions]))
    hits: dict[str | None, list[tuple[bool, float]]] = {}  # by style: of a record's caption, and of its references
    for record, detail, verdict in zip(records, details, of_captions, strict=True):
        detail["judged_style"] = verdict
        references = [_is_style(next(of_references), record.style) for _ in record.captions]
        hit = _is_style(verdict, asked or record.style), sum(references) / len(references)
        hits.setdefault(record.style, []).append(hit)

    def accuracies(pairs: Sequence[tuple[bool, float]]) -> dict[str, float]:
        of_model, of_people = np.mean(pairs, 0).tolist()
        return {"style_accuracy": of_model, "reference_style_accuracy": of_people}

    scores |= accuracies([hit for style_hits in hits.values() for hit in style_hits])
    for style, style_scores in scores["by_style"].items():
        style_scores |= accuracies(hits[style])
