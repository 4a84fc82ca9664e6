"""Games in JSON, as dipcc and the `diplomacy` package save them; and single positions."""

from collections import Counter
from typing import Any

from tasks.sl import spelling
from tasks.sl.board import INDEX, POWERS, geography, phase_number, standard_map
from tasks.sl.engine import COMPLETED, BadGame, Game, Phase, State

STANDARD_MAPS = "standard", "fva", "standard_france_austria", "standard_germany_italy"


def parse(record: Any, name: str) -> Game:
    """`name` is the id of a game that has none."""
    record = _fields(record, "a game")
    if "state_history" in record and "phases" not in record:
        record = _from_snapshot(record)
    if "units" in record and "phases" not in record:
        record = _from_position(record)
    if "phases" not in record:
        raise BadGame("not a game", "it has no `phases`, as a game has, and no `units`, as a position has")
    if (board := str(record.get("map") or "standard").strip().lower()) not in STANDARD_MAPS:
        raise BadGame("other map", repr(board[:40]))
    if not isinstance(record["phases"], list) or not record["phases"]:
        raise BadGame("broken game", "`phases` is not a list of phases")
    phases = [_phase(phase) for phase in record["phases"]]
    # A game saved with orders not yet resolved can list that phase twice.
    phases = [
        phase
        for phase, after in zip(phases, [*phases[1:], None], strict=True)
        if not after or after.state != phase.state
    ]
    numbers = [phase_number(phase.state.name) for phase in phases]
    for before, after, phase in zip(numbers, numbers[1:], phases[1:], strict=False):
        if before is None or (after is not None and after <= before):
            raise BadGame("broken game", f"phase {phase.state.name} is out of order")
    if not phases[-1].state.centre_counts().any():
        raise BadGame("broken game", "nobody has a centre in its last phase")
    rules = str(record.get("rules")).upper()
    players = record.get("players")
    return Game(
        name if record.get("id") in (None, "") else str(record["id"]),
        phases,
        draw_size=str(record.get("scoring_system")).lower() in ("draw_size", "1"),
        press=bool(record.get("is_full_press", "NO_PRESS" not in rules)),
        players=[str(player or "") for player in _by_power(players, "`players`")] if _names_powers(players) else [],
    )


def _names_powers(players: Any) -> bool:
    """Other programs keep other things under this key."""
    return isinstance(players, dict) and players.keys() == set(POWERS)


def _from_position(record: dict[str, Any]) -> dict[str, Any]:
    """One object with `phase`, `units` and `centres`, as a game of one phase."""
    written = str(record.get("phase") or record.get("name") or "")
    if not (name := spelling.phase(written)):
        raise BadGame("broken game", f"`phase` is {written[:40]!r}, and should be as in F1904M or Fall 1904")
    if name[-1] != "R" and "*" in str(record["units"]):
        raise BadGame("broken game", f"{name}: * marks a dislodged unit, and this is no retreat phase")
    state = {"centers" if key == "centres" else key: value for key, value in record.items()}
    return record | {"phases": [{"name": name, "state": state}]}


def _from_snapshot(record: dict[str, Any]) -> dict[str, Any]:
    """The package's `Game.to_dict()`, which keeps past states, past orders and the present apart, as a saved game."""
    states = _fields(record["state_history"], "`state_history`")
    orders = _fields(record.get("order_history"), "`order_history`")
    names = sorted(states, key=lambda name: phase_number(name.upper()) or 0)
    past = [{"name": name, "state": states[name], "orders": orders.get(name)} for name in names]

    powers = {name: _fields(power, name) for name, power in _fields(record.get("powers"), "`powers`").items()}
    state = {key: {name: power.get(key) for name, power in powers.items()} for key in ("units", "centers", "retreats")}
    long_name = str(record.get("phase")).upper()  # such as FALL 1901 MOVEMENT
    present = {"name": standard_map().phase_abbr(long_name, default=long_name), "state": state}
    return record | {"id": record.get("game_id"), "map": record.get("map_name"), "phases": [*past, present]}


def _phase(record: Any) -> Phase:
    record = _fields(record, "a phase")
    state = _fields(record.get("state"), "a phase's state")
    name = str(record.get("name") or state.get("name")).strip().upper()
    if name != COMPLETED and phase_number(name) is None:
        raise BadGame("broken game", f"{name[:40]!r} is not a phase")
    if missing := [key for key in ("units", "centers") if key not in state]:
        raise BadGame("broken game", f"{name} has no `{missing[0]}`")

    listed = [
        _tidy_texts(power_units, f"units of {name}") for power_units in _by_power(state["units"], f"units of {name}")
    ]
    units = [[unit for unit in power_units if unit[:1] != "*"] for power_units in listed]
    dislodged = [{unit[1:].strip(): list[str]() for unit in power_units if unit[:1] == "*"} for power_units in listed]
    if name[-1] == "R" and state.get("retreats") is None:
        raise BadGame("broken game", f"{name} has no `retreats`, and the position alone does not give them")
    for power_dislodged, options in zip(
        dislodged, _by_power(state.get("retreats"), f"retreats of {name}"), strict=True
    ):
        for unit, places in _fields(options or {}, f"retreats of {name}").items():
            power_dislodged[spelling.tidy(unit.lstrip("*"))] = _tidy_texts(places, f"retreats of {name}")
    centres = [
        _tidy_texts(power_centres, f"centers of {name}")
        for power_centres in _by_power(state["centers"], f"centers of {name}")
    ]
    orders = [
        _texts(power_orders, f"orders of {name}")
        for power_orders in _by_power(record.get("orders"), f"orders of {name}")
    ]
    dislodged = dislodged if name[-1] == "R" else [{} for _ in POWERS]
    provinces = [[centre.partition("/")[0] for centre in power_centres] for power_centres in centres]
    return Phase(checked(State(name, units, dislodged, provinces)), orders)


def checked(state: State) -> State:
    known = geography()
    for groups in state.units, state.dislodged:
        units = [unit for group in groups for unit in group]
        if strange := [unit for unit in units if unit not in known.units]:
            raise BadGame("broken game", f"{state.name}: {strange[0]!r} is no unit of the standard map")
        if province := _repeated([unit[2:5] for unit in units]):
            holders = [
                f"{unit} of {power}"
                for power, power_units in zip(POWERS, groups, strict=True)
                for unit in power_units
                if unit[2:5] == province
            ]
            raise BadGame("broken game", f"{state.name}: two units share {province}: {' and '.join(holders[:2])}")
    for unit, places in (entry for options in state.dislodged for entry in options.items()):
        if strange := [place for place in places if place not in INDEX]:
            raise BadGame("broken game", f"{state.name}: {strange[0]!r}, a retreat of {unit}, is no place")
    centres = [centre for power_centres in state.centres for centre in power_centres]
    if strange := [name for name in centres if name not in INDEX or not known.is_centre[INDEX[name]]]:
        raise BadGame("broken game", f"{state.name}: {strange[0]!r} is no supply centre")
    if centre := _repeated(centres):
        raise BadGame("broken game", f"{state.name}: the centre {centre} is listed twice")
    return state


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadGame("not a game" if what == "a game" else "broken game", f"{what} is not a JSON object")
    return {key.strip().lower(): item for key, item in value.items()}


def _by_power(value: Any, what: str) -> list[Any]:
    table = _fields(value or {}, what)
    by_power = [table.pop(power.lower(), None) for power in POWERS]
    if strangers := [name for name, item in table.items() if item]:
        raise BadGame("broken game", f"{what}: {strangers[0][:40].upper()!r} is no power of the standard map")
    return by_power


def _texts(value: Any, what: str) -> list[str]:
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise BadGame("broken game", f"{what}: expected a list of strings")
    return [item for item in value if item.strip()]


def _tidy_texts(value: Any, what: str) -> list[str]:
    return [spelling.tidy(text) for text in _texts(value, what)]
