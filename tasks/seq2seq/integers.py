"""Plain integers in the cells of a table and in JSON. Each is read exactly, or refused."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from common.cli.errors import InputError
from tasks.seq2seq.encoding import MOST_DIMENSIONS, Value

MOST_DIGITS = 30_000  # above what the longest sequence holds in the largest base
FLOAT_DIGITS = 15  # a longer number may have been rounded on its way through a float
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]{1,4})?")
_WRAPPING = str.maketrans("[]()\"'\t", " " * 7)


def integer(text: str) -> int:
    """`12`, `12.0` and `1.2E+01` show every digit. `1.23457E+11` does not."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if len(text) > MOST_DIGITS:
        raise InputError(f"an integer has more than the limit of {MOST_DIGITS:,} digits")
    match = _NUMBER.fullmatch(text)
    number = Decimal(text if match else 0)  # `int` has a lower limit on digits
    if not match or number != number.to_integral():
        raise InputError(f"{text[:40]!r} is not an integer")
    hides_digits = int(number.as_tuple().exponent) > 0
    if match.lastindex and (hides_digits or number.adjusted() >= FLOAT_DIGITS):
        raise InputError(f"{text[:40]!r} is not an integer in full, and may have been rounded; write all its digits")
    return int(number)


def looks_numeric(cell: str) -> bool:
    """Enough to tell a row from a title or a header; `in_cell` names what is wrong with it."""
    return not cell.strip("0123456789+-\N{MINUS SIGN}.,eE[]()\"' \t") and any(map(str.isdigit, cell))


def whole_lists(cells: Sequence[str]) -> Sequence[str]:
    """The cells, with a list that was not quoted, as in `[12, 18],6`, put together again."""
    if set("".join(cells)).isdisjoint("[](),"):
        return cells
    groups: list[list[str]] = []
    depth = 0
    for cell in cells:
        if depth <= 0:
            groups.append([])
        groups[-1].append(cell.rstrip(","))
        depth += cell.count("[") + cell.count("(") - cell.count("]") - cell.count(")")
    if depth:
        raise InputError("its brackets do not match")
    return [", ".join(group) for group in groups]


def in_cell(cell: str) -> list[int]:
    """One integer, or several: in brackets, or between spaces."""
    cell = cell.strip()
    if len(cell) < FLOAT_DIGITS and cell.isascii() and cell.removeprefix("-").isdecimal():  # nearly every cell
        return [int(cell)]
    if cell.startswith("(") and cell.endswith(")") and cell[1:-1].isdecimal():
        raise InputError("has a lone number in round brackets, which may be a negative one; write -5 or 5")
    if "," in cell.replace(", ", " ") and not cell.startswith(("[", "(")):
        raise InputError(
            f"{cell[:40]!r} could be one number or several; write it without commas, or in brackets. "
            "Beside a tab or a semicolon, it is a list if --data_types makes its whole side an array"
        )
    parts = cell.replace(",)", ")").translate(_WRAPPING).split(",")
    if not all(map(str.strip, parts)):
        raise InputError("has an empty cell")
    return [integer(word) for part in parts for word in part.split(" ") if word]


def in_row(cells: Sequence[str]) -> list[list[int]]:
    return [in_cell(cell) for cell in whole_lists(cells)]


def as_list(cell: str) -> str:
    """For a cell in which commas are known to stand between numbers."""
    return f"[{cell}]" if "," in cell and not cell.startswith(("[", "(")) else cell


def parse_json(line: str) -> Any:
    """With numbers left as text, for `in_json` to read."""
    try:
        return json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not one whole JSON value ({getattr(error, 'msg', 'nested too deeply')})") from error


def in_json(value: Any, depth: int = 0) -> Value:
    if isinstance(value, list) and depth <= MOST_DIMENSIONS:
        return [in_json(part, depth + 1) for part in value]
    if isinstance(value, str | bool):
        return integer(value) if isinstance(value, str) else int(value)
    raise InputError(f"expected integers, or arrays of them in at most {MOST_DIMENSIONS} dimensions")


def in_field(record: dict[str, Any], name: str) -> Value:
    values = [value for key, value in record.items() if key.strip().lower() == name]
    if len(values) != 1:
        raise InputError(f'needs one key "{name}"; its keys are {", ".join(record)[:80]}')
    return in_json(values[0])
