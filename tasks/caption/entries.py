"""The entries of a caption file, whether it is JSON, a table or Flickr8k's lines: each a place, and fields by name."""

import ast
import contextlib
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from common.cli.errors import InputError
from common.data import tables
from common.data.json_values import LARGEST_DOCUMENT, json_values
from common.data.lines import read_lines
from common.data.skipped import Skipped
from tasks.caption.photos import SUFFIXES

Entry = tuple[str, dict[str, Any]]
_SUFFIX = rf"(?i:{'|'.join(map(re.escape, sorted(SUFFIXES)))})(?:\.\d+)?"  # Flickr8k has a `.jpg.1`
_NUMBER = r"(?:#[a-z]+)?#\d+"  # of a caption among those of its photo, after its language if it has one
_PHOTO = re.compile(rf"({_SUFFIX})({_NUMBER})?$")
_FLICKR_LINE = re.compile(rf"([^\t,;|]+?{_SUFFIX}|[^\s,;|#]+(?=#[a-z])){_NUMBER}(?:\s+([^\s][^\t]*))?$")
_JSON_START = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*([\[{"\]]|$))')
_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST = re.compile(rf"\[\s*(?:(?:{_LITERAL}|None|null|nan)\s*(?:,\s*)?)*\]", re.DOTALL)


def key_of(name: str) -> str:
    """A field's name in lower case, without blanks or hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def photo_name(name: str) -> str:
    """Without the caption's number, as in `dog.jpg#0`. In `IMG #1` the number is a part of the name."""
    return _PHOTO.sub(r"\1", name.strip())


def read(path: str | Path, encoding: str, image_keys: Sequence[str], skipped: Skipped) -> Iterator[Entry]:
    """A table's header is known by one of the `image_keys`."""
    lines = read_lines(path, encoding, LARGEST_DOCUMENT, any_end=True)
    start = []
    for line in lines:
        start.append(line)
        if line.strip():
            break
    else:
        raise InputError(f"{path}: is empty")
    lines = itertools.chain(start, lines)
    if _JSON_START.match(start[-1]):
        return _of_json(lines, path)
    if _FLICKR_LINE.match(start[-1].strip()):
        return _of_flickr_lines(lines, path)
    return _of_table(lines, path, image_keys, skipped)


def listed(values: Any, place: str) -> list[Entry]:
    if not isinstance(values, list):
        raise InputError(f"{place}: expected a list")
    return [_entry(value, f"{place} {number}") for number, value in enumerate(values, 1)]


def _of_json(lines: Iterable[str], path: str | Path) -> Iterator[Entry]:
    for line, value in json_values(lines, path):
        if isinstance(value, list):
            yield from listed(value, f"{path}, line {line}, entry")
        else:
            yield _entry(value, f"{path}, line {line}")


def _entry(value: Any, place: str) -> Entry:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object with a photo's name and its captions, not {str(value)[:40]}")
    # pandas writes the id 7 as 7.0
    whole = {name: int(number) for name, number in value.items() if isinstance(number, float) and number.is_integer()}
    return place, {key_of(name): field for name, field in (value | whole).items()}


def _of_flickr_lines(lines: Iterable[str], path: str | Path) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if match := _FLICKR_LINE.match(line.strip()):
            yield f"{path}, line {number}", {"image": match[1], "caption": match[2]}
        elif line.strip():
            raise InputError(f"{path}, line {number}: expected `photo.jpg#0` and a caption, as on the first line")


def _of_table(lines: Iterable[str], path: str | Path, image_keys: Sequence[str], skipped: Skipped) -> Iterator[Entry]:
    """With a header row, or without one: a photo and its caption."""
    keys: list[str] = []

    def is_header(cells: list[str]) -> bool:
        return any(key_of(cell) in image_keys for cell in cells) and not any(map(_PHOTO.search, cells))

    def is_record(cells: list[str]) -> bool:
        ids = [cell for key, cell in zip(keys, cells, strict=False) if key in image_keys]
        return any(map(_PHOTO.search, cells)) or any(cell.isalnum() and not cell.isalpha() for cell in ids)

    expected = "a header row such as `image,caption,style` (--image_column names another), or a photo and its caption"
    numbered = list(enumerate(lines, 1))
    header = tables.Table(numbered, path, is_header, is_record, expected, Skipped()).header
    names = list(map(key_of, header or ["image", "caption"]))
    fewest = _fewest_cells(names)
    table = tables.Table(numbered, path, is_header, is_record, expected, skipped, ragged=fewest < len(names))
    repeats: Counter[str] = Counter()
    for name in names:
        repeats[name] += 1
        keys.append(f"{name}_{len(keys)}" if name and repeats[name] > 1 else name)
    for row in table:
        place = f"{path}, line {row.line}"
        if not header and (len(row.cells) > 2 or (_PHOTO.search(row.cells[-1]) and not _PHOTO.search(row.cells[0]))):
            raise InputError(f"{place}: expected {expected}")
        if header and not fewest <= len(row.cells) <= len(keys):
            raise InputError(f"{place}: has {len(row.cells)} field(s), not {len(keys)}")
        yield place, dict(zip(keys, map(_value, row.cells), strict=False))


def _fewest_cells(names: list[str]) -> int:
    """Under `image,caption_1,caption_2`, a row may stop after its first caption."""
    stems = [name.rstrip("_0123456789") for name in names]
    while len(stems) > 1 and stems[-1] == stems[-2] != "":
        stems.pop()
    return len(stems)


def _value(cell: str) -> str | list[str]:
    """pandas writes a list of captions as Python does, or without commas as numpy does."""
    if _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd escapes
            texts = [ast.literal_eval(literal) for literal in re.findall(_LITERAL, cell, re.DOTALL)]
            return [text.encode("utf-16", "surrogatepass").decode("utf-16") for text in texts]  # JSON escapes pairs
    return tables.as_written(cell)
