"""Who plays: the names that `--opponent` and `--players` take."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from common.cli import user_code
from common.cli.errors import InputError
from common.storage import paths
from tasks.sl import bots, play, programs
from tasks.sl.board import POWERS
from tasks.sl.play import Player

SELF, SEARCH = "self", "search"  # `--model`, without search and with it
WORDS = SELF, SEARCH, *bots.BOTS


def is_program(name: str) -> bool:
    return ".py:" in name.lower() or name.lower().endswith(".py")


def searches(name: str) -> bool:
    return name.lower().partition(":")[0] == SEARCH


def paths_in(name: str) -> list[str]:
    if name.lower() in WORDS:
        return []
    if is_program(name):
        return user_code.paths_in(name)
    return [name.partition(":")[2] if searches(name) else name]


def names(args: Namespace) -> list[str]:
    """Of the seven seats."""
    if args.players and (args.search or "opponent" in args.typed):
        raise InputError("--players names every seat, so leave out --opponent and --search; a seat may be `search`")
    listed = args.players or [SEARCH if args.search else SELF, args.opponent]
    if len(listed) not in (2, len(POWERS)):
        raise InputError(f"--players takes two names, for one against six, or seven; not {len(listed)}")
    listed = [name.lower() if name.lower() in WORDS else name for name in listed]
    if "model" in args.typed and not {SELF, SEARCH} & {*listed}:
        raise InputError("--model would have no seat; name one of --players `self` or `search`")
    return listed + listed[1:] * (len(POWERS) - len(listed))


def players(args: Namespace, model_agent: Callable[[str | None, bool], bots.Agent]) -> list[Player]:
    """`model_agent` is given a model's path, and whether it searches."""
    flag = "players" if args.players else "opponent"

    def agent(name: str) -> bots.Agent:
        if name in bots.BOTS:
            return bots.BOTS[name]
        if name in (SELF, SEARCH):
            return model_agent(args.model, searches(name))
        if is_program(name) and user_code.file_of(name):
            return programs.agent(name, flag)
        (path,) = paths_in(name)
        if not Path(path).exists():
            raise InputError(f"--{flag} {name}: is no model, no file.py:function, nor one of {', '.join(WORDS)}")
        return model_agent(path, searches(name))

    seats = names(args)
    by_name = {name: Player(_shown(name), agent(name)) for name in dict.fromkeys(seats)}
    return [by_name[name] for name in seats]


def _shown(name: str) -> str:
    """Saved games are shared, so they do not say where an absolute path leads."""
    prefix = name[: len(SEARCH) + 1] if searches(name) else ""
    return prefix + paths.hidden(name.removeprefix(prefix))


def games_at_once(args: Namespace) -> int:
    """Slow players go game by game, so that a stop loses little; and a program may keep notes on its game."""
    return 1 if any(searches(name) or is_program(name) for name in names(args)) else play.AT_ONCE
