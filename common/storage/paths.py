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

from common.cli.errors import InputError

Identity = tuple[int, int]  # device and inode, which all names of a file share


class _Use(NamedTuple):
    flag: str
    path: str | Path


class _Ledger(NamedTuple):
    read: dict[Identity, _Use]
    written: dict[Identity, _Use]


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
    if ledger := _ledger.get():
        _note(ledger, ledger.read, _Use(flag, path))


def note_written(path: str | Path, flag: str = "the output") -> None:
    if path != "-" and (ledger := _ledger.get()):
        _note(ledger, ledger.written, _Use(flag, path))


def _note(ledger: _Ledger, uses: dict[Identity, _Use], use: _Use) -> None:
    if not (identity := _identity(use.path)):
        return
    for earlier in ledger:  # a file that was replaced since has left its inode to another
        if identity in earlier and _identity(earlier[identity].path) != identity:
            del earlier[identity]
    uses.setdefault(identity, use)
    if (read := ledger.read.get(identity)) and (written := ledger.written.get(identity)):
        raise InputError(
            f"{written.flag} {written.path} would overwrite the {read.flag} {read.path}; name another file"
        )


def _identity(path: str | Path) -> Identity | None:
    """None unless it is a regular file: nothing else has content to lose."""
    try:
        status = os.stat(0 if path == "-" else path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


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
