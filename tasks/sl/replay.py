"""A game as one HTML page: the package's picture of each phase, with the orders and the curves of the scores.

The map is stored once, and each unit or arrow once however many phases have it. Users' text goes in as JSON, and the
page's script sets it as text.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from xml.dom import minidom

import numpy as np

from common.cli.errors import InputError
from common.logs import log
from tasks.sl import engine, spelling
from tasks.sl.board import POWERS, final_scores
from tasks.sl.engine import COMPLETED, Game, Phase
from tasks.sl.positions import History, Position

MOST_PHASES = 1000
LAYERS = "Layer2", "Layer1", "UnitLayer", "DislodgedUnitLayer", "HighestOrderLayer", "CurrentNote", "CurrentPhase"


def chosen_game(games: Iterable[Game], wanted: str | None) -> Game:
    """By its id, or else by its number from 1. Without a name there must be only one."""
    by_number = None
    count = 0
    for count, game in enumerate(games, 1):
        if game.id == wanted:
            return game
        if str(count) == (wanted or "1"):
            by_number = game
        elif wanted is None:
            raise InputError(f"{game.place}: is a second game; choose one by its id or number, as in --game 1")
    if by_number is None:
        raise InputError(f"--game {wanted}: is neither the id nor the number of one of these {count} games")
    return by_number


def positions_of(game: Game) -> list[Position]:
    """Of every phase, unless it is the game's end."""
    if len(game.phases) > MOST_PHASES:
        raise InputError(f"{game.place}: has {len(game.phases):,} phases, and a replay may have {MOST_PHASES:,}")
    history = History()
    positions = []
    for phase in (phase for phase in game.phases if phase.state.name != COMPLETED):
        position, _, orders = history.read(phase)
        history.note(position, orders)
        positions.append(position)
    if lost := history.unreadable + history.void:
        log.warning("%s: %d order(s) are listed, but not drawn or shown to a model: %s", game.place, len(lost), lost[0])
    return positions


def page(game: Game, values: Sequence[np.ndarray] | None) -> str:
    """`values` has the model's (7,) for each of `positions_of`."""
    pieces: dict[str, int] = {}
    frames = [_frame(phase, pieces) for phase in game.phases]
    if values is not None:
        final = final_scores(game.phases[-1].state.centre_counts())[int(game.draw_size)]
        for frame, shares in zip(frames, [*values, final], strict=False):
            frame["values"] = [round(float(share), 3) for share in shares]
    content = {"id": game.id, "powers": POWERS, "players": game.players, "frames": frames, "pieces": list(pieces)}
    parts = {
        "GAME": json.dumps(content, separators=(",", ":")).replace("<", "\\u003c"),
        "MAP": re.sub(r"(?s)<!--.*?-->|(?<=\n)\s+", "", _picture(game.phases[0]).toxml()),
    }
    template = Path(__file__).with_name("replay.html").read_text(encoding="utf-8")
    return re.sub(r"@(GAME|MAP)@", lambda match: parts[match[1]], template)


def _picture(phase: Phase) -> Any:
    """The `svg` element, with the legal orders."""
    state = phase.state
    game = engine.game_at(state)
    if state.name != COMPLETED:
        legal = engine.legal_orders(state)
        drawn = [spelling.legal_among(texts, state, power, legal) for power, texts in enumerate(phase.orders)]
        engine.give_orders(game, drawn)
    return minidom.parseString(game.render(incl_orders=True, incl_abbrev=True)).documentElement


def _frame(phase: Phase, pieces: dict[str, int]) -> dict[str, Any]:
    def numbered(texts: Iterable[str]) -> list[int]:
        return [pieces.setdefault(text, len(pieces)) for text in texts if text.strip()]

    by_id = {element.getAttribute("id"): element for element in _picture(phase).getElementsByTagName("*")}
    provinces = by_id["MapLayer"].getElementsByTagName("*")
    return {
        "name": phase.state.name,
        "orders": phase.orders,
        "centres": phase.state.centre_counts().tolist(),
        "layers": {name: numbered(child.toxml() for child in by_id[name].childNodes) for name in LAYERS},
        "colours": numbered(province.getAttribute("class") for province in provinces),
    }
