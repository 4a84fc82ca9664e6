"""Training on a part of a generated problem, so that the rest is unseen: a share of its inputs, or a fixed set."""

import hashlib
import itertools
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common.batches import keyed_rng
from common.cli.errors import InputError
from common.data import cache
from common.logs import log
from tasks.seq2seq.encoding import Example

MOST_EXAMPLES = 10**8
MOST_REPEATS = 10_000  # in a row, after which a problem has no new inputs


class Share:
    """Whether an input is for training follows from its hash, so the problem need not be listed."""

    def __init__(self, share: float, split_seed: int) -> None:
        self._limit = int(share * 2**64)
        self._seed = split_seed

    def __contains__(self, fingerprint: int) -> bool:
        digest = hashlib.blake2b(f"{self._seed} {fingerprint}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "big") < self._limit

    def holds(self, examples: Sequence[Example]) -> list[bool]:
        return [example.fingerprint() in self for example in examples]


class FixedSet:
    """The first `train_size` different inputs of a stream. Only their places in it are kept."""

    def __init__(self, args: Namespace, draw: Callable[[int], Example], inputs: Any) -> None:
        """`draw` gives the example at a place. `inputs` has all that it depends on, for the cache's key."""
        self.size = args.train_size
        self.first_class_size = args.first_class_size
        self._draw = draw
        with cache.cached(args, "seq2seq-fixed", [self.size, inputs], self._build) as store:
            self._places = store["places"][:]
            self._fingerprints = store["fingerprints"][:]  # sorted

    def _build(self, draft: cache.Draft) -> None:
        log.info("drawing the %s examples of the training set", f"{self.size:,}")
        place_of: dict[int, int] = {}
        last_new = 0
        for place in itertools.count():
            if place_of.setdefault(self._draw(place).fingerprint(), place) == place:
                last_new = place
            if len(place_of) == self.size:
                break
            if place - last_new > MOST_REPEATS:
                raise InputError(f"--train_size {self.size:,}: the problem has only about {len(place_of):,} inputs")
        draft["places"] = np.fromiter(place_of.values(), np.int64)
        draft["fingerprints"] = np.sort(np.fromiter(place_of, np.int64))

    def holds(self, examples: Sequence[Example]) -> list[bool]:
        wanted = np.array([example.fingerprint() for example in examples], np.int64)
        return (self._fingerprints.take(self._fingerprints.searchsorted(wanted), mode="clip") == wanted).tolist()

    def example(self, index: int) -> Example:
        return self._draw(int(self._places[index]))


def indices(args: Namespace, size: int, first_class_size: int, step: int, count: int) -> list[int]:
    """One update's examples of a file or a fixed set, over all processes."""
    if args.batch_load:
        return [place % size for place in range(step * count, (step + 1) * count)]
    rng = keyed_rng(args.seed, "draw", step)
    if not args.two_classes:
        return rng.integers(size, size=count).tolist()
    first = rng.random(count) < args.first_class_prob  # the two-set mix of Charton and Kempe 2024
    return rng.integers(np.where(first, 0, first_class_size), np.where(first, first_class_size, size)).tolist()
