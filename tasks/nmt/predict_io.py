"""The inputs and outputs of `predict`, `rank` and `prune`, in chunks: text or Neutron data, with no line dropped."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common.batches import chunks
from common.cli import command
from common.cli.errors import InputError
from common.data.lines import read_lines
from common.data.skipped import Skipped
from tasks.nmt import paragraphs, text
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.paragraphs import Source, Translation
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import Vocabulary

MOST_TOKENS_A_CHARACTER = 4  # as bytes


def read_sources(path: str, vocabulary: Vocabulary, args: Namespace) -> Iterator[Sequence[Source]]:
    """The lines to translate. From a terminal, each is a chunk of its own, so that it is answered at once."""
    if neutron_files.is_h5(path):
        sources = ([pair.source] for pair in neutron_files.read_pairs(path, [vocabulary]))
        yield from chunks(sources, text.LINES_IN_MEMORY)
        return
    command.check_stdin(path)
    text.check_plain(path, args.encoding)
    if Path(path).is_file():
        _check_long_lines(path, vocabulary, args)

    skipped = Skipped()
    is_interactive = path == "-" and sys.stdin.isatty()
    chunk_size = 1 if is_interactive else text.LINES_IN_MEMORY
    first_number = 1
    for lines in chunks(read_lines(path, args.encoding, text.LONGEST_PARAGRAPH), chunk_size):
        yield encode_sources(lines, vocabulary, args, path, first_number, skipped)
        first_number += len(lines)
    skipped.report()


def _check_long_lines(path: str, vocabulary: Vocabulary, args: Namespace) -> None:
    """A fault on the last line should not show only after hours of translating."""
    for number, line in enumerate(read_lines(path, args.encoding, text.LONGEST_PARAGRAPH), 1):
        if len(line) * MOST_TOKENS_A_CHARACTER > text.LONGEST_SENTENCE:
            encode_sources([line], vocabulary, args, path, number)


def encode_sources(
    lines: Sequence[str],
    vocabulary: Vocabulary,
    args: Namespace,
    origin: str,
    first_number: int = 1,
    skipped: Skipped | None = None,
) -> list[Source]:
    """The sentences of each line. Messages name the lines by `origin` and number; `skipped` counts unknown tokens."""
    _check_has_words(vocabulary)
    encoded, unknown_counts = vocabulary.encode_and_count(lines)
    sources = []
    for index, (line, ids) in enumerate(zip(lines, encoded, strict=True)):
        place = f"{origin}, line {first_number + index}"
        if skipped is not None:
            skipped.note(text.unknown_tokens("source", vocabulary), place, unknown_counts.get(index, 0))
        sources.append(paragraphs.encode(line, ids, vocabulary, args, place))
    return sources


def read_pairs(args: Namespace, vocabularies: Sequence[Vocabulary]) -> Iterator[Sequence[Pair]]:
    """The ids of each pair of `--input` and `--reference`, however long."""
    source = args.input or "-"
    references = args.reference or []
    if len(references) > 1:
        raise InputError(f"{args.verb} takes one --reference, not {len(references)}")
    check_pair_files(source, references, vocabularies)
    if not references:
        yield from chunks(neutron_files.read_pairs(source, vocabularies), text.LINES_IN_MEMORY)
        return

    (target,) = references
    text.check_plain(source, args.encoding)
    text.check_plain(target, args.encoding)
    if Path(source).is_file() and Path(target).is_file():
        for _ in text.read_parallel(source, target, args.encoding):  # which refuses unequal files, before any work
            pass
    skipped = Skipped()
    for lines in chunks(text.read_parallel(source, target, args.encoding), text.LINES_IN_MEMORY):
        yield text.encode_pairs(lines, vocabularies, [source, target], skipped)
    skipped.report()


def check_pair_files(source: str, references: Sequence[str], vocabularies: Sequence[Vocabulary]) -> None:
    """Pairs are Neutron data alone, or text with its references."""
    if neutron_files.is_h5(source):
        if references:
            raise InputError(f"{source}: holds its own targets; leave out --reference")
        return
    if not references:
        raise InputError(f"{source}: needs its translations as --reference; {text.TWO_FILES}")
    for vocabulary in vocabularies:
        _check_has_words(vocabulary)
    command.check_stdin(source, *references)


def _check_has_words(vocabulary: Vocabulary) -> None:
    if vocabulary.kind == "ids":
        raise InputError("this model has no words for its ids; to read text it needs --src_vocab and --tgt_vocab")


def as_nbest(translations: Sequence[Translation]) -> list[dict[str, Any]]:
    """What `--nbest` gives for one line."""
    return [{"text": translation, "score": round(score, 6)} for translation, score in translations]
