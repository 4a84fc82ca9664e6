"""The arithmetic behind the built-in problems on the Möbius function and the Collatz sequence."""

import functools
import math

import numpy as np

MOBIUS_LIMIT = 10**18


@functools.cache
def primes_up_to(limit: int) -> np.ndarray:
    import sympy  # slow to import

    return np.fromiter(sympy.sieve.primerange(limit + 1), np.int64)


def mobius(n: int) -> int:
    """Of 1 <= n <= MOBIUS_LIMIT. What is left after the primes up to the cube root has two factors at most."""
    import sympy

    primes = primes_up_to(2 ** -(-n.bit_length() // 3))
    factors = primes[n % primes == 0].tolist()
    rest = n // math.prod(factors)
    if any(rest % prime == 0 for prime in factors) or 1 < rest == math.isqrt(rest) ** 2:
        return 0
    return (-1) ** (len(factors) + sympy.isprime(rest))


def collatz_loops(n: int) -> tuple[int, int, int]:
    """For n >= 1: the next odd number after k steps of (3n + 1) / 2 and l of n / 2, with k and l."""
    rises = falls = 0
    while n > 0 and n % 2:
        n = (3 * n + 1) // 2
        rises += 1
    while n > 0 and n % 2 == 0:
        n //= 2
        falls += 1
    return n, rises, falls
