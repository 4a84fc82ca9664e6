"""Many games, shared out among the processes. Finished ones wait in the cache, so that a stop does not lose them."""

import contextlib
import json
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.batches import chunks, shard, unshard
from common.cli import command, config
from common.cli.errors import InputError
from common.data import cache
from common.distributed import World
from common.logs import log, progress
from common.storage import code, files
from common.storage.lock import BusyError, Lock
from tasks.sl import play, seats, standings
from tasks.sl.play import Outcome, Player

MAY_CHANGE = "games", "save_games", "cache_dir", "resume"
LOG_SECONDS = 60


def run(players: Sequence[Player], args: Namespace, world: World, script: str) -> None:
    """Play the games, and write them and the standings. They leave the cache only after that."""
    folder = world.on_main(lambda: Path(args.cache_dir, f"sl-play-{_key(args, script)}"))
    with contextlib.ExitStack() as stack:
        if world.is_main:
            stack.enter_context(_held(folder, args.resume == "restart"))
        # It is opened first, so that a name that cannot be written is refused before any game.
        saved = stack.enter_context(files.open_output(args.save_games)) if args.save_games and world.is_main else None
        _play_missing(players, folder, args, world)
        if not world.is_main:
            return
        outcomes = []
        for number in range(args.games):
            outcome, game = _path(folder, number).read_text(encoding="utf-8").splitlines()
            outcomes.append(Outcome(*json.loads(outcome)))
            if saved:
                saved.write(f"{game}\n")
    result = standings.summary(outcomes, [player.name for player in players])
    log.info("after %d games:\n%s", args.games, standings.table(result["players"]))
    command.write(args.output, world, [json.dumps(result)])
    shutil.rmtree(folder, ignore_errors=True)


def _play_missing(players: Sequence[Player], folder: Path, args: Namespace, world: World) -> None:
    missing = world.on_main(lambda: [number for number in range(args.games) if not _path(folder, number).exists()])
    done = args.games - len(missing)
    if done:
        log.info("going on after %d of %d games; to play them again, give --resume restart", done, args.games)
    logged_at = time.monotonic()
    with progress(None, "playing", "games", total=args.games, initial=done) as bar:
        for numbers in chunks(missing, seats.games_at_once(args) * world.size):
            own_games = play.play(shard(numbers, world.rank, world.size), players, args.seed, args.last_year)
            for number, played in zip(numbers, unshard(world.gather(own_games)), strict=True):
                if world.is_main:
                    files.write_text(_path(folder, number), f"{json.dumps(played.outcome)}\n{played.saved}\n")
            done += len(numbers)
            bar.update(len(numbers))
            if bar.disable and time.monotonic() - logged_at > LOG_SECONDS:
                logged_at = time.monotonic()
                log.info("played %d of %d games", done, args.games)


def _path(folder: Path, number: int) -> Path:
    return folder / f"game-{number}.jsonl"


@contextlib.contextmanager
def _held(folder: Path, restart: bool) -> Iterator[None]:
    files.make_folder(folder)
    try:
        lock = Lock(folder / "lock")
    except BusyError as error:
        raise InputError(f"{error} is playing these very games; for other games, give another --seed") from error
    try:
        for path in folder.glob("game-*") if restart else ():
            path.unlink()
        yield
    finally:
        lock.release()


def _key(args: Namespace, script: str) -> str:
    """Of all that a game depends on: the settings, our code, the models, and each program with its neighbours."""
    inputs: list[Path] = []
    for path in map(Path, args.paths_read):
        if path.is_dir():
            inputs += [path / "best.pth", path / "checkpoint.pth"]
        else:
            inputs += sorted(path.parent.glob("*.py")) if path.suffix.lower() == ".py" else [path]
    digests = [cache.digest(path, Path(args.cache_dir)) for path in inputs if path.is_file()]
    settings = {name: value for name, value in config.settings_of(args).items() if name not in MAY_CHANGE}
    return cache.key_of([settings, digests, code.digests(code.read_source(Path(script), "sl"))])
