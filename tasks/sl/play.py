"""Whole games in the engine, between seven seats."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common.batches import keyed_rng
from tasks.sl import engine
from tasks.sl.board import POWERS
from tasks.sl.bots import Agent, Answer, Question
from tasks.sl.orders import vocabulary
from tasks.sl.positions import History

AT_ONCE = 20  # games that one process plays side by side, for a model to answer together


class Player(NamedTuple):
    name: str
    agent: Agent


class Outcome(NamedTuple):
    """Each list has an entry for each seat."""

    powers: list[int]
    centres: list[int]
    illegal_orders: list[int]


class Played(NamedTuple):
    outcome: Outcome
    saved: str  # the game in the package's format, with its `players`


def one_against_six(one: Player, other: Player) -> list[Player]:
    return [one, *[other] * (len(POWERS) - 1)]


def seating(seed: int, number: int) -> list[int]:
    """Each seat's power. Seven games give every seat every power, and the next seven give it other neighbours."""
    offsets = 1 + keyed_rng(seed, "seating", number // len(POWERS)).permutation(len(POWERS) - 1)
    return [int(number + offset) % len(POWERS) for offset in (0, *offsets)]


class _Table:
    """A game in progress."""

    def __init__(self, seats: Sequence[Player], seed: int, number: int) -> None:
        self.seats = seats
        self.powers = seating(seed, number)
        self.game = engine.new_game(f"play_{seed}_{number}")
        self.rngs = [keyed_rng(seed, "play", number, seat) for seat in range(len(seats))]
        self.history = History()
        self.illegal_orders = np.zeros(len(POWERS), int)
        self._look()

    def _look(self) -> None:
        self.state = engine.state_of(self.game)
        if not self.game.is_game_done:
            self.position = self.history.read(engine.Phase(self.state, [[] for _ in POWERS])).position

    def goes_on(self, last_year: int) -> bool:
        return not self.game.is_game_done and int(self.state.name[1:5]) <= last_year

    def question(self, player: Player) -> Question:
        """One for all of its seats."""
        seats = [seat for seat, seated in enumerate(self.seats) if seated == player]
        powers = sorted(self.powers[seat] for seat in seats)
        return Question(self.position, self.state, powers, self.rngs[seats[0]], game=self.game)

    def adjudicate(self, answers: Sequence[Answer]) -> None:
        orders: list[list[str]] = [[] for _ in POWERS]
        for answer in answers:
            for power, power_orders in answer.orders.items():
                orders[power] = power_orders
                self.illegal_orders[power] += answer.illegal.get(power, 0)
        engine.give_orders(self.game, orders)
        self.game.process()
        self.history.note(self.position, vocabulary().ids_of(orders))
        self._look()

    def result(self) -> Played:
        centres = self.state.centre_counts()[self.powers]
        outcome = Outcome(self.powers, centres.tolist(), self.illegal_orders[self.powers].tolist())
        players = {name: self.seats[self.powers.index(power)].name for power, name in enumerate(POWERS)}
        return Played(outcome, json.dumps(engine.saved_form(self.game) | {"players": players}))


def play(numbers: Sequence[int], seats: Sequence[Player], seed: int, last_year: int) -> list[Played]:
    """Game n has the same seating and the same random numbers whoever plays it, and stops after `last_year`."""
    tables = [_Table(seats, seed, number) for number in numbers]
    while going := [table for table in tables if table.goes_on(last_year)]:
        answers = [player.agent([table.question(player) for table in going]) for player in dict.fromkeys(seats)]
        for table, *table_answers in zip(going, *answers, strict=True):
            table.adjudicate(table_answers)
    return [table.result() for table in tables]
