"""Parallel text: pairing the lines of its files, and encoding them."""

import itertools
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from common.cli.errors import InputError
from common.data.lines import LONGEST_LINE, read_lines
from common.data.skipped import Skipped
from tasks.nmt import columns
from tasks.nmt.columns import Cell, Column
from tasks.nmt.vocabulary import Vocabulary, single_spaced

LINES_IN_MEMORY = 10_000
LONGEST_SENTENCE = 2048  # tokens that the model is given at once
LONGEST_PARAGRAPH = 200_000  # characters, in a line to translate or score
EMPTY_SIDE = "pair(s) with an empty side dropped"
TWO_FILES = "parallel text is a file for each language, line for line, or one TSV, CSV or JSON-lines file with both"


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


@dataclass(frozen=True)
class TextFile:
    """One side of parallel text: a file of lines, or a column of a table. Messages name it by its path."""

    path: str
    encoding: str = "utf-8"
    column: Column = field(default_factory=Column)  # if it is a table

    def __str__(self) -> str:
        return self.path

    @cached_property
    def layout(self) -> str:
        return columns.layout(self.path, self.encoding, self.column)

    @property
    def is_table(self) -> bool:
        return self.layout != "plain"

    def cells(self, longest: int = LONGEST_LINE, skipped: Skipped | None = None) -> Iterator[Cell]:
        """Each sentence, with the line on which it starts. `skipped` counts the lines above a table."""
        if not self.is_table:
            for number, line in enumerate(read_lines(self.path, self.encoding, longest), 1):
                yield Cell(number, line, "")
            return
        if self.layout == "json":
            cells = columns.read_json(self.path, self.encoding, self.column)
        else:
            cells = columns.read_delimited(self.path, self.encoding, self.column, skipped or Skipped())
        for cell in cells:
            if len(cell.text) > longest:
                raise InputError(f"{self.path}, line {cell.line}: longer than the limit of {longest:,} characters")
            yield cell

    def column_name(self) -> str:
        """Of the column that is read; empty for a file of lines."""
        return next((cell.column for cell in self.cells()), "") if self.is_table else ""


def source_file(path: str, args: Namespace) -> TextFile:
    return TextFile(path, args.encoding, _column(args, 0, [args.src_lang, "source", "src"]))


def target_file(path: str, args: Namespace, tag: str | None = None, language: str | None = None) -> TextFile:
    """In a table of several target languages, the `tag` chooses one. `language` stands in for `--tgt_lang`."""
    languages = []
    if language:
        languages = [language]
    elif len(set(args.tgt_lang)) == 1:
        languages = args.tgt_lang
    tag_parts = tag.split("+") if tag else []
    return TextFile(path, args.encoding, _column(args, 1, [*tag_parts, *languages, "target", "tgt"]))


def _column(args: Namespace, side: int, usual_names: list[str]) -> Column:
    """With a number, the usual names still tell a header from a pair."""
    if not args.columns:
        return Column(tuple(dict.fromkeys(usual_names)))
    given = args.columns[side]
    if given.isdecimal() and int(given):
        return Column((given, *usual_names), int(given))
    return Column((given,))


def read_aligned(
    files: Sequence[TextFile], longest: int = LONGEST_LINE, skipped: Skipped | None = None
) -> Iterator[tuple[int, list[str]]]:
    """For each line of the first file, its number, and that line of every file, single-spaced.

    A file may end with more blank lines than another, but only if the text of both ends on the same line.
    """
    if [file.path for file in files].count("-") > 1:
        raise InputError("standard input can be only one of the files")
    lengths = [0 for _ in files]
    text_ends = [0 for _ in files]  # the last line that is not blank
    readers = [files[0].cells(longest, skipped), *(file.cells(longest) for file in files[1:])]
    for count, cells in enumerate(itertools.zip_longest(*readers), 1):
        row = [single_spaced(cell.text) if cell else "" for cell in cells]
        for index, cell in enumerate(cells):
            if cell:
                lengths[index] = count
            if row[index]:
                text_ends[index] = count
        is_in_every_file = None not in cells
        is_blank_in_first = cells[0] is not None and not row[0]
        if is_in_every_file or is_blank_in_first:
            yield cells[0].line, row
    for file, length, text_end in zip(files, lengths, text_ends, strict=True):
        if length != lengths[0] and text_end != text_ends[0]:
            raise InputError(f"{files[0]} has {lengths[0]} lines but {file} has {length}; they must pair line by line")


def read_parallel(files: Sequence[TextFile], skipped: Skipped | None = None) -> Iterator[Line]:
    """Of a source and a target file."""
    for number, (source, target) in read_aligned(files, skipped=skipped):
        yield Line(number, source, target)


def read_filled(files: Sequence[TextFile], skipped: Skipped) -> Iterator[Line]:
    """The lines of a source and a target file that have text on both sides. The others are counted."""
    for line in read_parallel(files, skipped):
        if line.source and line.target:
            yield line
        else:
            skipped.note(EMPTY_SIDE, f"{files[0]}, line {line.number}")


def read_to_score(files: Sequence[TextFile]) -> list[tuple[int, list[str]]]:
    """Sources or translations, each with its references. Every line counts, up to the last that has text."""
    skipped = Skipped()
    rows = list(read_aligned(files, LONGEST_PARAGRAPH, skipped))
    skipped.report()
    while rows and not any(rows[-1][1]):
        rows.pop()
    for index, file in enumerate(files[1:], 1):
        if not any(row[index] for _, row in rows):
            raise InputError(f"{file}: holds no text to score against")
    return rows


def check_sides_differ(lines: Iterable[Line], source: TextFile, target: TextFile) -> None:
    """Refuse a file that is paired with itself or its copy. Real translations end this at their first line."""
    has_text = False
    for line in lines:
        if line.source != line.target:
            return
        if line.source:
            has_text = True
    if has_text:
        raise InputError(f"{source} and {target} hold the same text, and not a text and its translation; {TWO_FILES}")


def tagged(pairs: Iterable[Pair], tag_ids: list[int]) -> list[Pair]:
    return [Pair(tag_ids + source, target) for source, target in pairs]


def check_length(ids: list[int], place: str) -> None:
    if len(ids) > LONGEST_SENTENCE:
        raise InputError(f"{place}: has {len(ids)} tokens in one piece, and the limit is {LONGEST_SENTENCE}; split it")


def unknown_tokens(side: str, vocabulary: Vocabulary) -> str:
    """The reason under which `Skipped` counts the tokens that a vocabulary lacks."""
    treatment = "read as <unk>" if vocabulary.use_unk else "dropped"
    return f"{side} token(s) are unknown, and {treatment}"


def encode_pairs(
    lines: Sequence[Line], vocabularies: Sequence[Vocabulary], files: Sequence[TextFile], skipped: Skipped
) -> list[Pair]:
    """The ids of the lines. Unknown tokens are counted, under the names of their `files`."""
    encoded_sides = []
    for side, vocabulary, file in zip(("source", "target"), vocabularies, files, strict=True):
        encoded, unknown_counts = vocabulary.encode_and_count([getattr(line, side) for line in lines])
        for index, count in unknown_counts.items():
            skipped.note(unknown_tokens(side, vocabulary), f"{file}, line {lines[index].number}", count)
        encoded_sides.append(encoded)
    sources, targets = encoded_sides
    return list(map(Pair, sources, targets))
