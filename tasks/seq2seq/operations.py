"""The built-in problems. Like a user's own, each is a function `(rng, args) -> (input, answer)`, or None to redraw."""

import math
import random
from argparse import Namespace
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from common.cli.errors import InputError
from tasks.seq2seq import number_theory
from tasks.seq2seq.encoding import Value

Operation = Callable[["Sampler", Namespace], tuple[Value, Value] | None]
OUTCOME_POWERS = {"log_uniform": 1.0, "inverse_sqrt": 0.5, "uniform": 0.0}  # a gcd of k has weight k^-power
COPRIME_TRIES = 1000
HUNDREDTH_PRIME = 541


class Sampler(random.Random):
    """Python's generator, which is exact for integers of any size, with the run's distributions."""

    def __init__(
        self, *, args: Namespace, operands: str = "uniform", outcomes: str = "natural", largest_prime: int | None = None
    ) -> None:
        super().__init__(0)
        self.low = args.minint
        self.high = args.maxint
        self.spread = operands
        self.outcomes = None  # cumulative weights of the gcds 1, 2, ..., if those are drawn first
        if outcomes != "natural":
            values = np.arange(1, args.max_outcome + 1)
            allowed = _is_smooth(values, largest_prime) if largest_prime else True
            self.outcomes = np.cumsum(allowed * values ** -OUTCOME_POWERS[outcomes]).tolist()

    def integers(self, low: int, high: int, count: int) -> list[int]:
        """Uniform, both ends included."""
        return [self.randrange(low, high + 1) for _ in range(count)]

    def operands(self, count: int, factor: int = 1) -> list[int]:
        """Numbers from `minint` to `maxint`, as `--operand_distribution` says; or cofactors of `factor` in them."""
        low = -(-self.low // factor)
        high = self.high // factor
        if self.spread == "uniform":
            return self.integers(low, high, count)
        evenly = [self.spread == "mixed" and self.random() < 0.5 for _ in range(count)]
        return [self.randrange(low, high + 1) if even else self._log_uniform(low, high) for even in evenly]

    def _log_uniform(self, low: int, high: int) -> int:
        bits = self.uniform(math.log2(low), math.log2(high + 1))
        spare = max(0, int(bits) - 32)  # a float has too few digits for the low end of a large number
        number = int(2 ** (bits - spare)) << spare | self.getrandbits(spare)
        return min(max(number, low), high)


class Int2IntSampler(Sampler):
    """Int2Int's own stream for one of its workers."""

    def __init__(self, *, args: Namespace, worker: int) -> None:
        super().__init__(args=args)
        self.state = np.random.RandomState([worker, 0, args.seed])

    def integers(self, low: int, high: int, count: int) -> list[int]:
        return self.state.randint(low, high + 1, count, dtype=np.int64).tolist()


def _is_smooth(values: np.ndarray, largest_prime: int) -> np.ndarray:
    rest = values.copy()
    for factor in range(2, min(largest_prime, len(values)) + 1):
        while (divisible := rest % factor == 0).any():
            rest[divisible] //= factor
    return rest == 1


def with_gcd(rng: Sampler, outcome: int) -> tuple[Value, Value]:
    """Two coprime numbers, multiplied by the outcome (Charton 2024, arXiv 2308.15594)."""
    for _ in range(COPRIME_TRIES if rng.high // outcome * outcome >= rng.low else 0):
        a, b = rng.operands(2, outcome)
        if math.gcd(a, b) == 1:
            return [a * outcome, b * outcome], outcome
    raise InputError(f"found no pair from --minint to --maxint whose gcd is {outcome}; lower --max_outcome")


def gcd(rng: Sampler, args: Namespace) -> tuple[Value, Value]:
    if rng.outcomes:
        return with_gcd(rng, rng.choices(range(1, len(rng.outcomes) + 1), cum_weights=rng.outcomes)[0])
    a, b = rng.operands(2)
    return [a, b], math.gcd(a, b)


def modular_add(rng: Sampler, args: Namespace) -> tuple[Value, Value]:
    a, b = rng.operands(2)
    return [a, b], (a + b) % args.modulus


def modular_mul(rng: Sampler, args: Namespace) -> tuple[Value, Value]:
    a, b = rng.operands(2)
    return [a, b], a * b % args.modulus


def _lowest_terms(numerator: int, denominator: int) -> list[int]:
    return list(Fraction(numerator, denominator).as_integer_ratio())


def fraction_add(rng: Sampler, args: Namespace) -> tuple[Value, Value] | None:
    a, b, c, d = rng.operands(4)
    return ([a, b, c, d], _lowest_terms(a * d + b * c, b * d)) if b * d else None


def fraction_product(rng: Sampler, args: Namespace) -> tuple[Value, Value] | None:
    a, b, c, d = rng.operands(4)
    return ([a, b, c, d], _lowest_terms(a * c, b * d)) if b * d else None


def fraction_compare(rng: Sampler, args: Namespace) -> tuple[Value, Value] | None:
    a, b, c, d = rng.operands(4)
    return ([a, b, c, d], int(Fraction(a, b) > Fraction(c, d))) if b * d else None


def fraction_determinant(rng: Sampler, args: Namespace) -> tuple[Value, Value]:
    a, b, c, d = rng.operands(4)
    return [a, b, c, d], a * d - b * c


def fraction_simplify(rng: Sampler, args: Namespace) -> tuple[Value, Value] | None:
    k, p, q = rng.operands(3)
    if k == 1:
        (k,) = rng.integers(2, max(2, args.maxint), 1)
    if not k * q:
        return None
    p, q = _lowest_terms(p, q)
    return [k * p, k * q], [p, q]


def fraction_round(rng: Sampler, args: Namespace) -> tuple[Value, Value] | None:
    k, p, q = rng.operands(3)
    high = max(p, q)
    low = high - 1 if p == q else min(p, q)
    return ([k * high + low, high], k) if low >= 0 else None


def matrix_rank(rng: Sampler, args: Namespace) -> tuple[Value, Value] | None:
    (rank,) = rng.integers(1, min(args.dim1, args.dim2), 1)
    left, right = (
        np.array(rng.integers(-args.maxint, args.maxint, rows * columns), object).reshape(rows, columns)
        for rows, columns in ((args.dim1, rank), (rank, args.dim2))
    )
    matrix = left @ right  # of Python integers, which cannot overflow
    scaled = (matrix / max(1, abs(matrix).max())).astype(float)
    return (matrix.tolist(), rank) if np.linalg.matrix_rank(scaled) == rank else None


def mobius_of_residues(rng: Sampler, args: Namespace) -> tuple[Value, Value]:
    """From n modulo the first 100 primes (Lowry-Duda 2025, arXiv 2502.10335)."""
    (n,) = rng.operands(1)
    return (n % number_theory.primes_up_to(HUNDREDTH_PRIME)).tolist(), number_theory.mobius(n)


def squarefree_of_residues(rng: Sampler, args: Namespace) -> tuple[Value, Value]:
    residues, mobius = mobius_of_residues(rng, args)
    return residues, abs(mobius)


def long_collatz_step(rng: Sampler, args: Namespace) -> tuple[Value, Value] | None:
    """From an odd number, up and down to the next odd one (Charton and Narayanan 2025, arXiv 2511.10811)."""
    (n,) = rng.operands(1)
    return (n, number_theory.collatz_loops(n)[0]) if n % 2 else None


# Each name's function and `data_types`.
BUILT_IN: dict[str, tuple[Operation | None, str]] = {
    "gcd": (gcd, "int[2]:int"),
    "modular_add": (modular_add, "int[2]:int"),
    "modular_mul": (modular_mul, "int[2]:int"),
    "fraction_add": (fraction_add, "int[4]:int[2]"),
    "fraction_product": (fraction_product, "int[4]:int[2]"),
    "fraction_compare": (fraction_compare, "int[4]:range(2)"),
    "fraction_determinant": (fraction_determinant, "int[4]:int"),
    "fraction_simplify": (fraction_simplify, "int[2]:int[2]"),
    "fraction_round": (fraction_round, "int[2]:int"),
    "matrix_rank": (matrix_rank, "int[][]:range(1,101)"),
    "mobius_of_residues": (mobius_of_residues, "int[100]:range(-1,2)"),
    "squarefree_of_residues": (squarefree_of_residues, "int[100]:range(2)"),
    "long_collatz_step": (long_collatz_step, "int:int"),
    "elliptic": (None, "any:int"),
}
