"""Delimited tables, read strictly and written safely. Callers say only what a header and a record look like."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import InputError
from common.data.skipped import Skipped

SEPARATORS = "\t;|,"  # where two fit, the one that text is less likely to hold wins
HEAD_LINES = 50  # the table must begin within these
Line = tuple[int, str]  # its number, and its text
Test = Callable[[list[str]], bool]


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped


class Table:
    """Iterating gives the records, each with as many cells as the `header`, or as the first if there is none.

    Give it `enumerate(read_lines(path, encoding, any_end=True), 1)`. `is_header` and `is_record` judge a line's cells:
    they find the separator and the start, and so need only tell the table from a title. `expected` describes both, for
    the message if neither is found. A `ragged` table's records may differ in length. In one that `has_prose`, a
    sentence between tabs keeps its own quotation marks.
    """

    def __init__(
        self,
        lines: Iterable[Line],
        path: str | Path,
        is_header: Test,
        is_record: Test,
        expected: str,
        skipped: Skipped,
        separators: str = SEPARATORS,
        ragged: bool = False,
        has_prose: bool = False,
    ) -> None:
        self.path, self.skipped, self._is_record, self._ragged = path, skipped, is_record, ragged
        self._lines = iter(lines)
        self._ahead = deque(itertools.islice(self._lines, HEAD_LINES))
        self.header: list[str] | None = None
        self.separator = separators[0]
        if self._ahead and (hint := re.fullmatch(r'"?sep=(.)"?[,;]*', self._ahead[0][1])):  # as Excel reads it
            separators = hint[1]
            self._ahead.popleft()
        self._quotes_all = all(text.startswith('"') for _, text in self._ahead if text.strip())
        self._has_prose = has_prose
        self._find_start(is_header, expected, separators)

    def _find_start(self, is_header: Test, expected: str, separators: str) -> None:
        """The header is the last that comes before any record; only it may have a title above it."""
        filled = [line for line in self._ahead if line[1].strip(f' "{separators}')]
        headers: list[tuple[Line, str]] = []
        record = None
        for line in filled:
            if separator := _fitting_separator(line[1], is_header, separators):
                headers.append((line, separator))
            elif separator := _fitting_separator(line[1], self._is_record, separators):
                record = line, separator
                break
        if headers:
            (_, text), self.separator = headers[-1 if record else 0]
            start = next(number for number, other in filled if other == text)
            self.header = _trimmed(_cells(text, self.separator))
            while (line := self._ahead.popleft())[0] < start:
                if line in filled:
                    self.skipped.note("line(s) above a table's header were skipped", f"{self.path}, line {line[0]}")
        elif record and record[0] == filled[0]:
            self.separator = record[1]
        elif filled:
            raise InputError(f"{self.path}, line {filled[0][0]}: expected {expected}")

    def __iter__(self) -> Iterator[Row]:
        width = len(self.header or ())
        while row := self._next_row():
            filled = _trimmed(row.cells)
            if not filled or filled == self.header:  # files that were joined repeat it
                continue
            width = width or len(filled)
            if self._ragged:
                yield Row(row.line, filled)
            elif len(filled) <= width <= len(row.cells):
                yield Row(row.line, row.cells[:width])
            else:
                fields = len(filled) if len(filled) > width else len(row.cells)
                advice = f"; quote text that holds a {self.separator!r}" if fields > width else ""
                raise InputError(f"{self.path}, line {row.line}: has {fields} field(s), not {width}{advice}")

    def _next_row(self) -> Row | None:
        taken: list[Line] = []

        def feed() -> Iterator[str]:
            while line := self._ahead.popleft() if self._ahead else next(self._lines, None):
                taken.append(line)
                text = line[1].rstrip(" ")  # spaces after a closing quotation mark are no fault
                yield (text if text.endswith('"') else line[1]) + "\n"

        try:
            cells = next(csv.reader(feed(), delimiter=self.separator, skipinitialspace=True, strict=True), None)
            if any(self._could_be_a_row(text) for _, text in taken[1:]) and self._may_be_unquoted(taken[0]):
                raise csv.Error("it takes in the rows below")
        except csv.Error as error:
            number, text = taken[0]
            if self.separator != "\t" or '"' not in text:
                cause = "a quotation mark is not closed at the end of its field" if '"' in text else "not a valid row"
                raise InputError(f"{self.path}, line {number}: {cause} ({error})") from error
            self._ahead.extendleft(reversed(taken[1:]))
            return _between_tabs(taken[0])  # most programs that write tabs never quote
        if cells is None:
            return None
        if self._has_prose and self.separator == "\t" and len(taken) == 1 and not self._needed_quotes(cells, taken[0]):
            return _between_tabs(taken[0])
        return Row(taken[0][0], [cell.strip() for cell in cells])

    def _needed_quotes(self, cells: list[str], line: Line) -> bool:
        """Whether the quotation marks around these cells are a writing program's."""
        holds_tab = len(cells) < line[1].count("\t") + 1 and len(cells) >= len(self.header or "ab")
        return self._quotes_all or holds_tab or '""' in line[1]

    def _may_be_unquoted(self, line: Line) -> bool:
        """Prose between commas must come from a program that quotes; so must a line with too few cells."""
        return not self._has_prose or (self.separator == "\t" and self._could_be_a_row(line[1]))

    def _could_be_a_row(self, text: str) -> bool:
        """A line inside a quoted field. Two stray quotation marks make a valid field of all that lies between."""
        cells = [cell.strip() for cell in text.split(self.separator)]
        return len(cells) >= len(self.header or "ab") and self._is_record(_trimmed(cells))


def _between_tabs(line: Line) -> Row:
    number, text = line
    return Row(number, [cell.strip() for cell in text.split("\t")])


def _fitting_separator(text: str, fits: Test, separators: str) -> str | None:
    """One that cuts the line into cells that fit. A line of one cell fits any."""
    cuts = {separator: _cells(text, separator) for separator in separators}
    cutting = [separator for separator in separators if len(cuts[separator]) > 1] or [separators[0]]
    return next(
        (separator for separator in cutting if _trimmed(cuts[separator]) and fits(_trimmed(cuts[separator]))), None
    )


def _cells(text: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet leaves at the end."""
    return cells[: max((at for at, cell in enumerate(cells, 1) if cell), default=0)]


def as_line(cells: Sequence[Any], separator: str = ",") -> str:
    """A row for a spreadsheet. Text that it would take for a formula gets the apostrophe that keeps it text."""
    guarded = [f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell for cell in cells]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerow(guarded)
    return buffer.getvalue().removesuffix("\r\n")


def as_written(cell: str) -> str:
    """The text that `as_line` was given."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(text: str) -> bool:
    return bool(re.match(r"'*\s*[-=+@]|'*[\t\r]", text)) and not re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", text)
