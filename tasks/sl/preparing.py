"""Encoding game files for the cache. It keeps every readable order, so one cache serves all row filters."""

import enum
import hashlib
import json
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from common.cli.errors import InputError
from common.data import cache
from common.data.skipped import Skipped
from common.logs import log, progress
from tasks.sl import reading
from tasks.sl.board import POWERS
from tasks.sl.orders import vocabulary
from tasks.sl.positions import History, Position
from tasks.sl.reading import BadFile, NamedGame, Unreadable
from tasks.sl.workers import in_parallel

CHUNK = 2048  # numbers compressed together: a few positions
LOG_SECONDS = 30


class Tolerance(enum.IntEnum):
    """What may be skipped, and counted, instead of stopping the command."""

    NOTHING = 0
    BAD_GAMES = 1
    BAD_FILES = 2  # and bad games


class Encoded(NamedTuple):
    names: list[str]  # its id, and the one in its file's name
    place: str
    arrays: dict[str, np.ndarray]  # each with a row for each position, or one for the game; none without a position
    orders: Counter[str]
    unreadable_orders: list[str]


def build(draft: cache.Draft, files: Sequence[str], args: Namespace, tolerance: Tolerance, limit: int | None) -> None:
    names: list[list[str]] = []
    fingerprints: set[int] = set()
    orders: Counter[str] = Counter()
    skipped = Skipped()
    positions = unreadable_games = 0
    began = logged_at = time.monotonic()
    vocabulary()  # once, for all workers to inherit
    pieces = (piece for path in files for piece in reading.cut(path, args.encoding))
    results = in_parallel(_encode_piece, pieces, args.num_dataloader_workers)
    with closing(results), progress(None, "preparing", "phases") as bar:
        for game in (game for games in results for game in games):
            _refuse_faults(game, tolerance)
            if isinstance(game, BadFile):
                skipped.note("file(s) cannot be read to their end", game.message)
            elif isinstance(game, Unreadable):
                skipped.note(f"game(s) skipped ({game.reason})", game.message)
                unreadable_games += 1
            elif not game.arrays:
                skipped.note("game(s) skipped (no phase was played)", game.place)
            elif (fingerprint := int(game.arrays["fingerprint"][0])) in fingerprints:
                skipped.note("game(s) skipped (same as an earlier game)", game.place)
            else:
                count = len(game.arrays["phase"])
                for name, rows in (game.arrays | {"game": np.full(count, len(names), np.int32)}).items():
                    draft.append(name, rows, CHUNK, compression="lzf", shuffle=True)
                fingerprints.add(fingerprint)
                names.append(game.names)
                orders += game.orders
                positions += count
                bar.update(count)
            if bar.disable and time.monotonic() - logged_at > LOG_SECONDS:
                logged_at = time.monotonic()
                log.info("preparing: %s games so far", f"{len(names):,}")
            if len(names) == limit:
                break
    draft["about"] = json.dumps({"names": names, "orders": orders, "unreadable_games": unreadable_games})
    draft["skipped"] = skipped.to_json()
    log.info("prepared %s phases, %.0f a second", f"{positions:,}", positions / (time.monotonic() - began))


def _refuse_faults(game: Encoded | Unreadable | BadFile, tolerance: Tolerance) -> None:
    if isinstance(game, BadFile) and tolerance < Tolerance.BAD_FILES:
        raise InputError(f"{game.message}. The file is cut off or damaged: fetch it again, mend it or move it away")
    if tolerance > Tolerance.NOTHING:
        return
    way_on = "A score covers all its games: mend or remove this one, or give --skip_unreadable to score the rest"
    if isinstance(game, Unreadable):
        raise InputError(f"{game.message}. {way_on}")
    if isinstance(game, Encoded) and game.unreadable_orders:
        raise InputError(f"{game.place}: {game.unreadable_orders[0]}. {way_on}")


def _encode_piece(piece: reading.Piece | Unreadable | BadFile) -> list[Encoded | Unreadable | BadFile]:
    return [_encode(entry) if isinstance(entry, NamedGame) else entry for entry in reading.parse(piece)]


def _encode(entry: NamedGame) -> Encoded:
    game = entry.game
    history = History()
    positions = []
    notes = []
    for phase in game.phases[:-1]:
        position, noted, orders = history.read(phase)
        history.note(position, orders)
        positions.append(position)
        notes.append(noted)
    arrays: dict[str, np.ndarray] = {}
    if positions:
        records = [position.pack() for position in positions]
        joined = np.concatenate(records)
        centres = game.phases[-1].state.centre_counts().astype(np.int8)
        arrays = {
            "records": joined,
            "size": np.array([len(record) for record in records], np.int64),
            "phase": np.array([position.phase for position in positions], np.int16),
            "content": np.array([_content(position) for position in positions], np.uint64),
            "notes": np.array(notes, np.uint8),
            "steps": np.array(
                [np.bincount(position.powers, minlength=len(POWERS)) for position in positions], np.uint8
            ),
            "next_centres": np.array([phase.state.centre_counts() for phase in game.phases[1:]], np.int8),
            "centres": centres[None],
            "draw_size": np.array([game.draw_size], np.uint8),
            "press": np.array([game.press], np.uint8),
            "fingerprint": np.array([hash_of(joined.tobytes() + centres.tobytes())], np.uint64),
        }
    return Encoded([game.id, entry.name], game.place, arrays, history.tally, history.unreadable[:1])


def _content(position: Position) -> int:
    """Of the phase, the board and the orders given, but not of what went before, which an excerpt lacks."""
    return hash_of(np.concatenate([[position.phase], position.board.ravel(), position.targets]).tobytes())


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
