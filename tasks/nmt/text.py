"""Parallel text: finding the files, pairing their lines, and encoding them."""

import glob
import hashlib
import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError
from common.lines import COMPRESSED, read_lines
from common.logs import log
from tasks.nmt.vocabulary import Vocabulary

LONGEST_SENTENCE = 2048  # tokens, in text to translate or score
EMPTY_SIDE = "pairs with an empty side dropped"


class Pair(NamedTuple):
    """Ids, without specials."""

    source: list[int]
    target: list[int]

    def length(self) -> int:
        """The positions it takes in a forward pass."""
        return len(self.source) + len(self.target) + 3


class Line(NamedTuple):
    number: int
    source: str
    target: str


def find_file(folder: str, stems: Sequence[str], language: str) -> str | None:
    """`<stem>.<language>`, else the only `<stem>.*.<language>`, compressed or not, for the first stem that has one."""
    for stem, infix in itertools.product(stems, ("", ".*")):
        pattern = f"{glob.escape(stem)}{infix}.{glob.escape(language)}"
        for ending in ("", *COMPRESSED):
            found = sorted(Path(folder).glob(pattern + ending))
            if len(found) > 1:
                names = " and ".join(path.name for path in found)
                raise InputError(f"{folder}: holds {names}; choose by a longer stem, or name the files themselves")
            if found:
                return str(found[0])
    return None


def read_parallel(source: str, target: str) -> Iterator[Line]:
    """Every pair of lines, with white space made single spaces.

    One file may end with more blank lines than the other, but only if the text of both ends on the same line.
    """
    if source == target == "-":
        raise InputError("standard input can be only one of the two files")
    lengths, text_ends = [0, 0], [0, 0]
    for number, sides in enumerate(itertools.zip_longest(read_lines(source), read_lines(target)), 1):
        left, right = (" ".join((side or "").split()) for side in sides)
        lengths = [number if side is not None else length for side, length in zip(sides, lengths, strict=True)]
        text_ends = [number if left else text_ends[0], number if right else text_ends[1]]
        if lengths[0] == number and (lengths[1] == number or not left):
            yield Line(number, left, right)
    if lengths[0] != lengths[1] and text_ends[0] != text_ends[1]:
        raise InputError(f"{source} has {lengths[0]} lines but {target} has {lengths[1]}; they must pair line by line")


def drop_empty(lines: Iterable[Line], counts: Counter[str]) -> Iterator[Line]:
    for line in lines:
        if line.source and line.target:
            yield line
        else:
            counts[EMPTY_SIDE] += 1


def choose_held_out(lines: Iterable[Line], most: int) -> list[Line]:
    """Up to `most` pairs, and at most one in 20, with distinct sources. Chosen by hash, so order does not matter."""
    chosen: list[tuple[int, Line]] = []  # a heap, the worst candidate on top
    sources = set()
    total = 0
    for line in lines:
        total += 1
        if line.source not in sources and max(len(line.source), len(line.target)) < LONGEST_SENTENCE:
            sources.add(line.source)
            heapq.heappush(chosen, (int.from_bytes(hashlib.sha1(line.source.encode()).digest()[:8], "big"), line))
            if len(chosen) > most:
                sources.remove(heapq.heappop(chosen)[1].source)
    return sorted(line for _, line in heapq.nlargest(max(1, total // 20), chosen))


def check_length(ids: list[int], path: str, number: int) -> None:
    if len(ids) > LONGEST_SENTENCE:
        raise InputError(
            f"{path}, line {number}: has {len(ids)} tokens, and the limit is {LONGEST_SENTENCE}; split it up"
        )


def encode_pairs(lines: Sequence[Line], vocabularies: Sequence[Vocabulary], counts: Counter[str]) -> list[Pair]:
    sources = vocabularies[0].encode([line.source for line in lines], counts)
    targets = vocabularies[1].encode([line.target for line in lines], counts)
    return list(map(Pair, sources, targets))


def report(title: str, counts: dict[str, int]) -> None:
    if any(counts.values()):
        log.info("%s: %s", title, ", ".join(f"{number:,} {what}" for what, number in counts.items() if number))
