"""How like the dev references a training target is, by the ratio of token frequencies (Moore and Lewis 2010).

A small corpus is often pieced together from several spellings, dialects and genres. The pairs that are least like the
dev set get a mark before their source. The model learns from them, but writes like the others, as no input is marked.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tasks.nmt.data.mixture import Mixture
from tasks.nmt.dev import DevSet
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import PAD, Vocabulary

MARK = PAD  # no text has this id
BATCHES_SEEN = 4000  # evenly spread over the corpora
CORPUS_SHARE = 0.1  # of the dev set's frequencies, as smoothing

Tags = frozenset[int]


class Marker:
    """Marks `share` of the pairs. Those with tags are compared with the dev sets that have no other tags."""

    def __init__(
        self, share: float, vocabularies: Sequence[Vocabulary], data: Mixture, dev_sets: Sequence[DevSet]
    ) -> None:
        self._tag_ids = frozenset(vocabularies[0].tags.values())
        self._log_ratios: dict[Tags, np.ndarray] = {}  # (V,)
        self._thresholds: dict[Tags, float] = {}
        if not share:
            return
        targets: dict[Tags, list[list[int]]] = defaultdict(list)
        batches = len(data.batch_tokens)
        for index in range(0, batches, 1 + batches // BATCHES_SEEN):
            for pair in data.batch(index):
                targets[self._tags(pair)].append(pair.target)

        classes = len(vocabularies[1])
        dev_pairs = [pair for dev in dev_sets for pair in dev.pairs]
        for tags, of_corpus in targets.items():
            of_dev = [pair.target for pair in dev_pairs if self._tags(pair).issubset(tags)]
            if of_dev:
                ratios = _frequencies(of_dev, classes) / _frequencies(of_corpus, classes).clip(min=1e-9)
                self._log_ratios[tags] = np.log((1 - CORPUS_SHARE) * ratios + CORPUS_SHARE)
                self._thresholds[tags] = np.quantile([self._likeness(tags, ids) for ids in of_corpus], share)

    def __call__(self, pair: Pair) -> Pair:
        tags = self._tags(pair)
        if tags in self._thresholds and self._likeness(tags, pair.target) < self._thresholds[tags]:
            return Pair([MARK, *pair.source], pair.target)
        return pair

    def _tags(self, pair: Pair) -> Tags:
        return self._tag_ids.intersection(pair.source)

    def _likeness(self, tags: Tags, target: list[int]) -> float:
        return float(self._log_ratios[tags][target].mean()) if target else 0.0


def is_marked(pair: Pair) -> bool:
    return pair.source[:1] == [MARK]


def _frequencies(targets: Sequence[list[int]], classes: int) -> np.ndarray:
    counts = np.bincount([token for target in targets for token in target], minlength=classes)
    return counts / counts.sum()
