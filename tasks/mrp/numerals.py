"""Reading tokens as a number: digits, English number words, ordinals, months, and Chinese numerals."""

import re
from collections.abc import Sequence
from decimal import Decimal

LONGEST = 60  # characters


def _numbered(words: str, first: int, step: int = 1) -> dict[str, int]:
    return {word: first + step * index for index, word in enumerate(words.split())}


_SMALL = (
    _numbered("zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen", 0)
    | _numbered("sixteen seventeen eighteen nineteen", 16)
    | _numbered("twenty thirty forty fifty sixty seventy eighty ninety", 20, 10)
    | {"first": 1, "second": 2, "third": 3, "fifth": 5, "eighth": 8, "ninth": 9, "twelfth": 12, "once": 1, "twice": 2}
)
_FACTORS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MONTHS = (
    _numbered("january february march april may june july august september october november december", 1)
    | _numbered("jan feb mar apr may jun jul aug sep oct nov dec", 1)
    | {"sept": 9}
)
_CHINESE_DIGITS = _numbered(" ".join("零一二三四五六七八九"), 0) | {"\u3007": 0, "两": 2}
_CHINESE_FACTORS = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "亿": 10**8}
_PARTS = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:st\b|nd\b|rd\b|th\b|s\b)?|[a-z]+|\S")


def _word(word: str) -> str:
    """Without the ending of an ordinal or a plural."""
    stems = word, re.sub("ie(th|s)$", "y", word), re.sub("(th|s)$", "", word), word.removesuffix("es")
    return next((stem for stem in stems if stem in _SMALL or stem in _FACTORS), word)


def read(words: Sequence[str]) -> str | None:
    """The number in plain digits, or None if these lower-case tokens are not just one number."""
    text = re.sub(r"(?<=\d) (?:([.,]) (?=\d)|(?=(?:st|nd|rd|th|s)\b))", r"\1", " ".join(words))
    if text.removesuffix(" .") in _MONTHS:
        return str(_MONTHS[text.removesuffix(" .")])
    parts = _PARTS.findall(text) if len(text) <= LONGEST else []
    negative = parts[:1] in (["-"], ["\u2212"], ["minus"], ["负"])
    if not (parts := parts[negative:]) or parts[0] in ("and", "-") or parts[-1] in ("and", "-", "a"):
        return None
    if len(parts) > 1 and all(part in _CHINESE_DIGITS for part in parts):  # as years are written
        parts = ["".join(str(_CHINESE_DIGITS[part]) for part in parts)]
    # Finished groups, largest first, and the number being read.
    groups: list[Decimal] = []
    current: Decimal | None = None
    for part in (_word(part) for part in parts[parts[0] == "a" :] if part not in ("and", "-")):
        value = _SMALL.get(part, _CHINESE_DIGITS.get(part))
        if factor := _FACTORS.get(part, _CHINESE_FACTORS.get(part)):
            amount = current or Decimal(0)
            while groups and groups[-1] < factor:
                amount += groups.pop()
            groups.append((amount or Decimal(1)) * factor)
            current = None
        elif part[0].isdecimal() and current is None:
            current = Decimal(part.replace(",", "").rstrip("stndrh"))
        elif value is not None and (current is None or (0 < value < 10 and current % 10 == 0)):
            current = (current or Decimal(0)) + value
        else:
            return None
    total = sum(groups, current or Decimal(0))
    digits = f"{total:f}"
    return "-" * negative + (digits.rstrip("0").rstrip(".") if groups and "." in digits else digits)
