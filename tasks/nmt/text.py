"""Parallel text: pairing the lines of its files, and encoding them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common.cli.errors import InputError
from common.data.lines import LONGEST_LINE, read_lines
from common.data.skipped import Skipped
from tasks.nmt.vocabulary import Vocabulary, single_spaced

WINDOW = 10_000  # lines held at once
LONGEST_SENTENCE = 2048  # tokens that the model is given at once
LONGEST_PARAGRAPH = 200_000  # characters, in a line to translate or score
EMPTY_SIDE = "pair(s) with an empty side dropped"
TWO_FILES = "text takes a file for each language, line for line (`cut -f1` and `cut -f2` make them from a TSV)"
LINES_TO_TELL_A_TABLE = 100
_JSON_RECORD = re.compile(r'\[?\{\s*"[^"]*"\s*:.*\}\]?')


class Pair(NamedTuple):
    """Ids, without specials."""

    source: list[int]
    target: list[int]

    def length(self) -> int:
        """The positions it takes in a forward pass."""
        return len(self.source) + len(self.target) + 3


class Line(NamedTuple):
    number: int
    source: str
    target: str


def read_aligned(paths: Sequence[str], encoding: str, longest: int = LONGEST_LINE) -> Iterator[list[str]]:
    """For each line of the first file, that line of every file, single-spaced.

    A file may end with more blank lines than another, but only if the text of both ends on the same line.
    """
    if paths.count("-") > 1:
        raise InputError("standard input can be only one of the files")
    lengths = [0] * len(paths)
    text_ends = [0] * len(paths)
    files = [read_lines(path, encoding, longest) for path in paths]
    for number, lines in enumerate(itertools.zip_longest(*files), 1):
        row = [single_spaced(line or "") for line in lines]
        for index, line in enumerate(lines):
            if line is not None:
                lengths[index] = number
            if row[index]:
                text_ends[index] = number
        if None not in lines or (lines[0] is not None and not row[0]):
            yield row
    for path, length, text_end in zip(paths, lengths, text_ends, strict=True):
        if length != lengths[0] and text_end != text_ends[0]:
            raise InputError(f"{paths[0]} has {lengths[0]} lines but {path} has {length}; they must pair line by line")


def read_parallel(source: str, target: str, encoding: str) -> Iterator[Line]:
    for number, row in enumerate(read_aligned([source, target], encoding), 1):
        yield Line(number, *row)


def read_to_score(paths: Sequence[str], encoding: str) -> list[list[str]]:
    """Sources or translations, each with its references. Every line counts, up to the last that has text."""
    for path in paths:
        check_plain(path, encoding)
    rows = list(read_aligned(paths, encoding, LONGEST_PARAGRAPH))
    while rows and not any(rows[-1]):
        rows.pop()
    for column, path in enumerate(paths[1:], 1):
        if not any(row[column] for row in rows):
            raise InputError(f"{path}: holds no text to score against")
    return rows


def check_plain(path: str, encoding: str) -> None:
    """Refuse a table or JSON lines, whose other fields would pass for words. A pipe cannot be looked into."""
    if not Path(path).is_file():
        return
    filled = filter(None, map(str.strip, read_lines(path, encoding)))
    lines = list(itertools.islice(filled, LINES_TO_TELL_A_TABLE))
    if lines and all(map(_JSON_RECORD.fullmatch, lines)):
        raise InputError(f"{path}: holds JSON lines; give plain text, a sentence a line")
    if len(lines) > 1 and all("\t" in line for line in lines):
        raise InputError(f"{path}: has a tab in every line, as a table does; {TWO_FILES}. Other tabs should be spaces")


def check_sides_differ(lines: Iterable[Line], source: str, target: str) -> None:
    """Refuse a file that is paired with itself or its copy. Real translations end this at their first line."""
    copied = False
    for line in lines:
        if line.source != line.target:
            return
        copied |= bool(line.source)
    if copied:
        raise InputError(f"{source} and {target} hold the same text, and not a text and its translation; {TWO_FILES}")


def drop_empty(lines: Iterable[Line], path: str, skipped: Skipped) -> Iterator[Line]:
    for line in lines:
        if line.source and line.target:
            yield line
        else:
            skipped.note(EMPTY_SIDE, f"{path}, line {line.number}")


def check_length(ids: list[int], place: str) -> None:
    if len(ids) > LONGEST_SENTENCE:
        raise InputError(f"{place}: has {len(ids)} tokens in one piece, and the limit is {LONGEST_SENTENCE}; split it")


def unknown_tokens(side: str, vocabulary: Vocabulary) -> str:
    """The reason under which they are counted."""
    return f"{side} token(s) are unknown, and {'read as <unk>' if vocabulary.use_unk else 'dropped'}"


def encode_pairs(
    lines: Sequence[Line], vocabularies: Sequence[Vocabulary], paths: Sequence[str], skipped: Skipped
) -> list[Pair]:
    sides = []
    for side, vocabulary, path in zip(Pair._fields, vocabularies, paths, strict=True):
        rows, unknown = vocabulary.encode_and_count([getattr(line, side) for line in lines])
        for index, count in unknown.items():
            skipped.note(unknown_tokens(side, vocabulary), f"{path}, line {lines[index].number}", count)
        sides.append(rows)
    return list(map(Pair, *sides))
