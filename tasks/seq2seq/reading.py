"""Files of examples or of inputs: Int2Int's token lines, or plain integers as a table or as JSON. Told by content."""

import contextlib
import csv
import itertools
import json
import math
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from common.cli.errors import InputError
from common.data import held_out
from common.data.json_values import json_values
from common.data.lines import read_lines
from common.data.skipped import Skipped
from common.data.tables import HEAD_LINES, SEPARATORS, Line, Table
from common.logs import log
from tasks.seq2seq import columns, integers
from tasks.seq2seq.columns import Columns
from tasks.seq2seq.encoding import Encoding, Example, Shape, Value, dims_of, flatten, layout_of

FEWEST_DIGITS = 20  # that say something of the base
EXPECTED = "a header, a row of integers, JSON, or tokens with one tab between input and output"
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # a spreadsheet's #DIV/0! or #N/A is no comment
_STRUCTURE = re.compile(r"(^|\s)([+-]|[Vv]\d+)(\s|$)")  # a word that only a token line has


@contextlib.contextmanager
def located(path: str, line: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}, line {line}: {error}") from error


def _lines(path: str, text_encoding: str) -> Iterator[Line]:
    """Comments and a spreadsheet's empty rows come as blank lines. A JSON list gives a line for each of its items."""
    numbered = enumerate(read_lines(path, text_encoding, any_end=True), 1)
    begun = False
    for number, line in numbered:
        if not begun and "".join(line[:200].split())[:2] in ("[", "[{"):
            rest = itertools.chain([""] * (number - 1), [line], (more for _, more in numbered))
            for start, value in json_values(rest, path):
                yield from ((start, json.dumps(item)) for item in (value if isinstance(value, list) else [value]))
            return
        is_blank = not line.strip(',;" \t') or line.isspace() or _COMMENT.match(line)
        begun = begun or not is_blank
        yield number, "" if is_blank else line


def _is_text(line: str) -> bool:
    """A title or a header, and no start of data."""
    first_word, _, rest = line.strip().lstrip('"').partition(" ")
    if _STRUCTURE.fullmatch(first_word):  # V2 starts a line of tokens, but R calls its columns V1, V2, ...
        return first_word[0].isalpha() and rest[:1].isalpha() and "\t" not in rest and "+" not in rest
    if "\t" in rest and " + " in line:  # tokens, of which the first is unknown
        return False
    return first_word[:1].isalpha() or first_word.startswith((",", ";", "_")) or line.startswith("\t0\t1")


def _is_numbered(cells: list[str]) -> bool:
    return cells == list(map(str, range(len(cells))))


def _is_header(cells: list[str]) -> bool:
    """Names, or the column numbers that pandas writes after its unnamed index."""
    if not cells[0] and _is_numbered(cells[1:]):
        return True
    return any(cell.lstrip("_")[:1].isalpha() for cell in cells) and not any(map(integers.looks_numeric, cells))


def _is_record(cells: list[str]) -> bool:
    """Mostly numbers: a column that is not used may hold text."""
    return sum(map(integers.looks_numeric, cells)) > sum(cell[:1].isalpha() for cell in cells)


def _table(lines: Iterable[Line], path: str, skipped: Skipped, fewest_names: int) -> Table:
    def is_header(cells: list[str]) -> bool:
        return len(cells) >= fewest_names and _is_header(cells)

    return Table(lines, path, is_header, _is_record, EXPECTED, skipped, SEPARATORS + " ", ragged=True)


def _mark_arrays(cells: list[str], shapes: list[Shape]) -> list[str]:
    """In a row with one cell for each side, the commas of an array's cell stand between its numbers."""
    if len(cells) != len(shapes):
        return cells
    return [integers.as_list(cell) if shape.dims else cell for cell, shape in zip(cells, shapes, strict=True)]


def _without_count(line: str) -> str:
    count, bar, rest = line.partition("|")
    return rest if bar and count.strip().isdecimal() else line


def _is_json(line: str) -> bool:
    """A table's row may start with a list too."""
    line = line.strip()
    if line.startswith("[") and line.endswith("]"):
        with contextlib.suppress(InputError):
            return bool(integers.parse_json(line))
    return line.startswith("{")


def encode_input(value: Value, encoding: Encoding, n_inputs: int | None) -> list[int]:
    if n_inputs and (count := math.prod(dims_of(value))) != n_inputs:
        raise InputError(
            f"has {count} input number(s), not {n_inputs}; under a header --input_columns picks them, "
            "and --n_inputs 0 takes any number"
        )
    return encoding.encode(value, encoding.source)


def _refuse_named_columns(path: str, args: Namespace) -> None:
    for flag in args.typed.intersection(columns.FLAGS):
        raise InputError(f"{path}: is no table with a header, so --{flag} names nothing in it")


class ExampleFile:
    """Iterating gives (line number, example). `skipped` counts the lines that hold none.

    `named_here`: the flags that name columns are meant for this file. `first_format` is that of the run whose own file
    this is: a run of format 1 goes on with the examples that it had.
    """

    def __init__(
        self, path: str, encoding: Encoding, args: Namespace, named_here: bool = True, first_format: int = 2
    ) -> None:
        self.path = path
        self.encoding = encoding
        self.skipped = Skipped()
        self.columns: Columns | None = None
        self.n_inputs: int | None = args.n_inputs
        self.skips_torn_lines = False  # token lines without their tab
        self._split: str | None = None
        lines = (line for line in _lines(path, args.encoding) if line[1])
        head = list(itertools.islice(lines, HEAD_LINES))
        self._lines = itertools.chain(head, lines)
        self._headings = {text for _, text in itertools.takewhile(lambda line: _is_text(line[1]), head)}
        self._token_head = list(filter(None, (self._token_sides(text) for _, text in head)))
        self._rows: Iterator[tuple[int, list[str]]] | None = None
        if head and not self._token_head and not _is_json(head[0][1]):
            self._open_table(args, named_here, first_format)
        if named_here and not self.columns:
            _refuse_named_columns(path, args)

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        if self._rows is not None:
            for number, cells in self._rows:
                with located(self.path, number):
                    source, target = (list(itertools.chain(*side)) for side in self._row(cells))
                    example = self._encode(source, target)
                yield number, example
            return
        foreign = [self._is_foreign(side) for side in (0, 1)]
        for number, line in self._lines:
            if line in self._headings:  # files that were joined repeat them
                continue
            if self._token_head and self.skips_torn_lines and line.strip().count("\t") != 1:
                self.skipped.note("line(s) without one tab were skipped", f"{self.path}, line {number}")
                continue
            with located(self.path, number):
                example = self._token_line(line, foreign) if self._token_head else self._json_line(line)
            yield number, example

    # Tokens

    @property
    def layouts(self) -> tuple[str, str] | None:
        """Those of the first line's input and output, if this is a file of tokens."""
        return (layout_of(self._token_head[0][0]), layout_of(self._token_head[0][1])) if self._token_head else None

    def largest_digit(self) -> int | None:
        """Among the later digits of the first lines' numbers, which fill their base. None if those are too few."""
        numbers = (side for sides in self._token_head for side in sides if layout_of(side) in ("sized", "signed"))
        pairs = (pair for side in numbers for pair in itertools.pairwise(side))
        digits = [int(word[:9]) for before, word in pairs if before.isdecimal() and word.isdecimal()]
        return max(digits) if len(digits) >= FEWEST_DIGITS else None

    def _token_sides(self, line: str) -> list[list[str]] | None:
        """Its words, if this line shows that the file is of tokens: an integer output always has a sign."""
        sides = [side.split() for side in _without_count(line).strip().split("\t")]
        if len(sides) != 2 or not all(sides) or line in self._headings or any(mark in line for mark in ",;[{"):
            return None
        return sides if self.encoding.target.kind != "int" or _STRUCTURE.search(line) else None

    def _is_foreign(self, side: int) -> bool:
        """Whether the file's inputs (0) or outputs (1) are in another layout than the model's."""
        shape = (self.encoding.source, self.encoding.target)[side]
        return shape.kind not in ("range", "none") and all(
            layout_of(sides[side]) != shape.layout for sides in self._token_head
        )

    def _token_line(self, line: str, foreign: list[bool]) -> Example:
        encoding = self.encoding
        sides = _without_count(line).strip().split("\t")
        if len(sides) != 2 or not sides[0].strip():
            raise InputError("a line of tokens needs exactly one tab, between its input and its output")
        source, target = (encoding.ids(side.split()) for side in sides)
        source = encoding.zero_filled(source)
        if foreign[0]:
            source = encoding.in_layout(source, encoding.source)
        if foreign[1]:
            target = encoding.in_layout(target, encoding.target)
        if encoding.target.kind != "any" and encoding.answer(target) is None:
            raise InputError(f"the output {sides[1][:40]!r} is no {encoding.target}; see --data_types")
        return Example(encoding.with_task(source), target)

    # Plain integers

    def _encode(self, source: Value, target: Value) -> Example:
        encoding = self.encoding
        source_ids = encoding.with_task(encode_input(source, encoding, self.n_inputs))
        return Example(source_ids, encoding.encode(target, encoding.target))

    def _json_line(self, line: str) -> Example:
        record = integers.parse_json(line)
        has_input = self.encoding.source.kind != "none"
        if isinstance(record, dict):
            self._check_split(record.values())
            source = integers.in_field(record, "input") if has_input or "input" in map(str.lower, record) else []
            return self._encode(source, integers.in_field(record, "output"))
        items = integers.in_json(record if isinstance(record, list) else [record])
        if not has_input and not (len(items) == 2 and items[0] == []):
            return self._encode([], items)
        is_list = [isinstance(item, list) for item in items]
        if not any(is_list):
            source, target = columns.split_row([[item] for item in items], self.encoding)
            self._settle_n_inputs([[number] for number in source])
            return self._encode(source, target)
        if len(items) == 2:
            return self._encode(*items)
        if len(items) > 2 and not any(is_list[1:]):
            return self._encode(items[0], items[1:])
        if len(items) > 2 and not any(is_list[:-1]):
            return self._encode(items[:-1], items[-1])
        raise InputError("expected [input, output]")

    def _open_table(self, args: Namespace, named_here: bool, first_format: int) -> None:
        has_input = self.encoding.source.kind != "none"
        fewest_names = 2 if has_input else 1
        table = _table(self._lines, self.path, self.skipped, fewest_names)
        header = table.header
        rows = iter(table)
        first = next(rows, None)
        if first and not header and len(first.cells) > 2 and _is_numbered(first.cells) and first_format > 1:
            if args.numbered_header is None:
                raise InputError(
                    f"{self.path}, line {first.line}: could be an example or the columns' numbers; "
                    "give --numbered_header true if it is a header, and else false"
                )
            if args.numbered_header:
                header = first.cells
                rows = (row for row in rows if row.cells != header)
                first = next(rows, None)
        if not first:
            self._rows = iter(())
            return

        def with_lists(cells: list[str]) -> list[str]:
            if first_format == 1:  # every comma stood between numbers
                return list(map(integers.as_list, cells))
            if table.separator == ",":  # a spreadsheet quotes its 1,200
                return cells
            return _mark_arrays(cells, [self.encoding.source, self.encoding.target])

        self._rows = ((number, with_lists(cells)) for number, cells in itertools.chain([first], rows))
        first_row = with_lists(first.cells)
        with located(self.path, first.line):
            if first_format == 1 and header and header[0] and len(integers.whole_lists(first_row)) != len(header):
                header = None  # one that did not fit the rows was passed over
            if header:
                keep_ids = first_format == 1 or len(header) == fewest_names
                self.columns = Columns(header, args, named_here, keep_ids, has_input)
                self.columns.settle_outputs(self.columns.cells(first_row), self.encoding)
                log.info("%s: its columns are taken as %s", self.path, self.columns.describe(with_output=True))
            self._settle_n_inputs(self._row(first_row)[0])

    def _row(self, row: list[str]) -> tuple[list[list[int]], list[list[int]]]:
        """The numbers of each cell of the input, and of the output."""
        if self.columns:
            cells = self.columns.cells(row)
            self._check_split(cells[place] for place in self.columns.unused)
            return self.columns.numbers(cells, self.columns.inputs), self.columns.numbers(cells, self.columns.outputs)
        numbers = integers.in_row(row)
        source, target = columns.split_row(numbers, self.encoding)
        is_flat = all(len(cell) == 1 for cell in numbers)
        return [[number] for number in source] if is_flat else [source], [target]

    def _settle_n_inputs(self, cells: list[list[int]]) -> None:
        """With a column for each number, a row of another width is a fault, even if the type takes any length."""
        if self.n_inputs is None and self.encoding.source.kind == "any" and all(len(cell) == 1 for cell in cells):
            self.n_inputs = len(cells)

    def _check_split(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, str) and (split := held_out.SPLITS.get(value.strip().lower())):
                self._split = self._split or split
                if split != self._split:
                    raise InputError(
                        f"is marked as {split} data, and earlier lines as {self._split} data; "
                        "put each set in a file of its own, for --train_data and --eval_data"
                    )


def _is_tokens(line: str, encoding: Encoding) -> bool:
    line = _without_count(line).strip()
    if encoding.source.layout == "bare" and line.count("\t") < 2 and not any(mark in line for mark in ",;|"):
        return True
    return bool(_STRUCTURE.search(line.partition("\t")[0]))


def parse_input(line: str, encoding: Encoding, n_inputs: int | None = None) -> list[int]:
    """The ids of one input: plain integers in any usual form, or tokens, which may be followed by a tab and more."""
    line = line.strip()
    if line.startswith("{"):
        return encode_input(integers.in_field(integers.parse_json(line), "input"), encoding, n_inputs)
    if line.startswith("["):
        return encode_input(integers.in_json(integers.parse_json(line)), encoding, n_inputs)
    if _is_tokens(line, encoding):
        words = _without_count(line).strip().partition("\t")[0].split()
        if not words:
            raise InputError("has no input")
        if encoding.source.layout != "bare" and words[0][0].isdigit():
            raise InputError("mixes plain integers and tokens; a sign goes against its number, or before each one")
        ids = encoding.zero_filled(encoding.ids(words))
        is_foreign = {layout_of(words), encoding.source.layout} == {"sized", "signed"}
        return encoding.in_layout(ids, encoding.source) if is_foreign else ids
    separator = next((separator for separator in SEPARATORS if separator in line), ",")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise InputError(f"not a valid row ({error})") from error
    return encode_input(flatten(integers.in_row(cells)), encoding, n_inputs)


def read_inputs(
    path: str, encoding: Encoding, args: Namespace, quiet: bool = False
) -> Iterator[tuple[int, list[int] | None]]:
    """(line number, ids), with None for a line that is blank, a comment or a header: results stay line for line."""
    lines = _lines(path, args.encoding)
    heading = list[Line]()
    text_lines = 0
    is_plain = True
    for number, text in lines:  # no further than the first input, which may come from a keyboard
        if text and (text_lines == HEAD_LINES or not _is_text(text)):
            lines = itertools.chain([(number, text)], lines)
            is_plain = not (text.lstrip().startswith("{") or _is_tokens(text, encoding))
            break
        heading.append((number, text))
        text_lines += bool(text)
    if text_lines and is_plain:
        yield from _table_inputs(itertools.chain(heading, lines), path, encoding, args, quiet)
        return
    _refuse_named_columns(path, args)
    yield from ((number, None) for number, _ in heading)
    for number, text in lines:
        with located(path, number):
            ids = parse_input(text, encoding, args.n_inputs) if text else None
        yield number, ids


def _table_inputs(
    lines: Iterable[Line], path: str, encoding: Encoding, args: Namespace, quiet: bool
) -> Iterator[tuple[int, list[int] | None]]:
    last_line = answered = 0

    def filled() -> Iterator[Line]:
        nonlocal last_line
        for last_line, text in lines:
            yield from [(last_line, text)] if text else []

    table = _table(filled(), path, Skipped(), fewest_names=1)
    chosen = None
    for number, row in table:
        with located(path, number):
            if table.header and not chosen:
                chosen = Columns(table.header, args, named_here=True, keep_ids=len(table.header) == 1)
                if not quiet:
                    log.info("%s: its columns are taken as %s", path, chosen.describe(with_output=False))
            cells = _mark_arrays(row, [encoding.source])
            numbers = chosen.numbers(chosen.cells(cells), chosen.inputs) if chosen else integers.in_row(cells)
            ids = encode_input(flatten(numbers), encoding, args.n_inputs)
        yield from ((blank, None) for blank in range(answered + 1, number))
        yield number, ids
        answered = number
    yield from ((blank, None) for blank in range(answered + 1, last_line + 1))
