"""Games as plain records, and what the `diplomacy` package says of them: legal orders and adjudication."""

import functools
from typing import Any, NamedTuple

import numpy as np

from common.cli.errors import require
from tasks.sl.board import POWERS, standard_map

COMPLETED = "COMPLETED"


class State(NamedTuple):
    """Each list has an entry for each power."""

    name: str  # such as S1901M
    units: list[list[str]]
    dislodged: list[dict[str, list[str]]]  # unit -> where it may retreat to
    centres: list[list[str]]

    def centre_counts(self) -> np.ndarray:
        return np.array([len(power_centres) for power_centres in self.centres])


class Phase(NamedTuple):
    state: State
    orders: list[list[str]]  # as recorded


class Game(NamedTuple):
    id: str
    phases: list[Phase]
    draw_size: bool = False  # scored so, and not by sum of squares
    press: bool = True
    place: str = "a game"  # its file and line, for messages


class BadGame(ValueError):
    """`reason` is one of a few, to count by."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail


def new_game(game_id: str = "game") -> Any:
    return require("diplomacy", "sl").Game(game_id=game_id)


def state_of(game: Any) -> State:
    powers = [game.powers[name] for name in POWERS]
    return State(
        game.get_current_phase(),
        [list(power.units) for power in powers],
        [{unit: list(places) for unit, places in power.retreats.items()} for power in powers],
        [list(power.centers) for power in powers],
    )


def game_at(state: State) -> Any:
    game = new_game()
    game.set_state({
        "name": state.name,
        "units": {name: [*units, *(f"*{unit}" for unit in dislodged)]
                  for name, units, dislodged in zip(POWERS, state.units, state.dislodged, strict=True)},
        "retreats": dict(zip(POWERS, state.dislodged, strict=True)),
        "centers": dict(zip(POWERS, state.centres, strict=True)),
    })  # fmt: skip
    return game


def give_orders(game: Any, orders: list[list[str]]) -> None:
    for power, power_orders in zip(POWERS, orders, strict=True):
        game.set_orders(power, power_orders)


def saved_form(game: Any) -> dict[str, Any]:
    return require("diplomacy.utils.export", "sl").to_saved_game_format(game)


def legal_orders(state: State) -> dict[str, list[str]]:
    """By location, in no fixed order. It equals `game_at(state).get_all_possible_orders()`, without the set-up."""
    game = _lister()
    game.set_current_phase(state.name)
    for name, units, dislodged, centres in zip(POWERS, state.units, state.dislodged, state.centres, strict=True):
        power = game.powers[name]
        power.units = units
        power.retreats = dislodged
        power.centers = centres
    game.clear_cache()
    return game.get_all_possible_orders()


@functools.cache
def _lister() -> Any:
    class RememberingMap:
        """Listing one position asks the map some ten thousand questions, whose answers never change."""

        def __getattr__(self, name: str) -> Any:
            value = getattr(standard_map(), name)
            setattr(self, name, functools.cache(value) if callable(value) else value)
            return getattr(self, name)

    class Lister(require("diplomacy", "sl").Game):  # type: ignore[misc]
        _abuts = staticmethod(functools.cache(standard_map().abuts))

    game = Lister()
    game.map = RememberingMap()
    return game
