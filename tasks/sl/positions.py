"""A position as arrays: the boards, the orders before it, and each decoding step with its candidates and target."""

import enum
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from common.cli.errors import InputError
from tasks.sl import engine, spelling
from tasks.sl.board import INDEX, LOCATIONS, NOWHERE, POWERS, PROVINCE, phase_name, phase_number, standard_map
from tasks.sl.engine import Game, Phase, State
from tasks.sl.orders import HOLD, NO_ORDER, WAIVE, build_sets, vocabulary

# The rows of a board. Types are 1 army and 2 fleet, owners 1 + the power, and 0 is none.
UNIT_TYPE, UNIT_OWNER, DISLODGED_TYPE, DISLODGED_OWNER, CENTRE_OWNER, BUILDABLE, REMOVABLE = range(7)
_BITS = np.array([2, 3, 2, 3, 3, 1, 1])[:, None]  # a stored location is one 15-bit number
_SHIFTS = _BITS.cumsum()[:, None] - _BITS
NO_BOARD = np.zeros((len(_BITS), len(LOCATIONS)), np.int64)
# A step's target is an order's id, NO_ORDER if the record has none, or one of these.
ILLEGAL_ORDER, UNKNOWN_ORDER = -1, -2
_PLURALS = {
    "-": "moves",
    "S": "supports",
    "C": "convoys",
    "R": "retreats",
    "B": "builds",
    "D": "disbands",
    "H": "holds",
}


class Note(enum.IntFlag):
    """What is to be known about the recorded orders of one power in one phase."""

    SILENT = enum.auto()
    MISSING = enum.auto()  # some unit has no order
    SURPLUS = enum.auto()  # an order for no unit of its own, or a second one for a unit
    ILLEGAL = enum.auto()
    UNKNOWN = enum.auto()  # an order outside the vocabulary
    WAIVED = enum.auto()
    ACTIVE = enum.auto()  # some order is no hold
    TOO_LONG = enum.auto()  # the UNKNOWN order is legal: a convoy by more fleets than the vocabulary has


class Position(NamedTuple):
    """Steps are in location order. In an adjustment a power has one step to build, or one for each removal."""

    phase: int  # see `phase_number`
    builds: np.ndarray  # (7,) builds due, or minus the removals
    board: np.ndarray  # (7, 81)
    previous_board: np.ndarray  # that of the last movement phase, or NO_BOARD
    previous_orders: np.ndarray  # from that phase up to now
    powers: np.ndarray  # (steps,)
    locations: np.ndarray  # (steps,) NOWHERE in an adjustment
    targets: np.ndarray  # (steps,)
    counts: np.ndarray  # (steps,) of candidates
    candidates: np.ndarray  # each step's sorted ids, end to end

    @property
    def name(self) -> str:
        return phase_name(self.phase)

    def candidates_by_step(self) -> list[np.ndarray]:
        return np.split(self.candidates, self.counts.cumsum())[:-1]

    def without_waivers(self) -> "Position":
        """Only those build candidates that use every build."""
        if self.builds.max() <= 0:
            return self
        step = np.repeat(np.arange(len(self.counts)), self.counts)
        kept = vocabulary().builds[self.candidates] >= self.builds[self.powers[step]]
        return self._replace(counts=np.bincount(step[kept]), candidates=self.candidates[kept])

    def without_history(self) -> "Position":
        return self._replace(previous_board=NO_BOARD, previous_orders=self.previous_orders[:0])

    def pack(self) -> np.ndarray:
        boards = [(board << _SHIFTS).sum(0) for board in (self.board, self.previous_board)]
        sizes = [self.phase, len(self.previous_orders), len(self.powers)]
        return np.concatenate([np.array(sizes), self.builds, *boards, *self[4:]]).astype(np.int16)

    @staticmethod
    def unpack(record: np.ndarray) -> "Position":
        numbers = record.astype(np.int64)
        phase, orders, steps = record[:3].tolist()
        edges = list(itertools.accumulate([3, len(POWERS), NOWHERE, NOWHERE, orders, *[steps] * 4]))
        builds, board, previous, *rest = (numbers[a:b] for a, b in itertools.pairwise([*edges, len(record)]))
        board, previous = (packed >> _SHIFTS & (1 << _BITS) - 1 for packed in (board, previous))
        return Position(phase, builds, board, previous, *rest)


class Reading(NamedTuple):
    position: Position
    notes: list[int]  # for each power
    orders: list[int]  # all that the vocabulary has, legal or not; each build on its own


class History:
    """What a position inherits from those before it."""

    def __init__(self) -> None:
        self.board = NO_BOARD
        self.orders = list[int]()
        self.tally = Counter[str]()  # the orders read so far, by what became of them
        self.unreadable: list[str] = []  # a sentence for each text that is no order
        self.void: list[str] = []  # and for each order that is for no unit, or is a unit's second

    def note(self, position: Position, orders: Iterable[int]) -> None:
        if position.name[-1] == "M":
            self.board = position.board
            self.orders = []
        self.orders += orders

    def read(self, phase: Phase) -> Reading:
        """The position of this phase, with its orders as targets."""
        state = phase.state
        kind = phase.state.name[-1]
        legal = engine.legal_orders(state)
        ids = vocabulary().ids
        owned: Sequence[Iterable[str]] = state.dislodged if kind == "R" else state.units
        units = {unit[2:5]: unit for power_units in owned for unit in power_units}
        steps = []
        notes = []
        known = []
        builds = np.zeros(len(POWERS), np.int64)
        sites = set[str]()
        for power, (power_units, texts) in enumerate(zip(owned, phase.orders, strict=True)):
            given, note = self._by_province(phase, power, set(power_units), units, legal)
            known += [ids[order] for order in given.values() if order in ids]
            if kind == "A":
                possible = {order for centre in state.centres[power] for order in legal[centre] if order[-2:] == " B"}
                sites |= (free := {order[2:5] for order in possible})
                builds[power] = min(len(state.centres[power]) - len(state.units[power]), len(free))
                adjustments, more = self._adjustment(
                    int(builds[power]), possible or {f"{u} D" for u in power_units}, given, texts
                )
            else:
                adjustments, more = self._unit_steps(power_units, given, legal)
            steps += [(location, power, target, candidates) for location, target, candidates in adjustments]
            notes.append(note | more | (0 if texts else Note.SILENT))
        steps.sort(key=lambda step: step[0])
        locations, powers, targets = (np.array([step[part] for step in steps], np.int64) for part in range(3))
        position = Position(
            phase_number(state.name) or 0, builds, _board(state, builds, sites), self.board,
            np.array(sorted(self.orders), np.int64), powers, locations, targets,
            np.array([len(step[3]) for step in steps], np.int64),
            np.array([order for step in steps for order in step[3]], np.int64),
        )  # fmt: skip
        return Reading(position, notes, known)

    def _by_province(
        self, phase: Phase, power: int, power_units: set[str], units: dict[str, str], legal: dict[str, list[str]]
    ) -> tuple[dict[str, str], int]:
        given = dict[str, str]()
        note = 0
        kind = phase.state.name[-1]
        for text in phase.orders[power]:
            self.tally["read"] += 1
            if kind == "A" and spelling.tidy(text) == WAIVE:
                continue
            order = spelling.canonical(text, units, legal, kind)
            readable = order in vocabulary().ids or spelling.is_order(text)
            if not readable:
                self.unreadable.append(f"{_quoted(text, phase, power)} cannot be read as an order")
            if order is None or not (units.get(order[2:5]) in power_units or (kind == "A" and order.endswith(" B"))):
                problem = "for no unit of that power" if readable else "unreadable"
            elif given.setdefault(order[2:5], order) != order:
                problem = "for a unit that has an order already"
            else:
                self.tally["respelled"] += order != text
                continue
            self.tally[problem] += 1
            if readable:
                self.void.append(f"{_quoted(text, phase, power)} is {problem}")
            note = Note.SURPLUS
        return given, note

    def _unit_steps(
        self, units: Iterable[str], given: dict[str, str], legal: dict[str, list[str]]
    ) -> tuple[list[tuple[int, int, list[int]]], int]:
        known = vocabulary()
        steps = []
        note = 0
        for unit in units:
            allowed = legal[unit[2:]]
            order = given.get(unit[2:5])
            if order is None:
                target = NO_ORDER
                note = note | Note.MISSING
            elif order in allowed and order in known.ids:
                target = known.ids[order]
                note |= Note.ACTIVE if known.kind[target] != HOLD else 0
            else:
                self.tally["convoys too long for the vocabulary" if order in allowed else _illegal(order)] += 1
                target = ILLEGAL_ORDER if order in known.ids else UNKNOWN_ORDER
                note |= Note.ILLEGAL if order in known.ids else Note.UNKNOWN
                note |= Note.TOO_LONG if order in allowed else 0
            steps.append((INDEX[unit[2:]], target, sorted(filter(None, map(known.ids.get, allowed)))))
        return steps, note

    def _adjustment(
        self, due: int, allowed: set[str], given: dict[str, str], texts: Sequence[str]
    ) -> tuple[list[tuple[int, int, list[int]]], int]:
        ids = vocabulary().ids
        orders = sorted(given.values(), key=lambda order: INDEX[order.split()[1]])
        wrong = [order for order in orders if order not in allowed or not due]
        self.tally.update(map(_illegal, wrong))
        note = Note.ACTIVE | (Note.ILLEGAL if wrong else 0) | (Note.SURPLUS if len(orders) > abs(due) else 0)
        readable = note == Note.ACTIVE and bool(texts)
        if due > 0:
            target = ids[";".join(sorted(orders)) or WAIVE] if readable else NO_ORDER
            candidates = sorted(ids[name] for name in (*build_sets(allowed, due), WAIVE))
            return [(NOWHERE, target, candidates)], note | (Note.WAIVED if len(orders) < due else 0)
        targets = [ids[order] for order in orders if readable] + [NO_ORDER] * -due
        steps = [(NOWHERE, target, sorted(ids[order] for order in allowed)) for target in targets[:-due]]
        return steps, note | (Note.MISSING if len(orders) < -due else 0)


def position_at(game: Game, index: int, strict: bool = True) -> Position:
    """One position of a game, reading no more of what came before than it inherits. If `strict`, none may be lost."""
    phases = game.phases
    start = max((earlier for earlier in range(index) if phases[earlier].state.name[-1] == "M"), default=0)
    history = History()
    for phase in phases[start:index]:
        position, _, orders = history.read(phase)
        history.note(position, orders)
    if strict and (lost := history.unreadable + history.void):
        raise InputError(f"{game.place}: {lost[0]}; correct or remove it, as the model is shown the last orders")
    return history.read(phases[index]).position


def without_steps(state: State, previous_board: np.ndarray, previous_orders: Iterable[int]) -> Position:
    """All that the encoder reads of a position. It spares listing the legal orders."""
    builds = np.zeros(len(POWERS), np.int64)
    sites = set[str]()
    if state.name[-1] == "A":
        occupied = {unit[2:5] for units in state.units for unit in units}
        for power, (units, centres) in enumerate(zip(state.units, state.centres, strict=True)):
            free = set(centres).intersection(standard_map().homes[POWERS[power]]) - occupied
            builds[power] = min(len(centres) - len(units), len(free))
            sites |= free if builds[power] > 0 else set()
    orders = np.array(sorted(previous_orders), np.int64)
    board = _board(state, builds, sites)
    return Position(phase_number(state.name) or 0, builds, board, previous_board, orders, *[orders[:0]] * 5)


def _quoted(text: str, phase: Phase, power: int) -> str:
    return f"{text[:60]!r}, of {POWERS[power]} in {phase.state.name},"


def _illegal(order: str) -> str:
    return f"illegal {_PLURALS[order.split()[2]]}"


def _board(state: State, builds: np.ndarray, sites: set[str]) -> np.ndarray:
    board = NO_BOARD.copy()
    for by_power, type_row, owner_row in (
        (state.units, UNIT_TYPE, UNIT_OWNER),
        (state.dislodged, DISLODGED_TYPE, DISLODGED_OWNER),
    ):
        for power, units in enumerate(by_power):
            for unit in units:
                for name in {unit[2:], unit[2:5]}:  # a coast marks its province too
                    board[type_row, INDEX[name]] = 1 + (unit[0] == "F")
                    board[owner_row, INDEX[name]] = 1 + power
    for power, centres in enumerate(state.centres):
        for name in centres:
            board[CENTRE_OWNER, INDEX[name]] = 1 + power
    board[BUILDABLE, [INDEX[name] for name in sites]] = 1
    board[[CENTRE_OWNER, BUILDABLE]] = board[[CENTRE_OWNER, BUILDABLE]][:, PROVINCE[:NOWHERE]]
    board[REMOVABLE] = np.append(False, builds < 0)[board[UNIT_OWNER]]
    return board
