"""The user's paths: no output replaces an input, and none is given away in what people share.

Flags name most of a command's files, and those are checked before it starts. The rest (found in a folder, listed in
another file, stored with a model) are checked when they are opened, which is before any output is published.
"""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import InputError

Identity = tuple[int, int]  # device and inode, which all names of a file share


class _Ledger(NamedTuple):
    read: dict[Identity, str]
    written: dict[Identity, str]


_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """The span of one command. Outside it, as in a notebook, nothing is noted."""
    token = _ledger.set(_Ledger({}, {}))
    try:
        yield
    finally:
        _ledger.reset(token)


def note_read(path: str | Path, flag: str = "input") -> None:
    """Call this before opening a user's file in any way that `common/` does not provide. `-` is standard input."""
    ledger = _ledger.get()
    if ledger and (identity := _identity(0 if path == "-" else path)):
        ledger.read.setdefault(identity, f"{flag} {path}")
        _refuse_overlap(ledger, identity)


def note_written(path: str | Path, flag: str = "the output") -> None:
    ledger = _ledger.get()
    if ledger and (identity := _identity(path)):
        ledger.written.setdefault(identity, f"{flag} {path}")
        _refuse_overlap(ledger, identity)


def _refuse_overlap(ledger: _Ledger, identity: Identity) -> None:
    if identity in ledger.read and identity in ledger.written:
        raise InputError(f"{ledger.written[identity]} would overwrite the {ledger.read[identity]}; name another file")


def _identity(path: str | Path | int) -> Identity | None:
    """None unless it is a regular file: nothing else has content to lose."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def hidden(setting: Any) -> Any:
    """Settings with each absolute path as `<digest>/name`, which tells paths apart but not where they lead."""
    if isinstance(setting, dict):
        return {name: hidden(value) for name, value in setting.items()}
    if isinstance(setting, list):
        return [hidden(value) for value in setting]
    if isinstance(setting, str):
        return ",".join(map(_hidden_path, setting.split(",")))  # a flag may list files between commas
    return setting


def has_hidden(setting: Any) -> bool:
    return bool(re.search("<[0-9a-f]{8}>/", str(setting)))


def _hidden_path(text: str) -> str:
    if not os.path.isabs(text.strip()):
        return text
    return f"<{hashlib.sha256(os.fsencode(text)).hexdigest()[:8]}>/{Path(text).name}"
