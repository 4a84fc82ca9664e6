"""Games in Droidippy's text form. They are replayed in the engine, which supplies the retreat options."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tasks.sl import engine, spelling
from tasks.sl.board import POWERS, phase_number
from tasks.sl.engine import COMPLETED, BadGame, Game, Phase, State
from tasks.sl.saved_games import checked

HEADING = re.compile(r"\s*PHASE\s+(\d{4})\s+(Spring|Fall|Winter)\s+(Movement|Retreat|Adjustment)\s*", re.IGNORECASE)
_POSITION = re.compile(r"(\w+)\s*:\s*(army|fleet|supply)(/dislodged)?\s+(\S+)", re.IGNORECASE)


@dataclass
class _Record:
    state: State
    orders: list[str] = field(default_factory=list)


def parse(lines: Iterable[tuple[int, str]], name: str) -> Game:
    records = _records(lines)
    first = checked(records[0].state)
    if first.name[-1] != "M":
        raise BadGame("broken game", f"it begins with {first.name}, which is no movement phase")
    game = engine.game_at(first)
    phases = []
    for record in records:
        # Either side may list a retreat or an adjustment in which the other sees nothing to decide.
        while _number(now := engine.state_of(game)) < _number(record.state) and now.name[-1] != "M":
            phases.append(_play(game, now, []))
        if now.name == COMPLETED:
            break
        if now.name != record.state.name and record.state.name[-1] != "M" and _number(now) > _number(record.state):
            continue
        if _outline(now) != _outline(record.state):
            raise BadGame("does not replay", f"the orders do not lead to the position of {record.state.name}")
        if record is not records[-1] or record.orders:
            phases.append(_play(game, now, record.orders))
    return Game(name, [*phases, Phase(engine.state_of(game), [[] for _ in POWERS])])


def _number(state: State) -> float:
    return float("inf") if (number := phase_number(state.name)) is None else number


def _outline(state: State) -> Any:
    centres = [set(power_centres) for power_centres in state.centres] if state.name[-1] == "M" else None
    return state.name, [set(power_units) for power_units in state.units], centres


def _play(game: Any, state: State, texts: list[str]) -> Phase:
    """Orders name no power and no unit type; the position has both."""
    owned: Any = state.dislodged if state.name[-1] == "R" else state.units
    owner = {unit[2:5]: (power, unit) for power, power_units in enumerate(owned) for unit in power_units}
    orders: list[list[str]] = [[] for _ in POWERS]
    for words in (spelling.tidy(text).split() for text in texts):
        if words[-1] == "B" and len(words) == 3:
            builder = [power for power, power_centres in enumerate(state.centres) if words[1][:3] in power_centres]
            orders[builder[0] if builder else 0].append(" ".join(words))
        elif words[0][:3] in owner:
            power, unit = owner[words[0][:3]]
            rest = ["R" if word == "-" and state.name[-1] == "R" else word for word in words[1:]]
            if len(rest) > 1 and rest[0] in "SC" and rest[1][:3] in owner:
                rest[1] = owner[rest[1][:3]][1]
            orders[power].append(" ".join([unit, *rest]).replace("VIA C", "VIA"))
        else:
            orders[0].append(" ".join(words))  # so that it is counted
    engine.give_orders(game, orders)
    game.process()
    return Phase(state, orders)


def _records(lines: Iterable[tuple[int, str]]) -> list[_Record]:
    records = list[_Record]()
    section = ""
    for number, line in ((number, line.strip()) for number, line in lines if line.strip()):
        if heading := HEADING.fullmatch(line):
            kind = heading[3][0].upper()
            name = f"{'W' if kind == 'A' else heading[2][0].upper()}{heading[1]}{kind}"
            if phase_number(name) is None:
                raise BadGame("broken game", f"line {number}: {line!r} is not a phase")
            records.append(_Record(State(name, [[] for _ in POWERS], [{} for _ in POWERS], [[] for _ in POWERS])))
            section = ""
        elif line.upper() in ("POSITIONS", "ORDERS"):
            section = line.upper()
        elif section == "ORDERS":
            records[-1].orders.append(line)
        elif section and (match := _POSITION.fullmatch(line)) and match[1].upper() in POWERS:
            state = records[-1].state
            power = POWERS.index(match[1].upper())
            place = spelling.tidy(match[4])
            if match[2].lower() == "supply":
                state.centres[power].append(place[:3])
            elif not match[3]:
                state.units[power].append(f"{match[2][0].upper()} {place}")
        else:
            raise BadGame("broken game", f"line {number}: cannot read {line[:60]!r}")
    return records
