"""The inputs and outputs of `predict` and `rank`, a window at a time: text or Neutron data, no line dropped."""

import itertools
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common.batches import chunks
from common.cli import command
from common.cli.errors import InputError
from common.data.lines import read_lines
from common.data.skipped import Skipped
from tasks.nmt import neutron, paragraphs, text
from tasks.nmt.paragraphs import Source, Translation
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import Vocabulary


def check_pair_files(source: str, targets: Sequence[str], vocabularies: Sequence[Vocabulary]) -> None:
    if neutron.is_h5(source) and targets:
        raise InputError(f"{source}: holds its own targets; leave out --reference")
    if not neutron.is_h5(source) and not targets:
        raise InputError(f"{source}: needs its translations as --reference; {text.TWO_FILES}")
    if targets:
        for vocabulary in vocabularies:
            _check_words(vocabulary)
        command.check_stdin(source, *targets)


def _check_words(vocabulary: Vocabulary) -> None:
    if vocabulary.kind == "ids":
        raise InputError("this model has no words for its ids; to read text it needs --src_vocab and --tgt_vocab")


def read_sources(path: str, vocabulary: Vocabulary, args: Namespace) -> Iterator[Sequence[Source]]:
    if neutron.is_h5(path):
        batches = neutron.read_batches(path, [vocabulary])
        yield from chunks(([pair.source] for batch in batches for pair in batch), text.WINDOW)
        return
    command.check_stdin(path)
    text.check_plain(path, args.encoding)
    if Path(path).is_file():  # a fault on the last line should not show only after hours of translating
        for number, line in enumerate(read_lines(path, args.encoding, text.LONGEST_PARAGRAPH), 1):
            if len(line) > text.LONGEST_SENTENCE // 4:  # a character is at most four byte pieces
                encode_sources([line], number, vocabulary, args, path, Skipped())
    skipped = Skipped()
    size = 1 if path == "-" and sys.stdin.isatty() else text.WINDOW
    for index, lines in enumerate(chunks(read_lines(path, args.encoding, text.LONGEST_PARAGRAPH), size)):
        yield encode_sources(lines, index * size + 1, vocabulary, args, path, skipped)
    skipped.report()


def encode_sources(
    lines: Sequence[str], first_number: int, vocabulary: Vocabulary, args: Namespace, path: str, skipped: Skipped
) -> list[Source]:
    _check_words(vocabulary)
    encoded, unknown = vocabulary.encode_and_count(lines)
    sources = []
    for index, (line, ids) in enumerate(zip(lines, encoded, strict=True)):
        place = f"{path}, line {first_number + index}"
        skipped.note(text.unknown_tokens("source", vocabulary), place, unknown.get(index, 0))
        sources.append(paragraphs.encode(line, ids, vocabulary, args, place))
    return sources


def read_pairs(args: Namespace, vocabularies: Sequence[Vocabulary]) -> Iterator[Sequence[Pair]]:
    """The ids of each pair of `--input` and `--reference`, however long."""
    source, targets = args.input or "-", args.reference or []
    if len(targets) > 1:
        raise InputError(f"{args.verb} takes one --reference, not {len(targets)}")
    check_pair_files(source, targets, vocabularies)
    if not targets:
        yield from chunks(itertools.chain.from_iterable(neutron.read_batches(source, vocabularies)), text.WINDOW)
        return
    paths = source, targets[0]
    for path in paths:
        text.check_plain(path, args.encoding)
    if all(Path(path).is_file() for path in paths):
        deque(text.read_parallel(*paths, args.encoding), maxlen=0)  # refuses unequal files before any work
    skipped = Skipped()
    for lines in chunks(text.read_parallel(*paths, args.encoding), text.WINDOW):
        yield text.encode_pairs(lines, vocabularies, paths, skipped)
    skipped.report()


def as_nbest(translations: Sequence[Translation]) -> list[dict[str, Any]]:
    return [{"text": translation, "score": round(score, 6)} for translation, score in translations]
