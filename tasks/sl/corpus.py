"""The cached positions of some game files."""

import functools
import json
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.data import cache
from common.data.skipped import Skipped
from common.logs import log
from tasks.sl import preparing, reading
from tasks.sl.positions import Position
from tasks.sl.preparing import Tolerance

SHOWN_FILES = 3


class Corpus:
    """Positions are read one at a time. The index in memory takes about 60 bytes for each."""

    def __init__(self, files: Sequence[str], args: Namespace, tolerance: Tolerance, limit: int | None = None) -> None:
        self.files = files
        contents = [(reading.name_of(path), cache.digest(path, Path(args.cache_dir))) for path in files]
        inputs = [contents, tolerance, limit]
        build = functools.partial(preparing.build, files=files, args=args, tolerance=tolerance, limit=limit)
        self.key = cache.key_for(args, inputs, build)
        self._file = cache.cached(args, "sl", inputs, build)
        about = json.loads(self._file["about"][()])
        self.names: list[list[str]] = about["names"]
        self.orders = about["orders"]
        self.unreadable_games = about["unreadable_games"]
        self.skipped = Skipped.from_json(self._file["skipped"][()])
        self._records = self._file.get("records")
        self._starts = np.append(0, self._column("size").cumsum())
        # Of each position:
        self.game = self._column("game")
        self.phase = self._column("phase")
        self.content = self._column("content")
        self.notes = self._column("notes")  # (positions, 7)
        self.steps = self._column("steps")  # (positions, 7)
        self.next_centres = self._column("next_centres")  # (positions, 7) how many each power has after it
        # Of each game:
        self.centres = self._column("centres")
        self.draw_size = self._column("draw_size")
        self.press = self._column("press")
        self.fingerprint = self._column("fingerprint")
        self.bounds = self.game.searchsorted(np.arange(len(self.names) + 1))  # of its positions

    def _column(self, name: str) -> np.ndarray:
        return self._file[name][:] if self.names else np.zeros(0, np.uint64)

    def __getitem__(self, index: int) -> Position:
        return Position.unpack(self._records[self._starts[index] : self._starts[index + 1]])

    @property
    def origin(self) -> str:
        return ", ".join(self.files[:SHOWN_FILES]) + ", ..." * (len(self.files) > SHOWN_FILES)

    def report(self, title: str) -> None:
        sizes = f"{len(self.names):,} games with {len(self.game):,} positions"
        log.info("%s: read %s from %s", title, sizes, self.origin)
        for line in self.skipped.lines():
            log.warning("%s: %s", title, line)
        log.info("%s: orders: %s", title, listing(self.orders))


def listing(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common() if count) or "none"
