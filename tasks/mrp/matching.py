"""Which query stands for which gold node: the Hungarian method, and then a choice among twins."""

import functools
import itertools
import math

import numpy as np

from common.cli.errors import require
from tasks.mrp.examples import TWIN, Example

MOST_COMBINATIONS = 2048
MISFIT_COST = 1e3  # above any sum of scores, so that it is paid only where it must be


def assign(scores: np.ndarray, example: Example, per_token: int) -> np.ndarray:
    """(queries, n) -> (n,) the query of each node, for the greatest sum of scores. ValueError if there is no way."""
    if len(scores) < len(example.nodes):
        raise ValueError("more nodes than queries")
    costs = MISFIT_COST * example.misfit().repeat(per_token, 0) - np.nan_to_num(scores, posinf=0, neginf=0)
    return require("scipy.optimize", "mrp", "scipy").linear_sum_assignment(costs.T)[1]


def fits(example: Example, per_token: int) -> bool:
    try:
        assign(np.zeros((example.length * per_token, len(example.nodes))), example, per_token)
    except ValueError:
        return False
    return True


def queries_needed(example: Example) -> int:
    """The fewest queries a token with which every node gets one."""
    return next(per_token for per_token in itertools.count(1) if fits(example, per_token))


@functools.cache
def _permutations(size: int) -> np.ndarray:
    return np.array(list(itertools.permutations(range(size))))


def has_twins(example: Example) -> bool:
    twin = example.nodes[:, TWIN]
    return len(np.unique(twin)) < len(twin)


def among_twins(presence: np.ndarray, example: Example) -> np.ndarray:
    """(n, n) edge logits between the matched queries -> (n,) which of those each node takes instead of its own.

    Twins differ in their edges alone. The least edge-presence loss is the greatest sum of logits on gold edges.
    """
    twin = example.nodes[:, TWIN]
    (sources, targets) = example.edges.T
    groups = sorted((np.flatnonzero(twin == number) for number in np.flatnonzero(np.bincount(twin) > 1)), key=len)
    options = np.arange(len(twin))[None]
    large = []

    def best(options: np.ndarray) -> np.ndarray:
        return options[presence[options[:, sources], options[:, targets]].sum(1).argmax()]

    for group in groups:
        if len(options) * math.factorial(min(len(group), 10)) > MOST_COMBINATIONS:
            large.append(group)
            continue
        orders = group[_permutations(len(group))]
        options = options.repeat(len(orders), 0)
        options[:, group] = np.tile(orders, (len(options) // len(orders), 1))
    choice = best(options)
    for group in large:  # one position at a time, by the best swap with a later one
        for at, node in enumerate(group[:-1]):
            others = group[at:]
            options = np.tile(choice, (len(group) - at, 1))
            options[:, node] = choice[others]
            options[np.arange(len(others)), others] = choice[node]
            choice = best(options)
    return choice
