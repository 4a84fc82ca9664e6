"""Integers and arrays as tokens, and back.

An integer is a sign and its digits, most significant first: -3500 is `- 3 500` in base 1000. An array is one `V<n>`
for each dimension and then its integers, row by row. A symbol is one bare token.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

from common.cli.errors import InputError

SPECIALS = "<eos>", "<pad>", "<sep>", "(", ")", *(f"<SPECIAL_{index}>" for index in range(10))
EOS, PAD, SEP = 0, 1, 2
NO_INPUT = len(SPECIALS) - 1  # the whole input of a problem that has none
LAYOUTS = "sized", "signed", "bare", "other"  # V2 + 1 + 2,  + 1 + 2,  1 2,  + 1 <sep> + 2
LOST = "lost"  # the layout of a model of Int2Int's whose training file is gone
OPEN_DIMENSION = 100  # the longest that `int[]` may be
MOST_SYMBOLS = 1_000_000
MOST_DIMENSIONS = 8
LONGEST_SEQUENCE = 4096

Value = Any  # an int, or nested lists of them


class Example(NamedTuple):
    source: list[int]
    target: list[int]

    def length(self) -> int:
        return len(self.source) + len(self.target) + 2

    def fingerprint(self) -> int:
        """Of the input alone: one that was trained on with another answer is no test either.

        Where there is no input, it is of the answer.
        """
        has_no_input = len(self.source) <= 2 and self.source[-1:] == [NO_INPUT]  # a task's token may come first
        digest = hashlib.blake2b(str(self.target if has_no_input else self.source).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "big", signed=True)


@dataclass(frozen=True)
class Shape:
    """One side of `data_types`. `any` takes whatever signs, digits, V1 and V2 can spell."""

    kind: str  # int, range, any or none
    layout: str
    dims: tuple[int | None, ...] = ()  # None is open
    longest: int = 0  # the largest V<n>
    symbols: range = range(0)
    min_digits: int = 1  # shorter numbers are filled with zeros

    @property
    def size(self) -> int | None:
        """How many numbers a value holds, if that is fixed."""
        if self.kind == "none":
            return 0
        return None if self.kind == "any" or None in self.dims else math.prod(size or 0 for size in self.dims)

    def __str__(self) -> str:
        if self.kind == "range":
            return f"range({self.symbols.start},{self.symbols.stop})"
        return self.kind + "".join(f"[{size or ''}]" for size in self.dims)

    def tokens(self, base: int) -> set[str]:
        if self.kind in ("range", "none"):
            return set(map(str, self.symbols))
        return {"+", "-", *map(str, range(base)), *(f"V{size}" for size in range(1, self.longest + 1))}


ANY = Shape("any", "signed", longest=2)
NONE = Shape("none", "bare")


def parse_types(text: str) -> tuple[Shape, Shape]:
    sides = re.sub(r"""[\s"']""", "", text).lower().split(":")
    shapes = [shape for shape in map(_parse_shape, sides) if shape]
    if len(sides) != 2 or len(shapes) != 2 or shapes[1] == NONE:
        raise InputError(
            f"--data_types {text}: expected IN:OUT, each of int, int[n], int[n][m], int[], range(n), range(a,b) or any"
            f" (at most {MOST_DIMENSIONS} dimensions of {LONGEST_SEQUENCE}, or {MOST_SYMBOLS:,} symbols); "
            "IN may be none"
        )
    return shapes[0], shapes[1]


def _parse_shape(text: str) -> Shape | None:
    if match := re.fullmatch(r"range\((?:(-?\d{1,18}),)?(-?\d{1,18})\)", text):
        symbols = range(int(match[1] or 0), int(match[2]))
        return Shape("range", "bare", symbols=symbols) if 0 < len(symbols) <= MOST_SYMBOLS else None
    if re.fullmatch(rf"int(\[([1-9]\d{{0,3}})?\]){{0,{MOST_DIMENSIONS}}}", text):
        dims = tuple(int(size) if size else None for size in re.findall(r"\[(\d*)\]", text))
        longest = max((size or OPEN_DIMENSION for size in dims), default=0)
        return Shape("int", "sized" if dims else "signed", dims, longest) if longest <= LONGEST_SEQUENCE else None
    return {"any": ANY, "none": NONE}.get(text)


def spell(number: int) -> str:
    """`str`, without Python's limit on digits."""
    return format(Decimal(number), "f")


def flatten(value: Value) -> list[int]:
    return [number for part in value for number in flatten(part)] if isinstance(value, list) else [value]


def dims_of(value: Value) -> tuple[int, ...]:
    if not isinstance(value, list):
        return ()
    inner = {dims_of(part) for part in value} if list in map(type, value) else {()}
    if len(inner) > 1 or not value:
        raise InputError("an array is empty, or its rows differ in length")
    return len(value), *inner.pop()


def nest(numbers: list[int], dims: Sequence[int]) -> Value:
    nested: Value = numbers
    for size in reversed(dims):
        nested = [nested[start : start + size] for start in range(0, len(nested), size)]
    return nested[0]


def layout_of(words: Sequence[str]) -> str:
    if any(word[0] in "<()" for word in words):
        return "other"
    return "sized" if words[0][0] in "Vv" else "signed" if "+" in words or "-" in words else "bare"


class Encoding:
    """The vocabulary of a problem. As in Int2Int, its symbols follow the specials, sorted as strings."""

    def __init__(
        self,
        base: int,
        source: Shape,
        target: Shape,
        fixed_vocabulary: bool = False,
        low_digits_first: bool = False,
        tasks: Mapping[str, Sequence[Shape]] | None = None,
        task: str | None = None,
    ) -> None:
        """A problem that is one `task` of several has the symbols of all their types, and then a token for each."""
        self.base = base
        self.source = source
        self.target = target
        self._digit_step = 1 if low_digits_first else -1  # from the lowest digit to the order in which they stand
        shapes = {source, target, *(shape for types in (tasks or {}).values() for shape in types)}
        symbols = ANY.tokens(base) if fixed_vocabulary else set().union(*(shape.tokens(base) for shape in shapes))
        self.tokens = [*SPECIALS, *sorted(symbols), *(f"<task {name}>" for name in sorted(tasks or ()))]
        self._task_ids = [self.tokens.index(f"<task {task}>")] if tasks and task else []
        self._ids = {token: index for index, token in enumerate(self.tokens) if index not in (EOS, PAD)}
        self._digit_ids = [self._ids[str(digit)] for digit in range(base)] if "+" in symbols else []
        self._digits = {index: digit for digit, index in enumerate(self._digit_ids)}
        self._signs = {self._ids[sign]: factor for sign, factor in (("+", 1), ("-", -1)) if sign in symbols}
        self._sizes = {self._ids[token]: int(token[1:]) for token in symbols if token[0] == "V"}

    def __len__(self) -> int:
        return len(self.tokens)

    def lay_out(self, source: str | None, target: str | None) -> None:
        """Encode plain integers as the token files of this problem do, where the types leave that open."""
        if source and self.source.kind not in ("range", "none"):
            self.source = replace(self.source, layout=source)
        if target and (self.target.kind == "any" or (target == "signed" and self.target.dims and self.target.size)):
            self.target = replace(self.target, layout=target)

    def with_task(self, source: list[int]) -> list[int]:
        """An input as the model reads it: after its task's token, if there are tasks."""
        return self._task_ids + source

    def without_task(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[1:] if self._task_ids and list(ids[:1]) == self._task_ids else ids

    def words(self, ids: Sequence[int]) -> list[str]:
        return [self.tokens[index] for index in ids]

    def ids(self, words: Sequence[str]) -> list[int]:
        try:
            return [self._ids.get(word) or self._ids[word.upper()] for word in words]
        except KeyError:
            word = next(word for word in words if word not in self._ids and word.upper() not in self._ids)
            raise InputError(
                f"token {word[:40]!r} is not in the vocabulary of base {self.base} and {self.source}:{self.target}"
            ) from None

    def encode(self, value: Value, shape: Shape) -> list[int]:
        """A flat list also stands for an array of fixed shape, and a list of one number for that number."""
        if shape.kind == "none":
            if value != []:
                raise InputError("this problem has no input; where one must stand, write []")
            return [NO_INPUT]
        dims = dims_of(value)
        numbers = value if len(dims) == 1 else flatten(value)
        if dims != shape.dims:
            dims = self._fit(dims, len(numbers), shape)
        if shape.kind == "range" and numbers[0] not in shape.symbols:
            raise InputError(f"{spell(numbers[0])[:40]} is outside {shape}")
        if shape.layout == "other":
            raise InputError("this problem's token files have separators that plain integers do not show; give tokens")
        if shape.layout == LOST:
            raise InputError(
                "the model's training file is gone, and only that showed whether its arrays had V tokens. Give "
                "tokens, or --input_layout and --output_layout as sized (V2 + 1 + 2), signed (+ 1 + 2) or bare (1 2)"
            )
        if shape.layout == "bare":
            return self.ids(list(map(spell, numbers)))
        ids = self.ids([f"V{size}" for size in dims] if shape.layout == "sized" else [])
        plus, minus = self.ids("+-")
        for number in numbers:
            rest = abs(number)
            digits = list[int]()
            while rest or len(digits) < shape.min_digits:
                rest, digit = divmod(rest, self.base)
                digits.append(self._digit_ids[digit])
            ids.append(minus if number < 0 else plus)
            ids += digits[:: self._digit_step]
        return ids

    def zero_filled(self, source: list[int]) -> list[int]:
        """An input that was given as tokens, with as many digits after each sign as `encode` would write."""
        if self.source.min_digits == 1:
            return source
        filled: list[int] = []
        for are_digits, group in itertools.groupby(source, self._digits.__contains__):
            ids = list(group)
            if are_digits and filled and filled[-1] in self._signs:
                zeros = [self._digit_ids[0]] * (self.source.min_digits - len(ids))
                ids = ids + zeros if self._digit_step == 1 else zeros + ids
            filled += ids
        return filled

    def in_layout(self, ids: list[int], shape: Shape) -> list[int]:
        """The same numbers in the shape's layout."""
        layout = layout_of(self.words(ids))
        value = self.read(ids, shape)
        plain = value is not None and "other" not in (layout, shape.layout)
        if not plain or self.encode(value, replace(shape, layout=layout)) != ids:
            tokens = " ".join(self.words(ids))[:40]
            raise InputError(
                f"{tokens!r} is laid out as {layout}, and is no {shape} that could be written as {shape.layout}, "
                "as the model's are; see --data_types, --input_layout and --output_layout"
            )
        return self.encode(value, shape)

    def _fit(self, dims: tuple[int, ...], count: int, shape: Shape) -> tuple[int, ...]:
        if shape.kind == "any" or shape.dims == (None,):
            if len(dims) <= 1 or shape.kind == "any":
                return dims or (1,)
        elif len(dims) <= 1 and count == shape.size:
            return tuple(size or 0 for size in shape.dims)
        elif len(dims) == len(shape.dims) and all(want in (None, got) for want, got in zip(shape.dims, dims)):  # noqa: B905
            return dims
        found = " x ".join(map(str, dims or (1,)))
        raise InputError(f"found {found} number{'s' * (count != 1)} where {shape} is expected")

    def answer(self, ids: Sequence[int]) -> Value | None:
        """What output tokens stand for, read from the left and ignoring what is left over. None if malformed."""
        shape = self.target
        if shape.kind == "any":
            return self.read(ids, shape)
        if shape.kind == "range":
            return next((number for number in self._bare(ids[:1]) if number in shape.symbols), None)
        marks = ids[: len(shape.dims) * (shape.layout == "sized")]
        dims = [self._sizes.get(index, 0) for index in marks] if marks else [size or 0 for size in shape.dims]
        numbers = self._signed(ids[len(marks) :])
        count = math.prod(dims)
        return nest(numbers[:count], dims) if 0 < count <= len(numbers) else None

    def read(self, ids: Sequence[int], shape: Shape) -> Value | None:
        """The numbers at the start of tokens in any layout, nested as their V tokens say. None if there are none."""
        if shape.kind == "none":
            return []
        ids = self.without_task(ids)
        marks = next((place for place, index in enumerate(ids) if index not in self._sizes), len(ids))
        dims = [self._sizes[index] for index in ids[:marks]]
        numbers = self._signed(ids[marks:]) or self._bare(ids[marks:])
        if len(numbers) == math.prod(dims) and (dims or not shape.dims):
            return nest(numbers, dims)
        return numbers or None

    def _signed(self, ids: Sequence[int]) -> list[int]:
        numbers = []
        place = 0
        while place + 1 < len(ids) and ids[place] in self._signs and ids[place + 1] in self._digits:
            sign = self._signs[ids[place]]
            start = place = place + 1
            while place < len(ids) and ids[place] in self._digits:
                place = place + 1
            number = 0
            for index in ids[start:place][:: -self._digit_step]:
                number = number * self.base + self._digits[index]
            numbers.append(sign * number)
        return numbers

    def _bare(self, ids: Sequence[int]) -> list[int]:
        numbers = []
        for word in self.words(ids):
            if not word[-1].isdigit() or word[0] == "V":
                break
            numbers.append(int(word))
        return numbers
