"""The inputs and outputs of `predict` and `rank`, a window at a time: text or Neutron data, no line dropped."""

import contextlib
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from common import distributed, files
from common.errors import InputError
from common.lines import read_lines
from tasks.nmt import neutron, text
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import Vocabulary


def check_pair_files(source: str, target: str | None, vocabularies: Sequence[Vocabulary]) -> None:
    if neutron.is_h5(source) and target:
        raise InputError(f"{source}: holds its own targets; leave out --reference")
    if not neutron.is_h5(source) and not target:
        raise InputError(f"{source}: is no Neutron .h5 data file, so its translations are needed as --reference")
    if target:
        _check_words(vocabularies[0])
        _check_stdin(source, target)


def _check_words(vocabulary: Vocabulary) -> None:
    if vocabulary.kind == "ids":
        raise InputError("this model has no words for its ids; to read text it needs --src_vocab and --tgt_vocab")


def _check_stdin(*paths: str) -> None:
    if "-" in paths and distributed.placement()[1] > 1:
        raise InputError("several processes cannot share standard input; name a file")


def read_sources(path: str, vocabulary: Vocabulary) -> Iterator[list[list[int] | None]]:
    """The ids of each line, or None for a blank one."""
    if neutron.is_h5(path):
        batches = neutron.read_batches(path, [vocabulary])
        yield from text.windows(pair.source for batch in batches for pair in batch)
        return
    counts: Counter[str] = Counter()
    _check_stdin(path)
    numbers = itertools.count(1)
    typed = path == "-" and sys.stdin.isatty()
    for lines in text.windows(read_lines(path), 1 if typed else text.WINDOW):
        yield encode_sources(lines, [next(numbers) for _ in lines], vocabulary, path, counts)
    text.report(path, counts)


def encode_sources(
    lines: Sequence[str], numbers: Sequence[int], vocabulary: Vocabulary, path: str, counts: Counter[str] | None = None
) -> list[list[int] | None]:
    _check_words(vocabulary)
    encoded = text.encode_checked(lines, numbers, vocabulary, path, counts)
    return [ids if line.strip() else None for line, ids in zip(lines, encoded, strict=True)]


def read_pairs(source: str, target: str | None, vocabularies: Sequence[Vocabulary]) -> Iterator[list[Pair]]:
    check_pair_files(source, target, vocabularies)
    if target is None:
        yield from text.windows(itertools.chain.from_iterable(neutron.read_batches(source, vocabularies)))
        return
    counts: Counter[str] = Counter()
    for lines in text.windows(text.read_parallel(source, target)):
        yield text.encode_pairs(lines, vocabularies, (source, target), counts)
    text.report(source, counts)


def as_nbest(translations: Sequence[tuple[str, float]]) -> str:
    return json.dumps([{"text": each, "score": round(score, 6)} for each, score in translations], ensure_ascii=False)


def write(output: str, world: distributed.World, lines: Iterable[str]) -> None:
    """Every process draws the lines, since making them is shared work; the first one writes them."""
    with files.open_output(output) if world.is_main else contextlib.nullcontext() as file:
        for line in lines:
            if file:
                file.write(f"{line}\n")
