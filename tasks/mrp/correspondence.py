"""The one-to-one node correspondence under which two graphs share most tuples.

A Lagrangian relaxation (after Klau 2009) finds good correspondences and an upper bound, by linear assignments alone.
Mostly the two meet. Where they do not, branch and bound goes on, within a budget of work that is counted, never timed,
so that every machine gives the same answer.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from common.cli.errors import require

ROUNDS = 40  # of the relaxation, before any branching
BRANCH_ROUNDS = 10  # in each branch, which starts from its parent's multipliers
FIRST_WORK = 2 * 10**9  # the most that the first may take, in the units of `Problem.round_work`
BRANCH_WORK = 5 * 10**8  # and all the branches together
FIRST_STEP, BRANCH_STEP, STEP_DECAY = 0.4, 0.05, 0.93  # of the multipliers
NONE = -1


@dataclass(frozen=True)
class Problem:
    """Gold nodes are i and d, system nodes j."""

    gains: np.ndarray  # (gold, system) tuples shared if i corresponds to j; -1 where it may not
    links: np.ndarray  # (., 5) gold source, system source, gold target, system target, gold tuple
    ordered: bool = False  # the order of nodes is kept
    # If gold[i, d], and i corresponds to j, then d may only correspond to a node j' with system[j, j'].
    nesting: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def round_work(self) -> int:
        """Roughly the array elements that one round touches."""
        assigning = 2000 * len(self.gains) if self.ordered else self.gains.size * min(self.gains.shape) // 200
        return 20_000 + self.gains.size + assigning + 10 * len(self.links)

    def shared_links(self, choice: np.ndarray) -> np.ndarray:
        return (choice[self.links[:, 0]] == self.links[:, 1]) & (choice[self.links[:, 2]] == self.links[:, 3])

    def value(self, choice: np.ndarray) -> int:
        (nodes,) = (choice != NONE).nonzero()
        return int(self.gains[nodes, choice[nodes]].sum() + self.shared_links(choice).sum())

    def in_order(self) -> np.ndarray:
        """The first node with the first, and so on, where that is allowed."""
        choice = np.full(len(self.gains), NONE)
        (allowed,) = (self.gains.diagonal() >= 0).nonzero()
        choice[allowed] = allowed
        return self.mended(choice)

    def mended(self, choice: np.ndarray) -> np.ndarray:
        """Without the nodes that break the nesting, the worst first."""
        if self.nesting is None:
            return choice
        choice, mapped = choice.copy(), choice != NONE
        conflicts = self.nesting[0] & mapped[:, None] & mapped & ~self.nesting[1][np.ix_(choice, choice)]
        conflicts |= conflicts.T
        counts = conflicts.sum(1)
        while counts[worst := counts.argmax()] > 0:
            choice[worst] = NONE
            counts[worst] = 0
            counts -= conflicts[worst]
        return choice


class Branch(NamedTuple):
    """What is left to decide once some pairs of nodes are settled and others ruled out."""

    problem: Problem
    shifts: np.ndarray  # (links,) the multipliers: how much more than half of a link its source pair gets
    settled: np.ndarray  # (gold,) partners
    value: int  # of the settled pairs
    bound: int

    def without(self, node: int, partner: int) -> "Branch":
        gains = self.problem.gains.copy()
        gains[node, partner] = -1
        return self._with_gains(gains)

    def settling(self, node: int, partner: int) -> "Branch":
        problem = self.problem
        gains = problem.gains.copy()
        settled = self.settled.copy()
        for end, other in ((0, 2), (2, 0)):  # its links now depend on their other end alone
            links = problem.links[(problem.links[:, end] == node) & (problem.links[:, end + 1] == partner)]
            np.add.at(gains, (links[:, other], links[:, other + 1]), 1)
        gains[node] = gains[:, partner] = -1
        settled[node] = partner
        if problem.ordered:
            gains[:node, partner:] = gains[node:, :partner] = -1
        if problem.nesting is not None:
            gold, system = problem.nesting
            gains[np.outer(gold[node], ~system[partner]) | np.outer(gold[:, node], ~system[:, partner])] = -1
        return self._with_gains(gains)._replace(settled=settled, value=self.value + int(problem.gains[node, partner]))

    def _with_gains(self, gains: np.ndarray) -> "Branch":
        links = self.problem.links
        possible = (gains[links[:, 0], links[:, 1]] >= 0) & (gains[links[:, 2], links[:, 3]] >= 0)
        problem = replace(self.problem, gains=gains, links=links[possible])
        return self._replace(problem=problem, shifts=self.shifts[possible])


class Relaxed(NamedTuple):
    choice: np.ndarray  # (gold,) partners
    claims: np.ndarray  # (gold,) what each node counts on; their sum bounds every correspondence
    shifts: np.ndarray


class Search:
    """Depth first. `best` holds each gold node's partner or NONE, and none is worth more than `bound`."""

    def __init__(self, problem: Problem, ceiling: int) -> None:
        """`ceiling` is any bound that is known already."""
        self.best = np.full(len(problem.gains), NONE)
        self.value = 0
        self.work = 0
        self.open: list[Branch] = []
        if problem.gains.size:
            rounds = max(1, min(ROUNDS, FIRST_WORK // problem.round_work))
            self._explore(Branch(problem, np.zeros(len(problem.links)), self.best, 0, ceiling), rounds, FIRST_STEP)

    @property
    def bound(self) -> int:
        return max([self.value, *(branch.bound for branch in self.open)])

    def go_on(self) -> None:
        self.work = 0
        while self.open and self.work + BRANCH_ROUNDS * self.open[-1].problem.round_work <= BRANCH_WORK:
            if (branch := self.open.pop()).bound > self.value:
                self._explore(branch, BRANCH_ROUNDS, BRANCH_STEP)

    def _explore(self, branch: Branch, rounds: int, step: float) -> None:
        problem = branch.problem
        tightest = None
        least = math.inf
        self.work += 4 * problem.round_work  # for spec it up
        for relaxed in itertools.islice(_relaxations(problem, branch.shifts, step), rounds):
            self.work += problem.round_work
            if branch.value + problem.value(relaxed.choice) > self.value:
                choice = problem.mended(relaxed.choice)
                if (value := branch.value + problem.value(choice)) > self.value:
                    self.best = np.maximum(choice, branch.settled)
                    self.value = value
            if (claimed := math.fsum(relaxed.claims)) < least:
                tightest = relaxed
                least = claimed
                branch = branch._replace(bound=min(branch.bound, branch.value + int(claimed + 1e-6)))
            if branch.bound <= self.value:
                return
        assert tightest
        branch = branch._replace(shifts=tightest.shifts)
        if BRANCH_ROUNDS * problem.round_work > BRANCH_WORK:  # too large to branch on
            self.open.append(branch)
            return
        node = _most_doubtful(problem, tightest)
        self.open += [branch.without(node, tightest.choice[node]), branch.settling(node, tightest.choice[node])]


def _relaxations(problem: Problem, shifts: np.ndarray, step: float) -> Iterator[Relaxed]:
    """A link's worth is split between its two pairs of nodes, each of which then claims its part on its own."""
    gains = problem.gains
    links = problem.links
    nodes, partners = links[:, [0, 2]].T.ravel(), links[:, [1, 3]].T.ravel()  # (2 * links,) sources, then targets
    # A pair of nodes may claim a gold tuple only once, whichever system tuple it goes with.
    claim = np.concatenate([2 * links[:, 4], 2 * links[:, 4] + 1]).astype(int) * gains.shape[1] + partners
    order = claim.argsort(kind="stable")
    is_first = np.diff(claim[order], prepend=-1) != 0
    starts = is_first.nonzero()[0]
    group = is_first.cumsum() - 1
    nodes = nodes[order]
    partners = partners[order]
    costs = np.empty(gains.shape)
    del claim
    for round_number in itertools.count():
        parts = np.concatenate([0.5 + shifts, 0.5 - shifts])[order]
        largest = np.maximum.reduceat(parts, starts).clip(min=0) if len(links) else parts
        costs.fill(0)  # in place, since for the largest graphs it takes 200 MB
        np.subtract.at(costs, (nodes[starts], partners[starts]), largest)
        costs -= gains
        np.minimum(costs, 0, out=costs)
        choice = _alignment(costs) if problem.ordered else _assignment(costs)
        yield Relaxed(choice, np.where(choice == NONE, 0, -costs[np.arange(len(choice)), choice]), shifts)

        (candidates,) = ((parts == largest[group]) & (choice[nodes] == partners)).nonzero()
        claimed = np.zeros(len(parts))
        claimed[order[candidates[np.diff(group[candidates], prepend=-1) != 0]]] = 1
        one_sided = claimed[: len(links)] - claimed[len(links) :]
        if not one_sided.any():
            return
        shifts = shifts - one_sided * step * STEP_DECAY**round_number


def _most_doubtful(problem: Problem, relaxed: Relaxed) -> int:
    """The paired node whose claim exceeds most what it really gets."""
    choice = problem.mended(relaxed.choice)
    real = np.where(choice == NONE, 0, problem.gains[np.arange(len(choice)), choice]).astype(float)
    np.add.at(real, problem.links[problem.shared_links(choice)][:, [0, 2]].ravel(), 0.5)
    (paired,) = (relaxed.choice != NONE).nonzero()
    return int(paired[(relaxed.claims - real)[paired].argmax()])


def _assignment(costs: np.ndarray) -> np.ndarray:
    """The cheapest partners. A pair that costs 0 is no pair."""
    nodes, partners = require("scipy.optimize", "mrp", "scipy").linear_sum_assignment(costs)
    choice = np.full(len(costs), NONE)
    choice[nodes] = np.where(costs[nodes, partners] < 0, partners, NONE)
    return choice


def _alignment(costs: np.ndarray) -> np.ndarray:
    """The cheapest partners that keep the order, by dynamic programming."""
    cheapest = np.zeros(costs.shape[1] + 1)  # [j]: of the gold nodes so far and the first j system nodes
    takes, skips_partner = np.zeros((2, *costs.shape), bool)
    for node, row in enumerate(costs):
        paired = cheapest[:-1] + row
        takes[node] = (row < 0) & (paired < cheapest[1:])
        ending_here = np.where(takes[node], paired, cheapest[1:])
        cheapest[1:] = np.minimum.accumulate(ending_here)
        skips_partner[node] = cheapest[1:] < ending_here
    choice = np.full(len(costs), NONE)
    node = len(costs) - 1
    partner = costs.shape[1] - 1
    while node >= 0 and partner >= 0:
        if skips_partner[node, partner]:
            partner -= 1
        elif takes[node, partner]:
            choice[node] = partner
            node = node - 1
            partner = partner - 1
        else:
            node -= 1
    return choice
