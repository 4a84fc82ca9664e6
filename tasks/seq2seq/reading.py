"""Files of examples or of inputs: Int2Int's token lines, or plain integers as CSV or JSON lines. Told by content."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NoReturn

from common.errors import InputError
from common.json_values import json_values
from common.lines import read_lines
from common.logs import log
from tasks.seq2seq.encoding import MOST_DIMENSIONS, SPECIALS, Encoding, Example, Value, flatten, layout_of

MOST_DIGITS = 30_000  # above what the longest sequence holds in the largest base
SNIFFED_LINES = 20
_INTEGER = re.compile(r"[+-]?[0-9]+")
_WHOLE_FLOAT = re.compile(r"([+-]?[0-9]{1,15})\.0+")  # longer ones may have been rounded
_COUNT_PREFIX = re.compile(r"\s*\d+\|")
_SEPARATORS = re.compile(r"""[\s,;\[\]()"']+""")
_EMPTY_CELL = re.compile(r"^\s*[,;]|[,;]\s*[,;]|[,;]\s*$|\d\t *\t")
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # a spreadsheet's #DIV/0! or #N/A is no comment
_ACCOUNTING = re.compile(r"""(^|[,;\t])[ "]*\(\d+\)[ "]*([,;\t]|$)""")
_OUTPUT_NAME = re.compile(r"(output|target|label|answer|result)_?\d*", re.IGNORECASE)
_STRUCTURE = re.compile(r"(^|\s)([+-]|[Vv]\d+)(\s|$)")  # a word that only a token line has


class Skipped(dict[str, tuple[int, int]]):
    """For each reason: how many lines, and the first of them."""

    def note(self, reason: str, line: int) -> None:
        count, first = self.get(reason, (0, line))
        self[reason] = count + 1, first

    def report(self, path: str) -> None:
        for reason, (count, first) in self.items():
            log.warning("%s: skipped %d line(s) with %s, first at line %d", path, count, reason, first)


def integer(text: str) -> int:
    if whole := _WHOLE_FLOAT.fullmatch(text := text.strip().replace("\N{MINUS SIGN}", "-")):
        return int(whole[1])
    if not _INTEGER.fullmatch(text):
        raise InputError(f"{text[:40]!r} is not an integer")
    if len(text) > MOST_DIGITS:
        raise InputError(f"an integer has more than the limit of {MOST_DIGITS:,} digits")
    return int(Decimal(text))  # `int` alone has a lower limit


def _from_json(value: Any, depth: int = 0) -> Value:
    if isinstance(value, list) and depth <= MOST_DIMENSIONS:
        return [_from_json(part, depth + 1) for part in value]
    if isinstance(value, str | bool):
        return integer(value) if isinstance(value, str) else int(value)
    raise InputError(f"expected integers, or arrays of them in at most {MOST_DIMENSIONS} dimensions")


def _json(line: str) -> Any:
    """With numbers left as text, for `integer` to read."""
    try:
        return json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not one whole JSON value ({getattr(error, 'msg', 'nested too deeply')})") from error


def _field(record: dict[str, Any], name: str) -> Value:
    values = [value for key, value in record.items() if key.strip().lower() == name]
    if len(values) != 1:
        raise InputError(f'needs one key "{name}"; its keys are {", ".join(record)[:80]}')
    return _from_json(values[0])


def _row(line: str) -> list[int]:
    if _EMPTY_CELL.search(line):
        raise InputError("has an empty cell")
    if _ACCOUNTING.search(line):
        raise InputError("has a lone number in round brackets, which may be a negative one; write -5 or 5")
    if '"' in line and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line.replace("\r", " ")], delimiter=";" if ";" in line else ","))
        if odd := [cell for cell in cells if re.fullmatch(r"[+-]?\d{1,3}(,\d{3})+", cell)]:
            raise InputError(f"{odd[0][:40]!r} could be one number or several; write it without commas, or in brackets")
    return [integer(word) for word in _SEPARATORS.split(line) if word]


def _is_header(line: str) -> bool:
    """Names only, none of them a token or a number; or the column numbers that pandas puts after an index."""
    names = [word for word in _SEPARATORS.split(line) if word]
    spelled = all(name not in SPECIALS and re.match(r"(?![Vv]\d+$)[^\W\d]", name) for name in names)
    numbered = _has_index(line) and names == list(map(str, range(len(names))))
    return bool(names) and (spelled or numbered) and not line.lstrip().startswith("{")


def _has_index(header: str) -> bool:
    return bool(re.match(r'("")?[,;\t]', header))  # an unnamed first column, as pandas and R write it


def _without_count(line: str) -> str:
    return line[prefix.end() :] if "|" in line and (prefix := _COUNT_PREFIX.match(line)) else line


def _rows_of(path: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, less a spreadsheet's empty rows and last column. A JSON list of objects gives one for each."""
    numbered, begun, spare = enumerate(read_lines(path), 1), False, False
    for number, line in numbered:
        if not begun and re.match(r"\s*\[\s*(\{|$)", line):
            rest = itertools.chain([""] * (number - 1), [line], (more for _, more in numbered))
            for start, value in json_values(rest, path):
                yield from ((start, json.dumps(each)) for each in (value if isinstance(value, list) else [value]))
            return
        if not line.strip().strip(",;") or (not begun and re.fullmatch("sep=.", line)):
            line = ""
        elif not begun and not _COMMENT.match(line):
            begun, spare = True, _is_header(line) and line.rstrip().endswith((",", ";"))
        yield number, re.sub(r"[,;]\s*$", "", line) if spare else line


class ExampleFile:
    """Iterating gives (line number, example). `skipped` counts the lines that hold none."""

    def __init__(self, path: str, encoding: Encoding) -> None:
        self.path, self.encoding, self.skipped = path, encoding, Skipped()
        self._has_index, self._names, self._is_output = False, list[str](), list[bool]()
        self._width: int | None = None
        self._lines = self._content()
        self._head = list(itertools.islice(self._lines, SNIFFED_LINES))
        self.first_tokens = next(filter(None, (self._token_sides(line) for _, line in self._head)), None)

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        parse = self._token_line if self.first_tokens else self._plain_line
        for number, line in itertools.chain(self._head, self._lines):
            try:
                example = parse(line)
            except InputError as error:
                raise InputError(f"{self.path}, line {number}: {error}") from error
            if example:
                yield number, example
            else:
                self.skipped.note("no input and output around one tab", number)

    def warn_of_smaller_base(self) -> None:
        """Training would not mind, but plain integers and the classes of answers would be misread."""
        digits = [int(each) for _, line in self._head for each in re.findall(r"(?<=\d )\d{1,7}\b", line)]
        if len(digits) >= SNIFFED_LINES and max(digits) < self.encoding.base // 5:
            log.warning(
                "%s: its first lines have no digit above %d; is --base %d right?",
                self.path,
                max(digits),
                self.encoding.base,
            )

    def refuse_empty(self) -> NoReturn:
        reasons = "".join(f"; {count} line(s) with {reason}" for reason, (count, _) in self.skipped.items())
        raise InputError(f"{self.path}: holds no usable example{reasons}")

    def _content(self) -> Iterator[tuple[int, str]]:
        header = None
        for number, line in _rows_of(self.path):
            if not line:
                continue
            if _COMMENT.match(line):
                self.skipped.note("a comment", number)
            elif line == header or (header is None and _is_header(line)):  # joined files repeat it
                self.skipped.note("a header", number)
                header, self._has_index = line, _has_index(line)
                self._names = [word for word in _SEPARATORS.split(line) if word]
                self._is_output = [bool(_OUTPUT_NAME.fullmatch(name)) for name in self._names]
            else:
                if (
                    header is None
                    and line.count(",") > 1
                    and line.strip() == ",".join(map(str, range(line.count(",") + 1)))
                ):
                    log.warning("%s, line %d: is read as an example; remove it if it is a header", self.path, number)
                header = header or ""
                yield number, _without_count(line)

    def _token_sides(self, line: str) -> list[list[str]] | None:
        """Its words, if this line shows that the file is of tokens: an integer output always has a sign."""
        sides = [side.split() for side in line.strip().split("\t")]
        if len(sides) != 2 or not all(sides) or re.search(r"[,;\[{]", line):
            return None
        return sides if self.encoding.target.kind != "int" or _STRUCTURE.search(line) else None

    def _token_line(self, line: str) -> Example | None:
        sides = line.strip().split("\t")
        if len(sides) != 2:
            return None
        example = Example(self.encoding.ids(sides[0].split()), self.encoding.ids(sides[1].split()))
        if self.encoding.target.kind != "any" and self.encoding.answer(example.target) is None:
            raise InputError(f"the output {sides[1][:40]!r} is no {self.encoding.target}; see --data_types")
        return example

    def _plain_line(self, line: str) -> Example:
        encoding, line = self.encoding, line.strip()
        if line.startswith("{"):
            record = _json(line)
            source, target = _field(record, "input"), _field(record, "output")
        elif line.startswith("[") and line.endswith("]") and re.fullmatch(r"[^][]*", line[1:-1]):
            source, target = self._split(flatten(_from_json(_json(line))))
        elif re.match(r"\[\s*(\[|[^][]*,\s*\[)", line) and line.endswith("]"):
            if len(pair := _from_json(_json(line))) != 2:
                raise InputError("expected [input, output]")
            source, target = pair
        elif _STRUCTURE.search(line):
            raise InputError("a line of tokens needs exactly one tab, between its input and its output")
        else:
            source, target = self._split(_row(line)[self._has_index :])
        return Example(encoding.encode(source, encoding.source), encoding.encode(target, encoding.target))

    def _split(self, row: list[int]) -> tuple[Value, Value]:
        """The output is in the columns that the header calls so, or else in the last ones."""
        source, target, names = self.encoding.source, self.encoding.target, self._names
        if self._is_output != sorted(self._is_output):
            if len(names) != len(row):
                raise InputError(f"has {len(row)} numbers under {len(names)} names; put the output column last")
            order = sorted(range(len(row)), key=self._is_output.__getitem__)
            row, names = [row[at] for at in order], [names[at] for at in order]
        first, self._width = self._width is None, self._width or len(row)
        outputs = target.size or (len(row) - source.size if source.size else 1)
        if target.dims and not (source.size or target.size):
            raise InputError('a flat row does not show where its output starts; use {"input": ..., "output": ...}')
        if not 0 < outputs < len(row) or (source.size and source.size + outputs != len(row)):
            raise InputError(f"has {len(row)} number(s), which is not an input and an output of {source}:{target}")
        if source.kind == "any" and len(row) != self._width:
            raise InputError(f"has {len(row)} numbers, but the first row has {self._width}")
        if first and len(names) == len(row):
            log.info("%s: the output is in the column(s) %s", self.path, ", ".join(names[-outputs:])[:200])
        return row[:-outputs], row[-outputs:]


def parse_input(line: str, encoding: Encoding) -> list[int]:
    """The ids of one input: plain integers in any usual form, or tokens, which may be followed by a tab and more."""
    line = _without_count(line).strip()
    if line.startswith("{"):
        return encoding.encode(_field(_json(line), "input"), encoding.source)
    if line.startswith("["):
        return encoding.encode(_from_json(_json(line)), encoding.source)
    words = line.split("\t")[0].split()
    bare = encoding.source.layout == "bare" and not re.search(r"[,;]", line) and line.count("\t") < 2
    if bare or _STRUCTURE.search(" ".join(words)):
        if not bare and words[0][0].isdigit():
            raise InputError("mixes plain integers and tokens; a sign goes against its number, or before each one")
        layout = layout_of(words)
        if encoding.source.layout not in (layout, "other") and encoding.source.kind == "int":
            # Never what the model saw in training, but it says the same.
            ids = encoding.ids(words)
            value = encoding.read(ids, encoding.source) if layout != "bare" else None
            return ids if value is None else encoding.encode(value, encoding.source)
        return encoding.ids(words)
    return encoding.encode(_row(line), encoding.source)


def read_inputs(path: str, encoding: Encoding) -> Iterator[tuple[int, list[int] | None]]:
    """(line number, ids), with None for a line that is blank, a comment or a header: results stay line for line."""
    begun = indexed = False
    for number, line in _rows_of(path):
        if not line or _COMMENT.match(line) or (not begun and _is_header(line)):
            indexed |= not begun and _is_header(line) and _has_index(line)
            yield number, None
            continue
        begun = True
        try:
            ids = parse_input(re.sub(r"^[^,;\t]*[,;\t]", "", line) if indexed else line, encoding)
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
        yield number, ids
