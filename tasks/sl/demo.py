"""Synthetic games: seven greedy bots, which give a random order now and then so that no two games are alike."""

import hashlib
import json
from pathlib import Path

from common.batches import chunks
from common.data import cache
from common.storage import files
from tasks.sl import bots, play

NOISE = 0.07
LAST_YEAR = 1905


def write(cache_dir: Path, count: int) -> str:
    path = cache_dir / f"sl-demo-{count}" / "games.jsonl"
    memo = path.with_name("digest")
    if not path.exists() or cache.recall(memo) != _digest(path):
        _write(path, range(count))
        cache.remember(memo, _digest(path))
    return str(path)


def _digest(path: Path) -> str:
    """Not `cache.digest`, for which the file would be an input that may not be written again."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_unseen(folder: Path, count: int) -> str:
    """One more game, to predict on."""
    path = folder / "unseen.json"
    _write(path, range(count, count + 1))
    return str(path)


def _write(path: Path, numbers: range) -> None:
    bot = play.Player("steady", bots.scripted(bots.steady_distance, NOISE))
    seats = play.one_against_six(bot, bot)
    with files.open_output(str(path)) as file:
        for round_numbers in chunks(numbers, play.AT_ONCE):
            for game in (json.loads(played.saved) for played in play.play(round_numbers, seats, 0, LAST_YEAR)):
                del game["players"]  # stored runs know the file by its digest
                for phase in game["phases"]:  # so that the file is the same each time it is made
                    phase["state"]["timestamp"] = 0
                file.write(json.dumps(game | {"id": f"synthetic_{game['id']}"}, sort_keys=True) + "\n")
