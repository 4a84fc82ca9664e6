"""Neutron's `.vcb` vocabularies, and its `.h5` data and embeddings.

A data file has `nword`, the sizes of its vocabularies; `ndata`, its number of batches; and for batch i the padded
matrices `src/i` and `tgt/i`. Test data has no `tgt`.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from common.cli.errors import InputError
from common.data.lines import read_lines
from common.storage import paths
from tasks.nmt.text import LONGEST_SENTENCE, Pair
from tasks.nmt.vocabulary import EOS, PAD, SOS, Vocabulary, of_words, special_tokens


def is_h5(path: str | Path) -> bool:
    """By its content, or by its name, so that a damaged one is not read as text."""
    return Path(path).is_file() and (h5py.is_hdf5(path) or Path(path).suffix.lower() == ".h5")


@contextlib.contextmanager
def open_h5(path: str | Path, kind: str) -> Iterator[h5py.File]:
    """Whatever goes wrong within the block is blamed on the file, which should be of this `kind`."""
    paths.note_read(path)
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError:
        raise
    except (OSError, KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path}: cannot be read as a Neutron {kind} file: {error}") from error


def read_vocabulary(path: str, kind: str, use_unk: bool, encoding: str) -> Vocabulary:
    """Each line is a count, then all tokens with that count. Ids follow the order of reading."""
    specials = special_tokens(use_unk)
    words: list[str] = []
    previous_count = math.inf
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.split():
            continue
        count, *tokens = line.split()
        if not re.fullmatch(r"[0-9]{1,18}", count) or int(count) > previous_count:
            raise InputError(f"{path}, line {number}: a .vcb line starts with a count, in falling order, not {count!r}")
        previous_count = int(count)
        words += [token for token in tokens if token not in specials]
    if not words:
        raise InputError(f"{path}: holds no tokens")
    return of_words(list(dict.fromkeys(words)), kind, use_unk)


def vocabulary_sizes(path: str) -> list[int]:
    """Of the source and target vocabularies that a data file was made with."""
    with open_h5(path, "data") as file:
        return [int(file["nword"][0]), int(file["nword"][-1])]


def read_batches(path: str, vocabularies: Sequence[Vocabulary]) -> Iterator[list[Pair]]:
    """The file's batches in order. Given only a source vocabulary, targets are left empty."""
    sizes = dict(zip(("src", "tgt"), map(len, vocabularies), strict=False))
    with open_h5(path, "data") as file:
        for side in sizes:
            if side not in file:
                raise InputError(f"{path}: has no {side} side")
        for side, size in zip(sizes, vocabulary_sizes(path), strict=False):
            if size != sizes[side]:
                raise InputError(f"{path}: was made with {size} {side} ids, but this vocabulary has {sizes[side]}")

        def read_side(side: str, index: int) -> list[list[int]]:
            return _sentences(file[side][str(index)][()], sizes[side], f"{path}, {side}/{index}")

        for index in range(int(file["ndata"][0])):
            sources = read_side("src", index)
            targets = read_side("tgt", index) if "tgt" in sizes else [[] for _ in sources]
            yield [Pair(source, target) for source, target in zip(sources, targets, strict=True)]


def read_pairs(path: str, vocabularies: Sequence[Vocabulary]) -> Iterator[Pair]:
    """The pairs of `read_batches`, one by one."""
    for batch in read_batches(path, vocabularies):
        yield from batch


def _sentences(batch: np.ndarray, vocabulary_size: int, place: str) -> list[list[int]]:
    """A padded matrix (sentences, longest) -> the ids between <sos> and <eos> in each row."""
    if batch.dtype.kind not in "iu" or batch.min() < 0 or batch.max() >= vocabulary_size:
        raise InputError(f"{place}: holds values that are not ids from 0 to {vocabulary_size - 1}")
    padding = (batch[:, ::-1] != PAD).argmax(1)
    lengths = batch.shape[1] - padding
    last_ids = batch[np.arange(len(batch)), lengths - 1]
    if (batch[:, 0] != SOS).any() or (last_ids != EOS).any():
        raise InputError(f"{place}: every row must be <sos>, tokens, <eos>, then padding")
    longest = lengths.max() - 2
    if longest > LONGEST_SENTENCE:
        raise InputError(f"{place}: a row has {longest} tokens, and the limit is {LONGEST_SENTENCE}")
    return [row[1 : length - 1] for row, length in zip(batch.tolist(), lengths.tolist(), strict=True)]


def read_embeddings(path: str, rows: int, width: int) -> np.ndarray:
    """(rows, width). The file's surplus rows are cut."""
    with open_h5(path, "embedding") as file:
        table = file["0"]
        if table.ndim != 2 or len(table) < rows or table.shape[1] != width:
            raise InputError(f"{path}: has shape {list(table.shape)}; the model needs [{rows}, {width}]")
        return table[:rows].astype(np.float32)
