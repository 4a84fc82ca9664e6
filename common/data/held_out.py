"""Validation and test examples stay out of training. They are known by content, whatever their file, name or id.

Only the held-out sets are in memory; the training data streams past them.
"""

import heapq
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from pathlib import PurePath
from typing import Any, TypeVar

from common.cli.errors import InputError
from common.data.skipped import Skipped

T = TypeVar("T")
SPLITS = {
    "train": "train", "training": "train", "restval": "train",
    "val": "val", "valid": "val", "validation": "val", "dev": "val", "development": "val",
    "test": "test", "testing": "test", "tst": "test", "devtest": "test", "newstest": "test", "heldout": "test",
}  # fmt: skip


class HeldOut:
    """`add` the content of each held-out example, then train only on what `admits` lets through."""

    def __init__(self, unit: str, skipped: Skipped, enforced: bool = True) -> None:
        """`unit` names the examples, as in "pair(s)". A run that began in format 1 keeps its split: not `enforced`."""
        self.unit, self.skipped, self.enforced = unit, skipped, enforced
        self._set_of: dict[Hashable, str] = {}
        self._admitted = self._refused = 0

    def add(self, contents: Iterable[Hashable], name: str) -> None:
        """`name` is the set's, as in "the test set"."""
        for content in contents:
            self._set_of.setdefault(content, name)

    def __contains__(self, content: Hashable) -> bool:
        return content in self._set_of

    def admits(self, content: Hashable, place: str) -> bool:
        """Whether this training example may be trained on. If not, it is counted."""
        name = self._set_of.get(content)
        if name and self.enforced:
            self.skipped.note(f"training {self.unit} were left out, as they are also in {name}", place)
            self._refused += 1
            return False
        if name:
            self.skipped.note(f"training {self.unit} are also in {name}; a stored run keeps its split", place)
        self._admitted += 1
        return True

    def check_rest(self, origin: str) -> None:
        """After the last `admits`: refuse if holding out took everything."""
        if self._refused and not self._admitted:
            raise InputError(
                f"{origin}: nothing is left to train on, as all {self._refused:,} {self.unit} are also validation or "
                "test data. Name other data to validate on, or none, and a part of this is held out"
            )


def choose(examples: Iterable[T], rank: Callable[[T], Any], count: int) -> list[T]:
    """The `count` examples of lowest distinct `rank`, lowest first, for a run that was given no validation set.

    `rank` is a hash of the example, so that neither the seed nor the order of files matters. It must never change:
    a stored run finds its validation set by it.
    """
    chosen: dict[Any, T] = {}
    for example in examples:
        chosen.setdefault(rank(example), example)
        if len(chosen) > 2 * count:
            chosen = {key: chosen[key] for key in heapq.nsmallest(count, chosen)}
    return [chosen[key] for key in heapq.nsmallest(count, chosen)]


def text_content(text: str) -> str:
    """What two copies of a sentence share, however they are spaced, cased or accented in Unicode."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def splits_named(name: str) -> set[str]:
    """Those of `train`, `val` and `test` that a file's or folder's name has a word for, as in `myTestSet2016.csv`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", PurePath(name).name)
    stems = (re.sub("(set|data|s)$", "", word.lower()) for word in words)
    return {SPLITS[stem] for stem in stems if stem in SPLITS}
