"""Pretrained embeddings: Neutron's `.h5`, or text with `word v1 ... vd` on each line."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from common.cli.errors import InputError
from common.data.lines import read_lines
from common.logs import log
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.vocabulary import SPECIALS, UNK, Vocabulary


def read_embeddings(path: str, vocabulary: Vocabulary, width: int, encoding: str) -> Tensor:
    """(V, width). Tokens that a text file lacks get its `<unk>` vector, or else zeros."""
    if neutron_files.is_h5(path):
        return torch.from_numpy(neutron_files.read_embeddings(path, len(vocabulary), width))

    vectors: dict[str, np.ndarray] = {}
    for number, word, values in _entries(path, width, encoding):
        is_needed = word in vocabulary.ids or word == SPECIALS[UNK]
        if is_needed and word not in vectors:
            try:
                vectors[word] = np.array(values, np.float32)
            except ValueError as error:
                raise _bad_line(path, number, width, str(error)) from error
            if not np.isfinite(vectors[word]).all():
                raise _bad_line(path, number, width, "one is not finite")

    covered = len(vectors.keys() & vocabulary.ids.keys())
    if not covered:
        raise InputError(f"{path}: has no vector for any token of the vocabulary")
    log.info("%s: has vectors for %d of %d tokens", path, covered, len(vocabulary.ids))
    fallback = vectors.get(SPECIALS[UNK], np.zeros(width, np.float32))
    return torch.from_numpy(np.stack([vectors.get(token, fallback) for token in vocabulary.tokens]))


def _entries(path: str, width: int, encoding: str) -> Iterator[tuple[int, str, list[str]]]:
    """(line number, word, its values as text)"""
    filled_lines = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        fields = line.split()
        if not fields:
            continue
        filled_lines += 1
        if filled_lines == 1 and fields[0].isdecimal() and fields[1:] == [str(width)]:
            continue  # word2vec's header
        # GloVe has words with spaces inside, and fastText words of spaces only. So only the first lines tell the width.
        has_other_width = filled_lines <= 2 and len(fields) != width + 1
        if has_other_width or len(fields) < width:
            raise _bad_line(path, number, width, f"it has {len(fields) - 1}")
        yield number, " ".join(fields[:-width]), fields[-width:]


def _bad_line(path: str, number: int, width: int, cause: str) -> InputError:
    return InputError(f"{path}, line {number}: expected a word and {width} numbers (--isize): {cause}")
