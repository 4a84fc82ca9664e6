"""The game of one movement phase: each power's candidate order sets, and what a choice among them is worth."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tasks.sl import engine, positions
from tasks.sl.board import INDEX, POWERS, PROVINCE, final_scores, geography
from tasks.sl.bots import Question
from tasks.sl.engine import COMPLETED, State
from tasks.sl.orders import vocabulary
from tasks.sl.positions import Position
from tasks.sl.predict_io import Decision, Option


class Candidate(NamedTuple):
    orders: list[str]
    log_probability: float  # under the policy
    sample: Decision  # that it is a part of


def candidates(position: Position, samples: Sequence[Decision], power: int, most: int) -> list[Candidate]:
    """The likeliest of the different order sets that the samples have for this power."""
    steps = np.flatnonzero(position.powers == power)
    by_step = position.candidates_by_step()
    distinct = {sample.orders[steps].tobytes(): sample for sample in samples if sample.orders[steps].all()}
    found = []
    for sample in distinct.values():
        assert sample.probabilities is not None
        chances = [sample.probabilities[step, by_step[step].searchsorted(sample.orders[step])] for step in steps]
        log_probability = float(np.log(np.maximum(chances, 1e-30)).sum())
        found.append(Candidate(vocabulary().spell(sample.orders[steps]), log_probability, sample))
    return sorted(found, key=lambda candidate: -candidate.log_probability)[:most]


class Payoffs:
    """(n, 7) choices among the candidates -> (n, 7) values.

    No choice is adjudicated twice. No position is valued twice, so it keeps the orders that first led to it.
    """

    def __init__(
        self,
        question: Question,
        candidates: Sequence[Sequence[Candidate]],
        values_of: Callable[[Sequence[Position]], np.ndarray],
    ) -> None:
        self._question = question
        self._candidates = candidates
        self._values_of = values_of
        self._leads_to: dict[tuple[int, ...], str] = {}
        self._values: dict[str, np.ndarray] = {}

    def __call__(self, choices: np.ndarray) -> np.ndarray:
        joint_choices = list(map(tuple, choices.tolist()))
        new: dict[str, Position] = {}
        for choice in (choice for choice in joint_choices if choice not in self._leads_to):
            orders = [own[index].orders for own, index in zip(self._candidates, choice, strict=True)]
            state, retreats = outcome(self._question.state, orders)
            key = self._leads_to[choice] = repr(list(map(sorted, state.units + state.centres)))
            if state.name == COMPLETED:
                self._values[key] = final_scores(state.centre_counts())[int(self._question.draw_size)]
            elif key not in self._values and key not in new:
                ids = vocabulary().ids_of(orders + retreats)
                new[key] = positions.without_steps(state, self._question.position.board, ids)
        if new:
            self._values |= dict(zip(new, self._values_of(list(new.values())), strict=True))
        return np.array([self._values[self._leads_to[choice]] for choice in joint_choices])


def outcome(state: State, orders: list[list[str]]) -> tuple[State, list[list[str]]]:
    """The state after the moves and the retreats, and the latter. So centres have changed hands in all or in none."""
    state = engine.after(state, orders)
    if state.name[-1] != "R":
        return state, []
    retreats = [
        [_retreat(unit, places, state.centres[power]) for unit, places in state.dislodged[power].items()]
        for power in range(len(POWERS))
    ]
    return engine.after(state, retreats), retreats


def _retreat(unit: str, places: Sequence[str], own_centres: Sequence[str]) -> str:
    """To another's centre if it can, and else as near to its own centres as it can."""
    known = geography()
    own = [INDEX[centre] for centre in own_centres]

    def cost(place: str) -> tuple[int, str]:
        index = INDEX[place]
        is_gain = known.is_centre[index] and PROVINCE[index] not in own
        return -1 if is_gain else known.distance[index, own].min(initial=len(INDEX)), place

    possible = [place for place in places if f"{unit} R {place}" in vocabulary().ids]
    return f"{unit} R {min(possible, key=cost)}" if possible else f"{unit} D"


class Solution(NamedTuple):
    """For each power, an entry for each of its candidates."""

    strategies: list[np.ndarray]
    scores: list[np.ndarray]  # its mean value, against what the others played


def decision(
    question: Question, candidates: Sequence[Sequence[Candidate]], solution: Solution, sampled: bool
) -> Decision:
    """For each power that is asked, a candidate that is drawn from its strategy, or else the likeliest."""
    first = candidates[question.powers[0]][0].sample
    orders = np.zeros_like(first.orders)
    probabilities = np.zeros((len(orders), question.position.counts.max()))
    values = np.zeros(len(POWERS))
    options = {}
    for power in question.powers:
        strategy = solution.strategies[power]
        scores = solution.scores[power]
        index = question.rng.choice(len(strategy), p=strategy) if sampled else int(strategy.argmax())
        sample = candidates[power][index].sample
        steps = question.position.powers == power
        orders[steps] = sample.orders[steps]
        assert sample.probabilities is not None
        probabilities[steps, : sample.probabilities.shape[1]] = sample.probabilities[steps]
        values[power] = strategy @ scores
        options[power] = [
            Option(candidate.orders, chance, score, np.exp(candidate.log_probability))
            for candidate, chance, score in zip(candidates[power], strategy, scores, strict=True)
        ]
    return Decision(orders, probabilities, values, options)
