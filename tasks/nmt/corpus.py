"""The training corpus: Neutron's length-sorted batches, built in bounded memory and read from HDF5 one at a time.

In the file, `ids` holds each pair's source and then its target; `lengths` (pairs, 2) their sizes; `batches` the first
pair, first id and predicted tokens before each batch, with a last row of totals; `in_targets` which ids occur there.
"""

import itertools
import json
import math
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from common.batches import chunks
from common.data.cache import Draft
from common.data.skipped import Skipped
from tasks.nmt.text import Pair

FORMAT = 2
DUPLICATES = "duplicate pair(s) dropped"
CHUNK = 4096  # HDF5 reads a chunk whole, so it should be about the size of a batch


class Corpus:
    def __init__(self, file: h5py.File) -> None:
        self._file, self._ids, self._lengths = file, file["ids"], file["lengths"]
        self._starts = file["batches"][()]
        self.batch_tokens: np.ndarray = np.diff(self._starts[:, 2])  # target tokens, <eos> included
        self.in_targets: np.ndarray = file["in_targets"][()]
        self.facts: dict[str, Any] = json.loads(file.attrs["facts"])

    def skipped(self) -> Skipped:
        return Skipped.from_json(self._file["skipped"][()])

    def summary(self) -> str:
        parts = [f"{self.facts[name]:,} {name}" for name in ("pairs", "target tokens", "batches")]
        if held_out := self.facts.get("held out"):
            parts.append(f"{held_out:,} pairs held out as the dev set")
        return ", ".join(parts)

    def batch(self, index: int) -> list[Pair]:
        (first_pair, first_id, _), (end_pair, end_id, _) = self._starts[index : index + 2].tolist()
        ids = self._ids[first_id:end_id].tolist()
        cuts = [0, *self._lengths[first_pair:end_pair].cumsum().tolist()]
        sides = [ids[start:stop] for start, stop in itertools.pairwise(cuts)]
        return list(map(Pair, sides[::2], sides[1::2]))


def write(file: Draft, batches: Iterable[list[Pair]], target_size: int) -> dict[str, int]:
    """Returns the totals, for `describe`."""
    in_targets = np.zeros(target_size, bool)
    sizes = array("q", [0, 0, 0])
    for window in chunks(batches, 32):
        pairs = [pair for batch in window for pair in batch]
        file.append("ids", np.array([index for pair in pairs for side in pair for index in side], np.int32), CHUNK)
        file.append("lengths", np.array([(len(pair.source), len(pair.target)) for pair in pairs], np.int32), CHUNK // 8)
        in_targets[[index for pair in pairs for index in pair.target]] = True
        for batch in window:
            source, target = sum(len(pair.source) for pair in batch), sum(len(pair.target) for pair in batch)
            sizes.extend([len(batch), source + target, target + len(batch)])
    starts = np.array(sizes).reshape(-1, 3).cumsum(0)
    file["batches"], file["in_targets"] = starts, in_targets
    pair_count, id_count, predicted = starts[-1].tolist()
    source_tokens = id_count - (predicted - pair_count)
    return {"pairs": pair_count, "source tokens": source_tokens, "target tokens": predicted, "batches": len(starts) - 1}


def describe(file: Draft, facts: dict[str, Any], skipped: Skipped) -> None:
    file.attrs["facts"] = json.dumps(facts)
    file["skipped"] = skipped.to_json()


def sort_and_deduplicate(pairs: Iterable[Pair], spool_folder: Path, skipped: Skipped, path: str) -> Iterator[Pair]:
    """By total length, then target length, ties shuffled.

    Pairs are spooled to disk grouped by their two lengths. Duplicates share a group, so memory holds one at a time.
    """
    blocks: dict[tuple[int, int], array] = defaultdict(lambda: array("q"))  # lengths -> offset, bytes, offset, ...
    rng = np.random.default_rng(0)
    duplicates = 0
    with tempfile.TemporaryFile(dir=spool_folder) as spool:
        for window in chunks(pairs, 50_000):
            groups: dict[tuple[int, int], array] = defaultdict(lambda: array("i"))
            for source, target in window:
                groups[len(source) + len(target), len(target)].extend(source + target)
            for key, group in groups.items():
                blocks[key].extend([spool.tell(), spool.write(group)])
        for (total, target_length), places in sorted(blocks.items()):
            data = bytearray()
            for offset, size in zip(places[::2], places[1::2], strict=True):
                spool.seek(offset)
                data += spool.read(size)
            rows = np.frombuffer(data, f"V{4 * total}")
            distinct = np.unique(rows).view(np.int32).reshape(-1, total)
            duplicates += len(rows) - len(distinct)
            for index in rng.permutation(len(distinct)):
                row = distinct[index].tolist()
                yield Pair(row[: total - target_length], row[total - target_length :])
    skipped.note(DUPLICATES, path, duplicates)


def cut_batches(
    pairs: Iterable[Pair], max_tokens: int, max_sentences: int, max_pad: int, tokens_per_pad: int
) -> Iterator[list[Pair]]:
    """Neutron's rule, on sorted pairs: a batch that opens at total length L takes lengths up to L + p."""
    batch: list[Pair] = []
    room = longest = 0
    for pair in pairs:
        total = len(pair.source) + len(pair.target)
        if batch and (len(batch) == room or total > longest):
            yield batch
            batch = []
        if not batch:
            pad = min(max_pad, math.ceil(total / tokens_per_pad))
            fit = max_tokens // (total + 2 * pad)
            room, longest = min(max_sentences, max(1, fit - fit % 2)), total + pad
        batch.append(pair)
    if batch:
        yield batch
