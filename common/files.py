"""Writes that are atomic and durable: a reader, or a crash, finds the old file or the whole new one."""

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from common.errors import InputError
from common.lines import COMPRESSORS

PARTIAL = ".partial-"  # starts the name of every file that is still being written


@contextlib.contextmanager
def atomic(path: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path beside `path`. What is written there replaces `path` if the block succeeds."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name[-100:]}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            link(path, keep_old_as)
        partial.replace(path)
        _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def link(source: Path, target: Path) -> None:
    """Give `source` a second name: a hard link where the file system has them, else a copy."""
    if target.exists() and target.samefile(source):
        return
    with atomic(target) as partial:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)


def remove_partials(folder: Path) -> None:
    """Clear away what a killed writer left. Only for whoever holds the folder's lock."""
    for path in folder.glob(f"{PARTIAL}*"):
        path.unlink(missing_ok=True)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot make this folder: {error.strerror}") from error


@contextlib.contextmanager
def open_output(name: str) -> Iterator[TextIO]:
    """UTF-8 text to standard output (`-`), or to a file that appears only when whole, compressed if named so."""
    path = Path(name)
    if name == "-":
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")  # type: ignore[union-attr]
        yield sys.stdout
        return
    if path.is_dir():
        raise InputError(f"{name}: is a folder; name a file to write")
    make_folder(path.parent)
    opener = COMPRESSORS.get(path.suffix.lower(), open)
    in_place = (path.exists() and not path.is_file()) or path.parent in (Path("/dev"), Path("/dev/fd"))
    with (
        contextlib.nullcontext(path) if in_place else atomic(path.resolve()) as target,
        opener(target, "wt", encoding="utf-8", newline="\n") as file,
    ):
        yield file


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
