"""Writes that are atomic and durable: a reader, or a crash, finds the old file or the whole new one."""

import contextlib
import itertools
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from xopen import xopen

from common.cli.errors import InputError
from common.data.lines import COMPRESSED
from common.storage import paths

PARTIAL = ".partial-"  # starts the name of every file that is still being written


@contextlib.contextmanager
def atomic(path: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path beside `path`. What is written there replaces `path` if the block succeeds.

    A file that is replaced hands on its permissions, before anything is written.
    """
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name[-50:]}")
    try:
        if path.exists():
            _create_like(partial, path.stat())
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            link(path, keep_old_as)
        partial.replace(path)
        _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _create_like(path: Path, old: os.stat_result) -> None:
    path.touch(0o600)
    with contextlib.suppress(OSError, AttributeError):  # not everyone may, and Windows cannot
        os.chown(path, -1, old.st_gid)
    with contextlib.suppress(OSError):  # some mounts have no permissions
        path.chmod(stat.S_IMODE(old.st_mode) | stat.S_IWUSR)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def link(source: Path, target: Path) -> None:
    """Give `source` a second name: a hard link where the file system has them, else a copy."""
    if target.exists() and target.samefile(source):
        return
    with atomic(target) as partial:
        partial.unlink(missing_ok=True)
        try:
            os.link(source, partial)
        except OSError:
            shutil.copy(source, partial)


def set_aside(path: Path) -> Path:
    """Move a file or folder to `<its name>.old-<n>`, which is returned."""
    names = (Path(f"{path}.old-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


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
    paths.note_written(path)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{name}: may not be written to; name another file")
    compression = path.suffix.lower()[1:] if path.suffix.lower() in COMPRESSED else None
    in_place = (path.exists() and not path.is_file()) or path.parent in (Path("/dev"), Path("/dev/fd"))
    with (
        contextlib.nullcontext(path) if in_place else atomic(path.resolve()) as target,
        target.open("wb") as raw,
        xopen(raw, "wt", threads=0, newline="\n", format=compression) as file,
    ):
        yield file


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
