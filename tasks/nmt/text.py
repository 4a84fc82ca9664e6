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

LINES_IN_MEMORY = 10_000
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
        """The positions that it takes in a forward pass, with the source's <sos> and <eos> and the target's <sos>."""
        return len(self.source) + len(self.target) + 3


class Line(NamedTuple):
    """The same line of two files, as text."""

    number: int
    source: str
    target: str


def read_aligned(paths: Sequence[str], encoding: str, longest: int = LONGEST_LINE) -> Iterator[list[str]]:
    """For each line of the first file, that line of every file, single-spaced.

    A file may end with more blank lines than another, but only if the text of both ends on the same line.
    """
    if paths.count("-") > 1:
        raise InputError("standard input can be only one of the files")
    lengths = [0 for _ in paths]
    text_ends = [0 for _ in paths]  # the last line that is not blank
    files = [read_lines(path, encoding, longest) for path in paths]
    for number, lines in enumerate(itertools.zip_longest(*files), 1):
        row = [single_spaced(line or "") for line in lines]
        for index, line in enumerate(lines):
            if line is not None:
                lengths[index] = number
            if row[index]:
                text_ends[index] = number
        is_in_every_file = None not in lines
        is_blank_in_first = lines[0] is not None and not row[0]
        if is_in_every_file or is_blank_in_first:
            yield row
    for path, length, text_end in zip(paths, lengths, text_ends, strict=True):
        if length != lengths[0] and text_end != text_ends[0]:
            raise InputError(f"{paths[0]} has {lengths[0]} lines but {path} has {length}; they must pair line by line")


def read_parallel(source: str, target: str, encoding: str) -> Iterator[Line]:
    for number, row in enumerate(read_aligned([source, target], encoding), 1):
        yield Line(number, *row)


def read_filled(paths: Sequence[str], encoding: str, skipped: Skipped) -> Iterator[Line]:
    """The lines of a source and a target file that have text on both sides. The others are counted."""
    source, target = paths
    for line in read_parallel(source, target, encoding):
        if line.source and line.target:
            yield line
        else:
            skipped.note(EMPTY_SIDE, f"{source}, line {line.number}")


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
    filled_lines = (line.strip() for line in read_lines(path, encoding) if line.strip())
    lines = list(itertools.islice(filled_lines, LINES_TO_TELL_A_TABLE))
    if lines and all(map(_JSON_RECORD.fullmatch, lines)):
        raise InputError(f"{path}: holds JSON lines; give plain text, a sentence a line")
    if len(lines) > 1 and all("\t" in line for line in lines):
        raise InputError(f"{path}: has a tab in every line, as a table does; {TWO_FILES}. Other tabs should be spaces")


def check_sides_differ(lines: Iterable[Line], source: str, target: str) -> None:
    """Refuse a file that is paired with itself or its copy. Real translations end this at their first line."""
    has_text = False
    for line in lines:
        if line.source != line.target:
            return
        if line.source:
            has_text = True
    if has_text:
        raise InputError(f"{source} and {target} hold the same text, and not a text and its translation; {TWO_FILES}")


def check_length(ids: list[int], place: str) -> None:
    if len(ids) > LONGEST_SENTENCE:
        raise InputError(f"{place}: has {len(ids)} tokens in one piece, and the limit is {LONGEST_SENTENCE}; split it")


def unknown_tokens(side: str, vocabulary: Vocabulary) -> str:
    """The reason under which `Skipped` counts the tokens that a vocabulary lacks."""
    treatment = "read as <unk>" if vocabulary.use_unk else "dropped"
    return f"{side} token(s) are unknown, and {treatment}"


def encode_pairs(
    lines: Sequence[Line], vocabularies: Sequence[Vocabulary], paths: Sequence[str], skipped: Skipped
) -> list[Pair]:
    """The ids of the lines. Unknown tokens are counted, under the `paths` of their files."""
    encoded_sides = []
    for side, vocabulary, path in zip(("source", "target"), vocabularies, paths, strict=True):
        encoded, unknown_counts = vocabulary.encode_and_count([getattr(line, side) for line in lines])
        for index, count in unknown_counts.items():
            skipped.note(unknown_tokens(side, vocabulary), f"{path}, line {lines[index].number}", count)
        encoded_sides.append(encoded)
    sources, targets = encoded_sides
    return list(map(Pair, sources, targets))
