"""Prepared data in HDF5: keyed by content, flags and code; built once for all processes; verified when opened."""

import contextlib
import hashlib
import io
import json
import os
import time
from argparse import Namespace
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from common.cli import config, signals
from common.cli.errors import InputError, RunError
from common.cli.roles import Role
from common.logs import log
from common.storage import code, files, paths
from common.storage.lock import BusyError, Lock

WAIT_SECONDS = 0.2
NFS_SECONDS = 70
SETTLED_SECONDS = 2  # a file younger than this could change again within one tick of a coarse clock
SAMPLES, SAMPLE_BYTES = 32, 4096  # read at every opening, for damage that leaves a file's times alone


def key_of(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def recall(memo: Path) -> Any:
    """What `remember` stored; None if that is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        value, checksum = json.loads(memo.read_bytes())
        return value if key_of(value) == checksum else None
    return None


def remember(memo: Path, value: Any) -> None:
    """Store a JSON value that can be computed again, and so need not be stored in a cache that is read-only."""
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(memo, json.dumps([value, key_of(value)]))


def digest(name: str | Path, cache_dir: Path) -> str:
    """A hash of the file's content, remembered for as long as its size and times stay the same."""
    path = Path(name)
    paths.note_read(path)
    try:
        stat = path.stat()
        if not path.is_file():
            raise InputError(f"{name}: is not a regular file; training reads its data more than once")
        memo = cache_dir / "digests" / key_of([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        if known := recall(memo):
            return known
        content = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                content.update(block)
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}") from error
    result = content.hexdigest()[:16]
    if time.time() - stat.st_mtime > SETTLED_SECONDS:
        remember(memo, result)
    return result


class _Disk(io.FileIO):
    """Keeps a failed write from HDF5, which would crash on closing the file."""

    failure: OSError | None = None

    @signals.shielded
    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(data)

    @signals.shielded
    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0


class Draft(h5py.File):
    """A cache file that is being built."""

    def __init__(self, disk: _Disk) -> None:
        super().__init__(disk, "w")
        self._disk = disk

    def append(self, name: str, rows: np.ndarray, chunk: int, **options: Any) -> None:
        """Add rows to a dataset, which the first call makes. HDF5 reads `chunk` rows at a time."""
        if name not in self:
            row = rows.shape[1:]
            self.create_dataset(name, (0, *row), rows.dtype, maxshape=(None, *row), chunks=(chunk, *row), **options)
        dataset = self[name]
        dataset.resize(len(dataset) + len(rows), axis=0)
        if len(rows):
            dataset[-len(rows) :] = rows
        signals.send_postponed()
        if self._disk.failure:  # there is no point in preparing the rest
            raise self._disk.failure


def write(path: Path, cache_dir: Path, build: Callable[[Draft], None]) -> None:
    """Build an HDF5 file, and seal it with the checksums that `open_sound` asks for."""
    with files.atomic(path) as partial, _Disk(partial, "w+") as disk:
        try:
            with Draft(disk) as draft:
                build(draft)
        finally:
            if disk.failure:
                raise RunError(
                    f"{path}: could not be written ({disk.failure.strerror}); free space, or use --cache_dir"
                )
    files.write_text(path.with_suffix(".seal"), _checksums(path, cache_dir))


def open_sound(path: Path, cache_dir: Path) -> h5py.File | None:
    """None if the file is missing or damaged. It is read whole only if it has been touched since it last was."""
    with contextlib.suppress(OSError, InputError):
        _wait_if_listed(path.with_suffix(".seal"))
        _wait_if_listed(path)
        if path.with_suffix(".seal").read_bytes() == _checksums(path, cache_dir).encode():
            return h5py.File(path, "r", locking=False)
    return None


def _wait_if_listed(path: Path) -> None:
    """NFS remembers for up to a minute that a file was missing, though another node has written it since: nfs(5)."""
    deadline = time.monotonic() + NFS_SECONDS
    while not os.path.lexists(path) and path.name in os.listdir(path.parent) and time.monotonic() < deadline:
        time.sleep(WAIT_SECONDS)


def _checksums(path: Path, cache_dir: Path) -> str:
    sample = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for offset in np.linspace(0, max(0, path.stat().st_size - SAMPLE_BYTES), SAMPLES):
            file.seek(int(offset))
            sample.update(file.read(SAMPLE_BYTES))
    return f"{digest(path, cache_dir)} {sample.hexdigest()[:16]}\n"


def key_for(args: Namespace, inputs: Any, build: Callable[..., Any], without: Collection[str] = ()) -> str:
    """Of all that prepared data can depend on: `inputs`, the flags whose role says so, and the code around `build`.

    `inputs` are JSON values, with the files' digests among them. `without` names flags that only a later stage reads.
    """
    settings = {name: value for name, value in config.settings_of(args, Role.CACHED).items() if name not in without}
    return key_of([inputs, settings, _digests_of_files(args, settings), code.digest_around(build)])


def _new_flags(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in config.settings_of(args).items() if name not in args.roles}


def tell_of_new_flags(args: Namespace) -> None:
    """Before data is prepared, since they may be the reason."""
    if names := _new_flags(args):
        log.info("without a role, --%s is a part of the cache's key; see common/cli/roles.py", ", --".join(names))


def digests_of_new_flags(args: Namespace) -> dict[str, str]:
    """Of the files that flags without a role name. No task knows of them, so none has looked at their content."""
    return _digests_of_files(args, _new_flags(args))


def _digests_of_files(args: Namespace, settings: dict[str, Any]) -> dict[str, str]:
    digests = {}
    for name, value in settings.items():
        values = value if isinstance(value, list) else [value]
        named_files = [path for path in values if isinstance(path, str) and os.path.isfile(path)]
        if named_files and name not in args.not_inputs:
            digests[name] = key_of([digest(path, Path(args.cache_dir)) for path in named_files])
    return digests


def cached(
    args: Namespace, name: str, inputs: Any, build: Callable[[Draft], None], without: Collection[str] = ()
) -> h5py.File:
    """Open the file whose key is as in `key_for`, calling `build` to fill it if need be.

    Processes wait for the builder by polling, outside any collective, so no time limit applies.
    """
    cache_dir = Path(args.cache_dir)
    path = cache_dir / f"{name}-{key_for(args, inputs, build, without)}" / "data.h5"
    if (ready := open_sound(path, cache_dir)) is not None:
        return ready
    lock = _wait_for_lock(path.parent)
    try:
        if (ready := open_sound(path, cache_dir)) is not None:
            return ready
        if path.exists():
            log.info("%s fails its checksum, and is prepared again", path)
        tell_of_new_flags(args)
        files.remove_partials(path.parent)
        write(path, cache_dir, build)
        return h5py.File(path, "r", locking=False)
    finally:
        lock.release()


def _wait_for_lock(folder: Path) -> Lock:
    announced = False
    while True:
        try:
            return Lock(folder / ".lock")
        except BusyError as owner:
            if not announced:
                log.info("waiting for %s, which is preparing %s", owner, folder)
            announced = True
            time.sleep(WAIT_SECONDS)
        except OSError as error:
            raise InputError(
                f"{folder}: this data is not prepared, and cannot be ({error.strerror}); use another --cache_dir"
            ) from error
