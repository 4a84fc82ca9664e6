"""Neutron's batches: pairs sorted by length and cut into runs of similar lengths, in bounded memory."""

import math
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from common.batches import chunks
from common.data.skipped import Skipped
from tasks.nmt.text import Pair

DUPLICATES = "duplicate pair(s) dropped"
PAIRS_IN_MEMORY = 50_000
ID_BYTES = 4

Lengths = tuple[int, int]  # of both sides together, and of the target


def sort(pairs: Iterable[Pair], deduplicate: bool, spool_folder: Path, skipped: Skipped, path: str) -> Iterator[Pair]:
    """By total length, then target length, with ties shuffled. `path` names the data in messages.

    Pairs are spooled to disk, grouped by their two lengths. Duplicates share a group, so memory holds one at a time.
    """
    rng = np.random.default_rng(0)
    duplicates = 0
    with tempfile.TemporaryFile(dir=spool_folder) as spool:
        for (length, target_length), blocks in sorted(_spool_by_lengths(pairs, spool).items()):
            rows = np.frombuffer(_read_blocks(spool, blocks), f"V{ID_BYTES * length}")  # each pair is one opaque value
            ordered = np.unique(rows) if deduplicate else np.sort(rows)
            kept = ordered.view(np.int32).reshape(-1, length)
            duplicates += len(rows) - len(kept)
            source_length = length - target_length
            for index in rng.permutation(len(kept)):
                ids = kept[index].tolist()
                yield Pair(ids[:source_length], ids[source_length:])
    skipped.note(DUPLICATES, path, duplicates)


def _spool_by_lengths(pairs: Iterable[Pair], spool: IO[bytes]) -> dict[Lengths, array]:
    """Write the pairs' ids. Returns where each group's blocks lie: offset, size, offset, size, ..."""
    blocks: dict[Lengths, array] = defaultdict(lambda: array("q"))
    for chunk in chunks(pairs, PAIRS_IN_MEMORY):
        groups: dict[Lengths, array] = defaultdict(lambda: array("i"))
        for source, target in chunk:
            groups[len(source) + len(target), len(target)].extend(source + target)
        for lengths, ids in groups.items():
            offset = spool.tell()
            size = spool.write(ids)
            blocks[lengths].extend([offset, size])
    return blocks


def _read_blocks(spool: IO[bytes], blocks: array) -> bytearray:
    content = bytearray()
    for offset, size in zip(blocks[::2], blocks[1::2], strict=True):
        spool.seek(offset)
        content += spool.read(size)
    return content


def cut_batches(
    pairs: Iterable[Pair], max_tokens: int, max_sentences: int, max_pad: int, tokens_per_pad: int
) -> Iterator[list[Pair]]:
    """Neutron's rule, on sorted pairs. A batch that opens at the total length L takes lengths up to L + pad.

    There pad = min(max_pad, ceil(L / tokens_per_pad)). The batch has room for max_tokens / (L + 2 pad) pairs.
    """
    batch: list[Pair] = []
    capacity = 0
    longest = 0
    for pair in pairs:
        length = len(pair.source) + len(pair.target)
        if batch and (len(batch) == capacity or length > longest):
            yield batch
            batch = []
        if not batch:
            pad = min(max_pad, math.ceil(length / tokens_per_pad))
            longest = length + pad
            capacity = max_tokens // (length + 2 * pad)
            capacity -= capacity % 2  # Neutron's is even
            capacity = min(max_sentences, max(1, capacity))
        batch.append(pair)
    if batch:
        yield batch
