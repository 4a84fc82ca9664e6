"""Several corpora as one: their batches are numbered through, weighted, and tagged."""

from collections.abc import Sequence

import numpy as np

from common.cli.errors import InputError
from tasks.nmt.data.corpus import Corpus
from tasks.nmt.text import Pair, tagged

MOST_REPEATS = 100_000  # of a corpus in one epoch


class Mixture:
    """`batch_tokens` has the predicted tokens of each batch, and `batch_weights` how often an epoch has it."""

    def __init__(self, corpora: Sequence[Corpus], tag_ids: Sequence[list[int]], repeats: np.ndarray) -> None:
        self.corpora = corpora
        self.repeats = repeats
        self._tag_ids = tag_ids
        batch_counts = [len(corpus.batch_tokens) for corpus in corpora]
        self._starts = np.cumsum([0, *batch_counts])
        self.batch_tokens = np.concatenate([corpus.batch_tokens for corpus in corpora])
        self.batch_weights = np.repeat(repeats, batch_counts)
        self.epoch_tokens = round(self.batch_tokens @ self.batch_weights)
        self.in_targets = np.any([corpus.in_targets for corpus in corpora], axis=0)  # (V,)

    def batch(self, index: int) -> list[Pair]:
        """Each source begins with its corpus's tags."""
        part = int(self._starts.searchsorted(index, side="right")) - 1
        return tagged(self.corpora[part].batch(index - self._starts[part]), self._tag_ids[part])


def repeats_of(tokens: Sequence[int], weights: Sequence[float], temperature: float) -> np.ndarray:
    """How often an epoch goes through each corpus, so that its share is in proportion to weight * tokens^(1 / T).

    At least one corpus is gone through whole.
    """
    relative_sizes = np.array(tokens) / max(tokens)
    repeats = np.array(weights) * relative_sizes ** (1 / temperature - 1)
    repeats /= min(1.0, repeats.max())
    if repeats.max() > MOST_REPEATS:
        raise InputError(
            f"--corpus_weights and --corpus_temperature may repeat a corpus {MOST_REPEATS:,} times at most"
        )
    return repeats
