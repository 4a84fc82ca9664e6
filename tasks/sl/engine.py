"""Games as plain records, and what the `diplomacy` package says of them: legal orders and adjudication."""

import copy
import functools
from collections.abc import Callable, Sequence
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
    players: Sequence[str] = ()  # who had each power, if that is known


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


def game_at(state: State, game_id: str = "game") -> Any:
    game = new_game(game_id)
    game.set_state({
        "name": state.name,
        "units": {name: [*units, *(f"*{unit}" for unit in dislodged)]
                  for name, units, dislodged in zip(POWERS, state.units, state.dislodged, strict=True)},
        "retreats": dict(zip(POWERS, state.dislodged, strict=True)),
        "centers": dict(zip(POWERS, state.centres, strict=True)),
    })  # fmt: skip
    return game


def copy_of(game: Any) -> Any:
    """One to change at will, with no orders yet. It shares the records of past phases, which are slow to copy."""
    twin = game_at(state_of(game), game.game_id)
    twin._phase_wrapper_type = game._phase_wrapper_type  # each game has a class of its own for its records' keys
    for name in ("state_history", "order_history", "result_history", "message_history"):
        history = getattr(game, name)
        shared = {id(part): part for entry in history.items() for part in entry}
        setattr(twin, name, copy.deepcopy(history, shared))
    return twin


def give_orders(game: Any, orders: list[list[str]]) -> None:
    for power, power_orders in zip(POWERS, orders, strict=True):
        game.set_orders(power, power_orders)


def saved_form(game: Any) -> dict[str, Any]:
    return require("diplomacy.utils.export", "sl").to_saved_game_format(game)


def legal_orders(state: State) -> dict[str, list[str]]:
    """By location, in no fixed order. It equals `game_at(state).get_all_possible_orders()`, without the set-up."""
    return _scratch_game_at(state).get_all_possible_orders()


def after(state: State, orders: list[list[str]]) -> State:
    """What `game_at`, `give_orders` and `process` lead to. It is faster, as it takes the orders to be legal."""
    game = _scratch_game_at(state)
    for name, power_orders in zip(POWERS, orders, strict=True):
        if state.name[-1] == "M":
            game.powers[name].orders = dict(map(_unit_and_action, power_orders))
        else:
            game.powers[name].adjust = list(power_orders)
    game._process()
    return state_of(game)


@functools.cache
def _unit_and_action(order: str) -> tuple[str, str]:
    kind, place, action = order.split(" ", 2)
    return f"{kind} {place}", action


def _scratch_game_at(state: State) -> Any:
    game = _scratch_game()
    game.set_current_phase(state.name)
    game.dislodged = {}
    game.popped = []
    game.result_history.clear()
    for name, units, dislodged, centres in zip(POWERS, state.units, state.dislodged, state.centres, strict=True):
        power = game.powers[name]
        power.units = list(units)
        power.retreats = dict(dislodged)
        power.centers = list(centres)
        power.influence = []
    game.clear_cache()
    return game


@functools.lru_cache(1)
def _occupants(units: tuple[str, ...]) -> Callable[..., str | None]:
    at_location = {place: unit for unit in units for place in (unit[2:], unit[2:5])}
    return lambda place, any_coast=False: at_location.get(place[:3] if any_coast else place)


@functools.cache
def _scratch_game() -> Any:
    """One game that serves for every position. It has the package's rules, and leaves out its bookkeeping."""

    class RememberingMap:
        """Listing one position asks the map some ten thousand questions, whose answers never change."""

        def __getattr__(self, name: str) -> Any:
            value = getattr(standard_map(), name)
            setattr(self, name, functools.cache(value) if callable(value) else value)
            return getattr(self, name)

    class ScratchGame(require("diplomacy", "sl").Game):  # type: ignore[misc]
        _abuts = staticmethod(functools.cache(standard_map().abuts))
        convoy_paths_possible: Any
        convoy_paths_dest: Any
        _fleets: list[str] | None = None
        _convoys: Any = None  # that those fleets can make

        def update_hash(self, *_: Any, **__: Any) -> None:
            """Nothing reads the hash."""

        def build_caches(self) -> None:
            self.clear_cache()  # each is built when it is needed

        def _all_units(self) -> tuple[str, ...]:
            return tuple(unit for power in self.powers.values() for unit in power.units)

        def _resolve_moves(self) -> None:
            """No unit moves meanwhile, and looking for the one in a place would take half of the time."""
            self._occupant = _occupants(self._all_units())
            try:
                super()._resolve_moves()
            finally:
                del self._occupant

        def _build_list_possible_convoys(self) -> None:
            if self.convoy_paths_possible is not None:
                return
            fleets = [unit for unit in self._all_units() if unit[0] == "F"]
            if fleets != self._fleets:
                super()._build_list_possible_convoys()
                self._fleets = fleets
                self._convoys = self.convoy_paths_possible, self.convoy_paths_dest
            self.convoy_paths_possible, self.convoy_paths_dest = self._convoys

    game = ScratchGame(rules=[])
    game.map = RememberingMap()
    return game
