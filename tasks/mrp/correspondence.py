"""The one-to-one node correspondence under which two graphs share most tuples.

A Lagrangian relaxation (after Klau 2009) finds good correspondences and an upper bound, by linear assignments alone.
Mostly the two meet. Where they do not, an integer program decides, up to a limit on its size and nodes, never on time.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from common.errors import require

ROUNDS = 40
SOLVER_NODES = 2_000
SOLVER_VARIABLES = 40_000
SOLVER_CALLS = 30
NONE = -1


@dataclass
class Problem:
    """Gold nodes are i and d, system nodes j."""

    gains: np.ndarray  # (gold, system) tuples shared if i corresponds to j; -1 where it may not
    links: np.ndarray  # (., 6) gold source, system source, gold target, system target, gold tuple, system tuple
    whole: bool  # False if a limit left some out, so that nothing can be proven
    # If gold[i, d], and i corresponds to j, then d may only correspond to a node j' with system[j, j'].
    constraint: tuple[np.ndarray, np.ndarray] | None = None

    def value(self, choice: np.ndarray) -> int:
        (nodes,) = (choice != NONE).nonzero()
        both = (choice[self.links[:, 0]] == self.links[:, 1]) & (choice[self.links[:, 2]] == self.links[:, 3])
        return int(self.gains[nodes, choice[nodes]].sum() + both.sum())

    def conflicts(self, choice: np.ndarray) -> np.ndarray:
        """(gold, gold) the pairs (i, d) that break the constraint."""
        if self.constraint is None:
            return np.zeros((len(choice),) * 2, bool)
        mapped = choice != NONE
        return self.constraint[0] & mapped[:, None] & mapped & ~self.constraint[1][np.ix_(choice, choice)]

    def mended(self, choice: np.ndarray) -> np.ndarray:
        while (conflicts := self.conflicts(choice)).any():
            choice = choice.copy()
            choice[(conflicts.sum(0) + conflicts.sum(1)).argmax()] = NONE
        return choice


def solve(problem: Problem, thorough: bool = True) -> tuple[np.ndarray, bool]:
    """Each gold node's partner or NONE, and whether that is proven best. Unless `thorough`, no integer program runs."""
    best = np.full(len(problem.gains), NONE)
    if not problem.gains.size:
        return best, True
    value, bound = 0, np.inf
    for choice, upper in _relaxations(problem):
        bound = min(bound, upper)
        if problem.value(choice) > value and (own := problem.value(choice := problem.mended(choice))) > value:
            best, value = choice, own
        if bound < value + 1 - 1e-6:
            return best, problem.whole
    if not thorough or problem.gains.size + len(problem.links) > SOLVER_VARIABLES:
        return best, False
    choice, proven = _integer_program(problem)
    return max(best, choice, key=problem.value), proven and problem.whole


def _relaxations(problem: Problem) -> Iterator[tuple[np.ndarray, float]]:
    """A shared link's gain is split between its two pairs of nodes, each of which then claims its part on its own."""
    assign = require("scipy.optimize", "mrp", "scipy").linear_sum_assignment
    gains, links, width = problem.gains, problem.links, problem.gains.shape[1]
    cell = np.concatenate([links[:, 0] * width + links[:, 1], links[:, 2] * width + links[:, 3]])
    # A pair of nodes may claim a gold tuple only once, whichever system tuple it goes with.
    claim = np.concatenate([2 * links[:, 4], 2 * links[:, 4] + 1]) * width + cell % width
    order = claim.argsort(kind="stable")
    _, starts, group = np.unique(claim[order], return_index=True, return_inverse=True)
    shift = np.zeros(len(links))
    for round_number in range(ROUNDS):
        parts = np.concatenate([0.5 + shift, 0.5 - shift])[order]
        largest = np.maximum.reduceat(parts, starts).clip(min=0) if len(links) else parts
        profits = gains + np.bincount(cell[order][starts], largest, gains.size).reshape(gains.shape)
        profits[gains < 0] = 0
        rows, columns = assign(profits, maximize=True)
        choice = np.full(len(gains), NONE)
        choice[rows] = np.where(profits[rows, columns] > 0, columns, NONE)
        yield choice, float(profits[rows, columns].sum())

        (claimed,) = ((parts == largest[group]) & (choice[cell[order] // width] == cell[order] % width)).nonzero()
        claims = np.zeros(len(cell))
        claims[order[claimed[np.unique(group[claimed], return_index=True)[1]]]] = 1
        if not (one_sided := claims[: len(links)] - claims[len(links) :]).any():
            return
        shift -= one_sided * 0.4 * 0.93**round_number


def _integer_program(problem: Problem) -> tuple[np.ndarray, bool]:
    """Variables: one for each pair of nodes, then one for each link. Constraints on order are added as they break."""
    optimize, sparse = require("scipy.optimize", "mrp", "scipy"), require("scipy.sparse", "mrp", "scipy")
    gains, links = problem.gains, problem.links
    (height, width), size = gains.shape, gains.size + len(links)
    cells, link_variables = np.arange(gains.size).reshape(gains.shape), gains.size + np.arange(len(links))

    def at_most(limit: int, rows: np.ndarray, variables: np.ndarray, factors: np.ndarray | int = 1) -> object:
        entries = np.broadcast_to(factors, len(rows)), (rows, variables)
        return optimize.LinearConstraint(sparse.csr_array(entries, shape=(rows.max() + 1, size)), ub=limit)

    constraints = [
        at_most(1, np.concatenate([cells // width, height + cells % width], None), np.tile(cells.ravel(), 2))
    ]
    for end in (0, 2) if len(links) else ():
        cell = cells[links[:, end], links[:, end + 1]]
        for tuple_column in (4, 5):  # a tuple is shared at most once, and only if its end's pair is chosen
            _, first, row = np.unique(
                links[:, tuple_column] * gains.size + cell, return_index=True, return_inverse=True
            )
            rows, variables = (
                np.concatenate([row, np.arange(len(first))]),
                np.concatenate([link_variables, cell[first]]),
            )
            constraints.append(at_most(0, rows, variables, np.repeat([1, -1], [len(row), len(first)])))
    choice = np.full(height, NONE)
    for _ in range(SOLVER_CALLS):
        result = optimize.milp(
            -np.concatenate([gains.clip(min=0).ravel(), np.ones(len(links))]),
            integrality=1,
            bounds=(0, np.concatenate([gains.ravel() >= 0, np.ones(len(links))])),
            constraints=constraints,
            options={"node_limit": SOLVER_NODES},
        )
        if result.x is None:
            break
        chosen = result.x[: gains.size].reshape(gains.shape) > 0.5
        choice = np.where(chosen.any(1), chosen.argmax(1), NONE)
        if problem.constraint is None or not (conflicts := problem.conflicts(choice)).any():
            return choice, result.status == 0
        partner, barred = (~problem.constraint[1]).nonzero()
        for node, other in zip(*conflicts.nonzero(), strict=True):
            rows = np.concatenate([np.arange(width), partner])
            constraints.append(at_most(1, rows, np.concatenate([cells[node], cells[other, barred]])))
    return problem.mended(choice), False
