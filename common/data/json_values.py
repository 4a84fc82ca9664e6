"""JSON files and JSON lines, with the line that each value starts on."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from common.cli.errors import InputError
from common.data.lines import read_lines

LARGEST_DOCUMENT = 1 << 30  # characters
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_CONTENT = re.compile(r"\S")


def json_values(
    lines: Iterable[str], path: str | Path, first_line: int = 1, allow_surrogates: bool = False
) -> Iterator[tuple[int, Any]]:
    """(line, value). While each line is a whole value, only that line is held; else the rest is read at once.

    Half of a surrogate pair cannot be written as UTF-8, so allow it only where strings are not passed on.
    """
    numbered = enumerate(lines, first_line)
    for number, line in numbered:
        if not line.strip():
            continue
        try:
            yield from list(_values(line, number, path, allow_surrogates))
        except InputError as error:
            cause = error.__cause__
            if not isinstance(cause, json.JSONDecodeError) or cause.pos < len(line.rstrip()):
                raise
            rest, size = [line], len(line)  # the value goes on below
            for _, more in numbered:
                rest.append(more)
                if (size := size + len(more)) > LARGEST_DOCUMENT:
                    raise InputError(f"{path}: one JSON value may have {LARGEST_DOCUMENT:,} characters") from None
            yield from _values("\n".join(rest), number, path, allow_surrogates)


def json_file(path: str | Path, encoding: str = "utf-8") -> Any:
    """The one value that the file holds."""
    values = list(itertools.islice(json_values(read_lines(path, encoding, LARGEST_DOCUMENT), path), 2))
    if len(values) != 1:
        raise InputError(f"{path}, line {values[1][0]}: a second JSON value" if values else f"{path}: is empty")
    return values[0][1]


def _values(text: str, line: int, path: str | Path, allow_surrogates: bool) -> Iterator[tuple[int, Any]]:
    decoder, counted, end = json.JSONDecoder(), 0, 0
    while content := _CONTENT.search(text, end):
        start = content.start()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
            if not allow_surrogates and _SURROGATE.search(text, start, end):
                json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            at = line + text.count("\n", start, error.pos)
            begun = f", in the value that starts on line {line}" if at != line else ""
            raise InputError(f"{path}, line {at}: not valid JSON: {error.msg} (column {error.colno}){begun}") from error
        except UnicodeError as error:
            raise InputError(
                f"{path}, line {line}: holds half of a \\u surrogate pair, which is no character"
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {line}: JSON that is nested too deeply or has too long a number") from error
        yield line, value
