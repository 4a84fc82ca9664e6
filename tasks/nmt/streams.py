"""The inputs and outputs of `predict` and `rank`, a window at a time: text or Neutron data, no line dropped."""

import itertools
import json
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from common import command
from common.errors import InputError
from common.lines import WINDOW, read_lines, windows
from tasks.nmt import neutron, text
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import Vocabulary


def check_pair_files(source: str, target: str | None, vocabularies: Sequence[Vocabulary]) -> None:
    if neutron.is_h5(source) and target:
        raise InputError(f"{source}: holds its own targets; leave out --reference")
    if not neutron.is_h5(source) and not target:
        raise InputError(f"{source}: is no Neutron .h5 data file, so its translations are needed as --reference")
    if target:
        for vocabulary in vocabularies:
            _check_words(vocabulary)
        command.check_stdin(source, target)


def _check_words(vocabulary: Vocabulary) -> None:
    if vocabulary.kind == "ids":
        raise InputError("this model has no words for its ids; to read text it needs --src_vocab and --tgt_vocab")


def read_sources(path: str, vocabulary: Vocabulary) -> Iterator[Sequence[list[int] | None]]:
    """The ids of each line, or None for a blank one."""
    if neutron.is_h5(path):
        batches = neutron.read_batches(path, [vocabulary])
        yield from windows(pair.source for batch in batches for pair in batch)
        return
    command.check_stdin(path)
    if Path(path).is_file():  # a fault on the last line should not show only after hours of translating
        for number, line in enumerate(read_lines(path), 1):
            if len(line) > text.LONGEST_SENTENCE // 4:  # a character is at most four byte pieces
                encode_sources([line], number, vocabulary, path)
    counts: Counter[str] = Counter()
    size = 1 if path == "-" and sys.stdin.isatty() else WINDOW
    for index, lines in enumerate(windows(read_lines(path), size)):
        yield encode_sources(lines, index * size + 1, vocabulary, path, counts)
    text.report(path, counts)


def encode_sources(
    lines: Sequence[str], first_number: int, vocabulary: Vocabulary, path: str, counts: Counter[str] | None = None
) -> list[list[int] | None]:
    _check_words(vocabulary)
    encoded = vocabulary.encode(lines, counts)
    for number, ids in enumerate(encoded, first_number):
        text.check_length(ids, path, number)
    return [ids if line.strip() else None for line, ids in zip(lines, encoded, strict=True)]


def read_pairs(source: str, target: str | None, vocabularies: Sequence[Vocabulary]) -> Iterator[Sequence[Pair | None]]:
    """The ids of each pair, or None for one that is too long: ranking is for dirty corpora, and must get through."""
    check_pair_files(source, target, vocabularies)
    if target is None:
        yield from windows(itertools.chain.from_iterable(neutron.read_batches(source, vocabularies)))
        return
    if Path(source).is_file() and Path(target).is_file():
        deque(text.read_parallel(source, target), maxlen=0)  # refuses unequal files before any work
    counts: Counter[str] = Counter()
    for lines in windows(text.read_parallel(source, target)):
        pairs = text.encode_pairs(lines, vocabularies, counts)
        fitting = [pair if max(map(len, pair)) <= text.LONGEST_SENTENCE else None for pair in pairs]
        counts[f"pairs over {text.LONGEST_SENTENCE} tokens scored inf"] += fitting.count(None)
        yield fitting
    text.report(source, counts)


def as_nbest(translations: Sequence[tuple[str, float]]) -> str:
    return json.dumps([{"text": each, "score": round(score, 6)} for each, score in translations], ensure_ascii=False)
