"""Synthetic games: seven greedy bots, which give a random order now and then so that no two games are alike."""

import json
from pathlib import Path

from common import files
from common.lines import windows
from tasks.sl import bots, play

NOISE = 0.07
LAST_YEAR = 1905


def write(cache_dir: Path, count: int) -> str:
    path = cache_dir / f"sl-demo-{count}" / "games.jsonl"
    if not path.exists():
        _write(path, range(count))
    return str(path)


def write_unseen(cache_dir: Path, count: int) -> str:
    """One more game, to predict on."""
    path = cache_dir / f"sl-demo-{count}" / "unseen.json"
    _write(path, range(count, count + 1))
    return str(path)


def _write(path: Path, numbers: range) -> None:
    bot = bots.scripted(bots.steady_distance, NOISE)
    with files.open_output(str(path)) as file:
        for some in windows(numbers, play.AT_ONCE):
            for game in (json.loads(outcome.saved) for outcome in play.play(some, bot, bot, 0, LAST_YEAR)):
                for phase in game["phases"]:  # so that the file is the same each time it is made
                    phase["state"]["timestamp"] = 0
                file.write(json.dumps(game | {"id": f"synthetic_{game['id']}"}, sort_keys=True) + "\n")
