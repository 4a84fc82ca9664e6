"""The cache of photo features: for each backbone a folder of small HDF5 shards, indexed by the photos' content.

A shard is published as soon as it is full, so an interruption loses one at most, and new photos cost only their own.
Processes and launches share the work by claiming shards, outside any collective.
"""

import os
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.batches import chunks
from common.cli.errors import InputError
from common.data import cache
from common.logs import log, progress
from common.storage.lock import BusyError, Lock
from tasks.caption.backbone import Backbone
from tasks.caption.photos import Photo, UnreadableError

SHARD = 128  # photos
LOG_SECONDS = 60
DECODING_THREADS = 8


class _Array(NamedTuple):
    """Where a shard keeps an array. Rows are read without HDF5, so that no shard has to stay open."""

    path: Path
    offset: int
    shape: tuple[int, ...]

    def row(self, index: int) -> np.ndarray:
        size = int(np.prod(self.shape))
        return np.fromfile(self.path, "<f2", size, offset=self.offset + 2 * size * index).reshape(self.shape)


class FeatureStore:
    def __init__(self, args: Namespace, backbone: Backbone) -> None:
        self.args = args
        self.backbone = backbone
        self.cache_dir = Path(args.cache_dir)
        key = cache.key_for(args, backbone.stored["key"], self._extract, without=["encoding"])
        self.folder = self.cache_dir / f"caption-features-{key}"
        self.places: dict[str, tuple[_Array, _Array, int]] = {}
        self.unreadable: dict[str, str] = {}  # digest -> cause
        self._indexed: set[Path] = set()

    def __getitem__(self, digest: str) -> tuple[np.ndarray, np.ndarray]:
        whole, cells, row = self.places[digest]
        return whole.row(row), cells.row(row)

    def fill(self, photos: dict[str, Photo]) -> None:
        """Extract whichever of these photos, given by digest, the store lacks."""
        began = logged = time.monotonic()
        self._refresh()
        if not (lacking := len(self._lacking(list(photos)))):
            return
        log.info("extracting the features of %s photos with %s", f"{lacking:,}", self.backbone.stored["name"])
        cache.tell_of_new_flags(self.args)
        with progress(None, "extracting", "photos", total=lacking) as bar:
            while groups := [group for group in chunks(photos, SHARD) if self._lacking(group)]:
                left = [len(self._lacking(group)) for group in groups]
                for number, group in enumerate(groups):
                    self._claim_and_extract(group, photos)
                    left[number] = len(self._lacking(group))
                    done = lacking - sum(left)
                    bar.update(done - bar.n)
                    if bar.disable and time.monotonic() - logged > LOG_SECONDS:
                        logged = time.monotonic()
                        minutes_left = (logged - began) / 60 * (lacking - done) / max(1, done)
                        log.info("extracted %s of %s photos; %.0f min left", f"{done:,}", f"{lacking:,}", minutes_left)
                if any(left):  # another process has them
                    time.sleep(cache.WAIT_SECONDS)
        log.info("extraction took %.1f min", (time.monotonic() - began) / 60)

    def _lacking(self, digests: Sequence[str]) -> list[str]:
        return [digest for digest in digests if digest not in self.places and digest not in self.unreadable]

    def _claim_and_extract(self, group: list[str], photos: dict[str, Photo]) -> None:
        try:
            lock = Lock(self.folder / f".lock-{cache.key_of(group)}")
        except BusyError:
            self._refresh()
            return
        except OSError as error:  # a prepared cache that is read-only lacks only the photos that cannot be read
            if list(self._pixels({digest: photos[digest] for digest in self._lacking(group)})):
                raise InputError(
                    f"{self.folder}: lacks some features, and cannot take them ({error.strerror}); "
                    "use another --cache_dir"
                ) from error
            return
        try:
            self._refresh()
            if lacking := self._lacking(group):
                self._extract({digest: photos[digest] for digest in lacking})
                self._refresh()
        finally:
            lock.release()

    def _pixels(self, photos: dict[str, Photo]) -> Iterator[tuple[str, np.ndarray]]:
        """Those that can be read. Threads decode them ahead of the backbone; Pillow lets go of the GIL."""
        # The threads change the warning filters, which are global, in any order; this puts them back.
        with warnings.catch_warnings(), ThreadPoolExecutor(min(DECODING_THREADS, os.cpu_count() or 1)) as threads:
            warnings.filterwarnings("ignore", module="PIL")
            decoded = {digest: threads.submit(self._pixels_of, photo) for digest, photo in photos.items()}
            for digest, future in decoded.items():
                try:
                    yield digest, future.result()
                except UnreadableError as error:
                    self.unreadable[digest] = str(error)

    def _pixels_of(self, photo: Photo) -> np.ndarray:
        return self.backbone.pixels(photo.open())

    def _extract(self, photos: dict[str, Photo]) -> None:
        digests = []
        parts = []
        for batch in chunks(self._pixels(photos), self.backbone.batch_size):
            digests += [digest for digest, _ in batch]
            parts.append(self.backbone.features([pixels for _, pixels in batch]))

        def build(file: cache.Draft) -> None:
            file["digests"] = np.array(digests, "S")
            for name, arrays in zip(("whole", "cells"), zip(*parts, strict=True), strict=True):
                file[name] = np.concatenate(arrays).astype("<f2")

        if digests:
            cache.write(self.folder / f"{cache.key_of(digests)}.h5", self.cache_dir, build)

    def _refresh(self) -> None:
        for path in sorted(set(self.folder.glob("[0-9a-f]*.h5")) - self._indexed):
            if (file := cache.open_sound(path, self.cache_dir)) is None:
                continue  # damaged, so its photos are extracted again
            with file:
                whole, cells = (
                    _Array(path, file[name].id.get_offset(), file[name].shape[1:]) for name in ("whole", "cells")
                )
                self.places |= {digest.decode(): (whole, cells, row) for row, digest in enumerate(file["digests"][:])}
            self._indexed.add(path)
