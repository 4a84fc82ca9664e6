"""The training batches in HDF5, read one at a time. The file holds:

ids         (tokens,)         each pair's source, then its target
lengths     (pairs, 2)        their sizes
batches     (batches + 1, 3)  the numbers of pairs, ids and predicted tokens before each batch; last, the totals
in_targets  (V,)              which ids occur in a target
"""

import itertools
import json
from array import array
from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from common.batches import chunks
from common.data.cache import Draft
from common.data.skipped import Skipped
from tasks.nmt.text import Pair

# HDF5 reads a chunk whole, so it should be about the size of a batch.
CHUNK_IDS = 4096
CHUNK_PAIRS = 512
BATCHES_A_WRITE = 32


class Corpus:
    """`batch_tokens` has the predicted tokens of each batch, with <eos>. `statistics` is what preparation counted."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._ids = file["ids"]
        self._lengths = file["lengths"]
        self._pair_starts, self._id_starts, predicted_before = file["batches"][()].T
        self.batch_tokens: np.ndarray = np.diff(predicted_before)
        self.in_targets: np.ndarray = file["in_targets"][()]
        self.statistics: dict[str, Any] = json.loads(file.attrs["statistics"])

    def skipped(self) -> Skipped:
        """What preparation left out."""
        return Skipped.from_json(self._file["skipped"][()])

    def summary(self) -> str:
        parts = [f"{self.statistics[name]:,} {name}" for name in ("pairs", "target tokens", "batches")]
        if self.statistics.get("held out"):
            parts.append(f"{self.statistics['held out']:,} pairs held out as the dev set")
        return ", ".join(parts)

    def batch(self, index: int) -> list[Pair]:
        first_id, end_id = self._id_starts[index : index + 2].tolist()
        first_pair, end_pair = self._pair_starts[index : index + 2].tolist()
        ids = self._ids[first_id:end_id].tolist()
        borders = [0, *self._lengths[first_pair:end_pair].cumsum().tolist()]
        sentences = [ids[start:stop] for start, stop in itertools.pairwise(borders)]  # source, target, source, ...
        return list(map(Pair, sentences[::2], sentences[1::2]))


def write_batches(file: Draft, batches: Iterable[list[Pair]], target_size: int) -> dict[str, int]:
    """Returns the totals, for `write_statistics`. `target_size` is that of the target vocabulary."""
    in_targets = np.zeros(target_size, bool)
    sizes = array("q", [0, 0, 0])  # a row of zeros, then the pairs, ids and predicted tokens of each batch
    for chunk in chunks(batches, BATCHES_A_WRITE):
        ids: list[int] = []
        target_ids: list[int] = []
        lengths = []
        for batch in chunk:
            for source, target in batch:
                ids += source + target
                target_ids += target
                lengths.append((len(source), len(target)))
            source_tokens = sum(len(pair.source) for pair in batch)
            target_tokens = sum(len(pair.target) for pair in batch)
            sizes.extend([len(batch), source_tokens + target_tokens, target_tokens + len(batch)])
        file.append("ids", np.array(ids, np.int32), CHUNK_IDS)
        file.append("lengths", np.array(lengths, np.int32), CHUNK_PAIRS)
        in_targets[target_ids] = True

    starts = np.array(sizes).reshape(-1, 3).cumsum(0)
    file["batches"] = starts
    file["in_targets"] = in_targets
    pair_count, id_count, predicted_count = starts[-1].tolist()
    return {
        "pairs": pair_count,
        "source tokens": id_count - (predicted_count - pair_count),  # no <eos> is stored
        "target tokens": predicted_count,
        "batches": len(starts) - 1,
    }


def write_statistics(file: Draft, statistics: dict[str, Any], skipped: Skipped) -> None:
    file.attrs["statistics"] = json.dumps(statistics)
    file["skipped"] = skipped.to_json()
