"""Tags: reserved tokens at the start of a source, which name its target language or its kind of text."""

import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import TypeVar

from common.cli.errors import InputError
from common.cli.flags import NONE_WORDS
from tasks.nmt.vocabulary import SPECIALS

T = TypeVar("T")
_NAME = re.compile(r"[\w.-]{1,50}")


def tag(value: str) -> str | None:
    """The type of a flag. `<de>` is `de`, and `de+bt` is two tags."""
    if value.lower() in NONE_WORDS:
        return None
    names = [name.strip("<>") for name in value.split("+")]
    if not all(_NAME.fullmatch(name) and f"<{name}>" not in SPECIALS for name in names):
        raise ArgumentTypeError(f"{value!r} is not a tag of letters, digits, dots and dashes, such as de or de+bt")
    return "+".join(names)


def for_each(values: Sequence[T], count: int, flag: str, what: str) -> list[T]:
    """A flag has one value for each of `count` sets, or one for all."""
    if len(values) not in (1, count):
        raise InputError(f"--{flag} has {len(values)} values for {count} {what}; give one for each, or one for all")
    return list(values) if len(values) == count else count * list(values)


def usual(corpus_tags: Sequence[str | None] | None, flag: str) -> str | None:
    """The tag of a source for which `flag` names none. Refuses if the training data leaves a choice."""
    choices = list(dict.fromkeys(corpus_tags or [None]))
    if None in choices:
        return None
    if len(choices) > 1:
        raise InputError(f"every training corpus has a tag, so give --{flag}: {' or '.join(map(str, choices))}")
    return choices[0]


def of_inputs(args: Namespace, count: int) -> list[str | None]:
    """For each `--input` of a stored model, whose settings `args` holds."""
    return for_each(args.tag or [usual(args.corpus_tags, "tag")], count, "tag", "inputs")
