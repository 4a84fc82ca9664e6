"""Scripted players. An agent answers several questions at once, so that a model can batch them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tasks.sl.board import NOWHERE, PROVINCE, UNREACHABLE, geography
from tasks.sl.engine import State
from tasks.sl.orders import DISBAND, HOLD, MOVE, RETREAT, vocabulary
from tasks.sl.positions import CENTRE_OWNER, Position


class Question(NamedTuple):
    position: Position
    state: State
    powers: list[int]  # whose orders are asked for
    rng: np.random.Generator  # the game's own, so that its course does not depend on the games beside it
    press: bool = False
    draw_size: bool = False
    game: Any = None  # the engine's, in `play`


class Answer(NamedTuple):
    orders: dict[int, list[str]]  # legal ones, for each power that was asked
    illegal: dict[int, int]  # how many others a power gave


Agent = Callable[[Sequence[Question]], list[Answer]]


def answer_of(question: Question, orders: np.ndarray) -> Answer:
    """From an order's id for each step of the position."""
    owners = question.position.powers
    return Answer({power: vocabulary().spell(orders[owners == power]) for power in question.powers}, illegal={})


def scripted(cost: Callable[[Position, int, np.ndarray], np.ndarray], noise: float = 0.0) -> Agent:
    """Takes the cheapest candidate of each step, breaking ties at random; a share `noise` of steps takes any."""

    def answer(question: Question) -> Answer:
        position = question.position.without_waivers()
        rng = question.rng
        orders = np.zeros(len(position.powers), np.int64)
        for step, (power, candidates) in enumerate(zip(position.powers, position.candidates_by_step(), strict=True)):
            if power in question.powers:
                if position.builds[power] < 0:
                    candidates = np.setdiff1d(candidates, orders)
                costs = cost(position, power, candidates) * (rng.random() >= noise)
                cheapest = candidates[costs == costs.min()]
                orders[step] = cheapest[rng.integers(len(cheapest))]
        return answer_of(question, orders)

    return lambda questions: [answer(question) for question in questions]


def no_cost(position: Position, power: int, candidates: np.ndarray) -> np.ndarray:
    return np.zeros(len(candidates))


def distance_to_gain(position: Position, power: int, candidates: np.ndarray) -> np.ndarray:
    """Moves from where the order leaves its unit to the nearest centre of others. The farthest unit is removed."""
    known = vocabulary()
    board = geography()
    kinds = known.kind[candidates]
    wanted = board.is_centre & (position.board[CENTRE_OWNER] != 1 + power)
    if position.builds[power] > 0:
        return np.zeros(len(candidates))
    ends = known.destination[candidates]
    by_type = [board.moves_needed[kind][ends][:, wanted].min(1, initial=UNREACHABLE) for kind in "AF"]
    distance = np.where(known.is_fleet[candidates], by_type[1], by_type[0])
    if position.builds[power] < 0:
        return -distance
    unaided = np.isin(kinds, (HOLD, MOVE, RETREAT)) & ~known.by_convoy[candidates]  # its fleets never convoy
    return np.where(unaided, distance, UNREACHABLE + 1 + (kinds != DISBAND))


def steady_distance(position: Position, power: int, candidates: np.ndarray) -> np.ndarray:
    """The greedy bot's, with ties broken by the place, so that its orders can be learned exactly."""
    return distance_to_gain(position, power, candidates) + PROVINCE[vocabulary().destination[candidates]] / (
        NOWHERE + 1
    )


BOTS = {"random": scripted(no_cost), "greedy": scripted(distance_to_gain)}
