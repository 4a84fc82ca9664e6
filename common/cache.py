"""Prepared data in HDF5, keyed by content, built once however many processes ask for it."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py

from common import files
from common.errors import InputError
from common.lock import BusyError, Lock
from common.logs import log

WAIT_SECONDS = 0.2
SETTLED_SECONDS = 2  # a file younger than this could change again within one tick of a coarse clock


def key_of(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def digest(name: str | Path, cache_dir: Path) -> str:
    """A hash of the file's content, remembered for as long as its size and times stay the same."""
    path = Path(name)
    try:
        stat = path.stat()
        if not path.is_file():
            raise InputError(f"{name}: is not a regular file; training reads its data more than once")
        memo = cache_dir / "digests" / key_of([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        if memo.exists():
            return memo.read_text()
        content = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                content.update(block)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}") from error
    result = content.hexdigest()[:16]
    if time.time() - stat.st_mtime > SETTLED_SECONDS:
        files.make_folder(memo.parent)
        files.write_text(memo, result)
    return result


def cached(cache_dir: Path, name: str, settings: Any, build: Callable[[h5py.File], None]) -> h5py.File:
    """Open the file made from `settings` (JSON values, digests among them), calling `build` to fill it if need be.

    Processes wait for the builder by polling, outside any collective, so no time limit applies.
    """
    folder = cache_dir / f"{name}-{key_of(settings)}"
    path = folder / "data.h5"
    waiting = False
    while (ready := _open(path)) is None:
        files.make_folder(folder)
        try:
            lock = Lock(folder / ".lock")
        except BusyError as owner:
            if not waiting:
                log.info("waiting for %s, which is preparing %s", owner, folder)
            waiting = True
            time.sleep(WAIT_SECONDS)
            continue
        try:
            if (ready := _open(path)) is not None:
                break
            files.remove_partials(folder)
            with files.atomic(path) as partial, h5py.File(partial, "w", locking=False) as file:
                build(file)
        finally:
            lock.release()
    return ready


def _open(path: Path) -> h5py.File | None:
    """None if the file is missing, or cut short so that it must be built again."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        return None
