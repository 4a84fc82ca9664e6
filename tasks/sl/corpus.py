"""Game files as an HDF5 cache of positions. It keeps every readable order, so one cache serves all row filters."""

import collections
import hashlib
import json
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import h5py
import numpy as np

from common import cache, signals
from common.errors import InputError
from common.logs import log, progress
from tasks.sl import reading
from tasks.sl.board import POWERS
from tasks.sl.engine import BadGame, Game
from tasks.sl.orders import vocabulary
from tasks.sl.positions import History, Position

T = TypeVar("T")
R = TypeVar("R")
VERSION = 1
CHUNK = 2048  # numbers compressed together: a few positions
LOG_SECONDS = 30
WITHOUT_WORKERS = 8  # so many tasks are done before any process is started for the rest


class Encoded(NamedTuple):
    names: list[str]  # its id, and the one in its file's name
    positions: dict[str, np.ndarray]
    whole: dict[str, np.ndarray]  # one row each
    orders: Counter[str]


class Skipped(NamedTuple):
    reason: str
    example: str


class Corpus:
    """Positions are read one at a time. The index in memory takes about 40 bytes for each."""

    def __init__(
        self, paths: Sequence[str], cache_dir: Path, limit: int | None, workers: int | None, ignored: Sequence[str]
    ) -> None:
        files, self.other_files = reading.list_files(paths, ignored)
        contents = [(reading.name_of(path), cache.digest(path, cache_dir)) for path in files]
        self.key = cache.key_of([VERSION, contents, limit])
        self._file = cache.cached(cache_dir, "sl", self.key, lambda file: _build(file, files, paths, limit, workers))
        self._records = self._file["records"]
        self._starts = np.append(0, self._file["size"][:].cumsum())
        # Of each position:
        self.game, self.phase = self._file["game"][:], self._file["phase"][:]
        self.notes, self.steps = self._file["notes"][:], self._file["steps"][:]  # (positions, 7)
        # Of each game:
        self.centres, self.draw_size = self._file["centres"][:], self._file["draw_size"][:]
        self.fingerprint = self._file["fingerprint"][:]
        about = json.loads(self._file["about"][()])
        self.names: list[list[str]] = about["names"]
        self._skipped, self.orders = about["skipped"], about["orders"]

    def __getitem__(self, index: int) -> Position:
        return Position.unpack(self._records[self._starts[index] : self._starts[index + 1]])

    def trails(self, ids: Collection[str]) -> dict[int, list[int]]:
        """For each game with one of these ids, a hash of how it had gone by each of its positions."""
        found: dict[int, list[int]] = {}
        for game in (game for game, names in enumerate(self.names) if names[0] in ids):
            trail, found[game] = hash(self.names[game][0]), []
            for index in range(*self.game.searchsorted([game, game + 1])):
                trail = hash((trail, self._records[self._starts[index] : self._starts[index + 1]].tobytes()))
                found[game].append(trail)
        return found

    def latest(self) -> np.ndarray:
        """(games,) False for a game that is only the beginning of another: each save of a game appends a copy."""
        trails = self.trails({name for name, count in Counter(each[0] for each in self.names).items() if count > 1})
        went_on = {step for trail in trails.values() for step in trail[:-1]}
        return np.array([game not in trails or trails[game][-1] not in went_on for game in range(len(self.names))])

    def also_in(self, other: "Corpus") -> np.ndarray:
        """(games,) True for those that the other has, whole or at another stage."""
        ids = {each[0] for each in self.names} & {each[0] for each in other.names}
        theirs, shared = other.trails(ids).values(), np.isin(self.fingerprint, other.fingerprint)
        steps, ends = {step for trail in theirs for step in trail}, {trail[-1] for trail in theirs}
        for game, trail in self.trails(ids).items():
            shared[game] |= trail[-1] in steps or not ends.isdisjoint(trail)
        return shared

    def report(self, title: str) -> None:
        log.info("%s: read %s games with %s positions", title, f"{len(self.names):,}", f"{len(self.game):,}")
        for reason, (count, example) in self._skipped.items():
            log.warning("%s: skipped %s (%s); the first is %s", title, f"{count:,}", reason, example)
        if self.other_files:
            count, example = len(self.other_files), self.other_files[0]
            log.info("%s: passed over %d files that are not named as games, such as %s", title, count, example)
        log.info("%s: orders: %s", title, listing(self.orders))


def listing(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common() if count) or "none"


def _build(file: h5py.File, files: Sequence[str], paths: Sequence[str], limit: int | None, workers: int | None) -> None:
    names, seen, orders = list[list[str]](), set[int](), Counter[str]()
    skipped: dict[str, list[Any]] = {}
    positions, began = 0, time.monotonic()
    logged_at = began
    vocabulary()  # once, for all workers to inherit
    results = in_parallel(_encode_piece, _pieces(files), workers)
    with closing(results), progress(None, "preparing", "phases") as bar:
        for game in (each for some in results for each in some):
            if isinstance(game, Encoded) and int(game.whole["fingerprint"][0]) in seen:
                game = Skipped("same as an earlier game", f"game {game.names[0]!r}")
            if isinstance(game, Skipped):
                skipped.setdefault(game.reason, [0, game.example])[0] += 1
                continue
            count = len(game.positions["phase"])
            _append(file, game.positions | game.whole | {"game": np.full(count, len(names), np.int32)})
            seen.add(int(game.whole["fingerprint"][0]))
            names.append(game.names)
            orders += game.orders
            positions += count
            bar.update(count)
            if bar.disable and time.monotonic() - logged_at > LOG_SECONDS:
                logged_at = time.monotonic()
                log.info("preparing: %s games so far", f"{len(names):,}")
            if len(names) == limit:
                break
    if not names:
        causes = "; ".join(f"{count} {reason}, first {example}" for reason, (count, example) in skipped.items())
        raise InputError(f"{', '.join(paths)}: no usable game ({causes or 'no file holds any'})")
    file["about"] = json.dumps({"names": names, "skipped": skipped, "orders": orders})
    log.info("prepared %s phases, %.0f a second", f"{positions:,}", positions / (time.monotonic() - began))


def _append(file: h5py.File, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if name not in file:
            rest = array.shape[1:]
            options = {"maxshape": (None, *rest), "chunks": (CHUNK, *rest), "compression": "lzf", "shuffle": True}
            file.create_dataset(name, (0, *rest), array.dtype, **options)
        dataset = file[name]
        dataset.resize(len(dataset) + len(array), axis=0)
        dataset[-len(array) :] = array


def _pieces(files: Sequence[str]) -> Iterator[reading.Piece | Skipped]:
    for path in files:
        try:
            yield from reading.cut(path)
        except InputError as error:
            yield Skipped("file that cannot be read to its end", str(error))


def _encode_piece(piece: reading.Piece | Skipped) -> list[Encoded | Skipped]:
    if isinstance(piece, Skipped):
        return [piece]
    results: list[Encoded | Skipped] = []
    for where, game, name in reading.parse(piece):
        if isinstance(game, BadGame):
            results.append(Skipped(game.reason, f"{where}: {game.detail}"))
        elif len(game.phases) < 2:
            results.append(Skipped("no phase was played", where))
        else:
            results.append(_encode(game, name))
    return results


def _encode(game: Game, name: str) -> Encoded:
    history, positions, notes = History(), [], []
    for phase in game.phases[:-1]:
        position, noted, orders = history.read(phase)
        history.note(position, orders)
        positions.append(position)
        notes.append(noted)
    records = [position.pack() for position in positions]
    joined, centres = np.concatenate(records), game.phases[-1].state.centre_counts().astype(np.int8)
    fingerprint = hashlib.blake2b(joined.tobytes() + centres.tobytes(), digest_size=8).digest()
    by_position = {
        "records": joined,
        "size": np.array([len(record) for record in records], np.int64),
        "phase": np.array([position.phase for position in positions], np.int16),
        "notes": np.array(notes, np.uint8),
        "steps": np.array([np.bincount(each.powers, minlength=len(POWERS)) for each in positions], np.uint8),
    }
    whole: dict[str, np.ndarray] = {
        "centres": centres[None],
        "draw_size": np.array([game.draw_size], np.uint8),
        "fingerprint": np.frombuffer(fingerprint, np.uint64),
    }
    return Encoded([game.id, name], by_position, whole, history.tally)


def in_parallel(work: Callable[[T], R], tasks: Iterable[T], workers: int | None) -> Generator[R, None, None]:
    """`map` on so many processes, or on every core, reading only a few tasks ahead."""
    workers = workers or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
    remaining = iter(tasks)
    for done, task in enumerate(remaining, 1):
        yield work(task)
        if workers > 1 and done == WITHOUT_WORKERS:
            break
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool, running = ProcessPoolExecutor(workers, context, _serve_parent), collections.deque[Future[R]]()
    try:
        for task in remaining:
            running.append(pool.submit(work, task))
            if len(running) > 4 * workers:
                yield running.popleft().result()
        yield from (each.result() for each in running)
    finally:
        pool.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    """A worker leaves stop signals to its parent, and does not outlive it."""
    signals.leave_to_parent()

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
