"""What other files say about the games: players' ratings, and values for each phase."""

import math
import os
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from common.cli.errors import InputError
from common.data import cache
from common.data.json_values import json_file
from common.logs import log
from tasks.sl import reading
from tasks.sl.board import POWERS, phase_name
from tasks.sl.corpus import Corpus


class Seats(NamedTuple):
    """Arrays over games."""

    known: np.ndarray
    press: np.ndarray
    percentile: np.ndarray  # (games, 7) of the rating, among all seats of the metadata
    games_played: np.ndarray  # (games, 7)


def read_seats(path: str | None, names: Sequence[Sequence[str]], encoding: str = "utf-8") -> Seats:
    """For games that go by these names. The players of a game without metadata count as the best."""
    count = len(names)
    if not path:
        ones = np.ones((count, len(POWERS)))
        return Seats(np.zeros(count, bool), np.zeros(count, bool), ones, ones * math.inf)
    table = json_file(path, encoding)
    if not isinstance(table, dict) or not table or not all(isinstance(seat, dict) for seat in table.values()):
        raise InputError(f"{path}: expected a JSON object with an object for each game id")
    entries = {key: _upper(entry) for key, entry in table.items()}
    numbers = np.array([[_seat(entry, power, f"{path}: game {key!r}") for power in POWERS]
                        for key, entry in entries.items()])  # fmt: skip
    ratings = numbers[..., 0]
    ordered = np.sort(numbers[..., 0], axis=None)
    ranks = (ordered.searchsorted(ratings, "left") + ordered.searchsorted(ratings, "right") - 1) / 2
    press = np.array([_letters(entry.get("PRESS_TYPE")) != "nopress" for entry in entries.values()])
    row_of = {key: row for row, key in enumerate(entries)}
    rows = np.array(
        [next((row_of[name] for name in reversed(game_names) if name in row_of), -1) for game_names in names]
    )
    if (rows < 0).all():
        raise InputError(f"{path}: has none of the games; the first one's id is {names[0][0]!r}")
    known = rows >= 0
    percentile = np.where(known[:, None], ranks[rows] / (len(ordered) - 1), 1.0)
    return Seats(known, press[rows], percentile, np.where(known[:, None], numbers[rows, :, 1], math.inf))


def _letters(value: Any) -> str:
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", str(value)))).lower()


def _upper(table: Any) -> dict[str, Any]:
    return {key.upper(): value for key, value in table.items()} if isinstance(table, dict) else {}


def _seat(entry: dict[str, Any], power: str, where: str) -> list[float]:
    values = [_upper(entry.get(power)).get(key) for key in ("LOGIT_RATING", "TOTAL")]
    if not all(map(_is_number, values)):
        raise InputError(f"{where}: {power} needs the numbers `logit_rating` and `total`")
    return values  # type: ignore[return-value]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def value_files(folder: str, cache_dir: Path) -> tuple[dict[str, str], str]:
    """By game id, and a digest of them all."""
    if not os.path.isdir(folder):
        raise InputError(f"--value_dir {folder}: no such folder")
    files = {reading.name_of(path): path for path in reading.list_files([folder])[0]}
    return files, cache.key_of({name: cache.digest(path, cache_dir) for name, path in files.items()})


def read_values(corpus: Corpus, args: Namespace) -> h5py.Dataset:
    """(positions, 2, 7) SoS and DSS values from the files `game_<id>.json`; NaN where they have none."""
    folder = args.value_dir
    files, digest = value_files(folder, Path(args.cache_dir))

    def build(file: cache.Draft) -> None:
        values = file.create_dataset("values", (len(corpus.game), 2, len(POWERS)), "f4", fillvalue=np.nan)
        starts = corpus.bounds
        with_values = 0
        for game, names in enumerate(corpus.names):
            if path := files.get(names[1]) or files.get(names[0]):
                phases = [phase_name(number) for number in corpus.phase[starts[game] : starts[game + 1]]]
                game_values = _game_values(path, phases, args.encoding)
                values[starts[game] : starts[game + 1]] = game_values
                with_values += int(np.isfinite(game_values[:, 0, 0]).sum())
        if not with_values:
            raise InputError(f"--value_dir {folder}: has no values for these games, such as {corpus.names[0][0]!r}")
        values.attrs["found"] = with_values

    values = cache.cached(args, "sl-values", [corpus.key, digest], build)["values"]
    log.info(
        "%s has values for %d of %d positions; others keep final scores", folder, values.attrs["found"], len(values)
    )
    return values


def _game_values(path: str, phases: Sequence[str], encoding: str) -> np.ndarray:
    content = _upper(json_file(path, encoding))
    version = content.pop("VERSION", 1)
    keys = "SOS_VALUES_BY_PHASE", "DSS_VALUES_BY_PHASE"
    if not content or version not in (1, 2) or (version == 2 and not content.keys() >= set(keys)):
        raise InputError(f"{path}: expected phase -> power -> value, or version 2 with {' and '.join(keys).lower()}")
    tables = [_upper(content[key]) for key in keys] if version == 2 else [content, content]
    values = np.full((len(phases), 2, len(POWERS)), np.nan)
    for row, phase in enumerate(phases):
        if any(phase in table for table in tables):
            rows = [[_upper(table.get(phase)).get(power) for power in POWERS] for table in tables]
            if not all(_is_number(value) and 0 <= value <= 1 for row in rows for value in row):  # type: ignore[operator]
                raise InputError(f"{path}: {phase} needs a value from 0 to 1 for each power")
            values[row] = rows
    return values
