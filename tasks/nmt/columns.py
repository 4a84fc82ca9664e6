"""One language of a table of parallel text: a column of a TSV or CSV file, or a field of JSON records."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import InputError
from common.data.json_values import json_values
from common.data.lines import COMPRESSED, read_lines
from common.data.skipped import Skipped
from common.data.tables import HEAD_LINES, SEPARATORS, Table

DELIMITED = "tsv", "csv"
JSON = "jsonl", "ndjson", "json"
EXTENSIONS = *DELIMITED, *JSON
ADVICE = (
    "name the languages' columns with --src_lang and --tgt_lang, or with --columns; without a header, --columns 1 2"
)
_JSON_RECORD = re.compile(r'\[?\{\s*"[^"]*"\s*:.*\}\]?')


class Column(NamedTuple):
    """The first of `names` that a header has, in any letter case; or else the column of this `number`, from 1."""

    names: tuple[str, ...] = ()
    number: int | None = None

    def among(self, header: Sequence[str]) -> str | None:
        spellings = {cell.strip().casefold(): cell for cell in header}
        return next((spellings[name.casefold()] for name in self.names if name.casefold() in spellings), None)


class Cell(NamedTuple):
    line: int
    text: str
    column: str  # its name or number


def extension(path: str | Path) -> str:
    """`de`, of `train.de` and of `train.de.gz`."""
    path = Path(path)
    if path.suffix in COMPRESSED:
        path = path.with_suffix("")
    return path.suffix.removeprefix(".")


def layout(path: str, encoding: str, column: Column) -> str:
    """`json`, `delimited` or `plain`, by the file's name and first lines. A pipe cannot be looked into."""
    if not Path(path).is_file():
        return "plain"
    filled_lines = (line.strip(" ") for line in read_lines(path, encoding) if line.strip())
    lines = list(itertools.islice(filled_lines, HEAD_LINES))
    kind = extension(path).lower()
    if not lines:
        return "plain"
    if all(map(_JSON_RECORD.fullmatch, lines)) or (kind in JSON and any(line[0] in "{[" for line in lines)):
        return "json"
    if len(lines) > 1 and all("\t" in line.strip() for line in lines):
        return "delimited"

    rows = [[cell.strip('" ') for cell in re.split(f"[{SEPARATORS}]", line)] for line in lines]
    has_header = any(map(column.among, rows))
    has_separators = sum(len(row) > 1 for row in rows) > len(rows) / 2
    has_tabs = sum("\t" in line for line in lines) > len(lines) / 2
    if (kind in DELIMITED and (has_header or has_separators)) or (has_header and has_tabs):
        return "delimited"
    return "plain"


def read_delimited(path: str, encoding: str, column: Column, skipped: Skipped) -> Iterator[Cell]:
    def is_header(cells: list[str]) -> bool:
        return bool(column.among(cells))

    expected = f"a header with the column {' or '.join(column.names)}; {ADVICE}"
    lines = enumerate(read_lines(path, encoding, any_end=True), 1)
    table = Table(lines, path, is_header, lambda cells: len(cells) > 1, expected, skipped, has_prose=True)
    header = table.header or []
    name = str(column.number) if column.number else column.among(header)
    for line, cells in table:
        if name is None:
            raise InputError(f"{path}, line {line}: expected {expected}")
        if column.number and column.number > len(cells):
            raise InputError(f"{path}, line {line}: has {len(cells)} columns, and --columns asks for {column.number}")
        if not column.number and [cell.casefold() for cell in header].count(name.casefold()) > 1:
            raise InputError(f"{path}, line {line}: two columns are named {name}; give their numbers as --columns")
        index = column.number - 1 if column.number else header.index(name)
        yield Cell(line, cells[index], name)


def read_json(path: str, encoding: str, column: Column) -> Iterator[Cell]:
    """JSON lines or one list. A record holds the languages itself, or under `translation` as on Hugging Face."""
    for line, value in json_values(read_lines(path, encoding), path):
        for record in value if isinstance(value, list) else [value]:
            fields = _fields(record, f"{path}, line {line}")
            name = column.among(list(fields))
            if name is None:
                raise InputError(
                    f"{path}, line {line}: these JSON lines have no field {' or '.join(column.names)}, but "
                    f"{', '.join(list(fields)[:20])}; name the fields with --src_lang and --tgt_lang, or --columns"
                )
            if not isinstance(fields[name], str | None):
                raise InputError(f"{path}, line {line}: the field {name} is not text")
            column = Column((name,))  # for all the records
            yield Cell(line, fields[name] or "", name)


def _fields(record: Any, place: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError(f"{place}: expected a JSON object with a field for each language")
    for name, value in record.items():
        if name.casefold() == "translation" and isinstance(value, dict):
            return value
    return record
