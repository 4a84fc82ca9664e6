"""Subword sampling, in the spirit of BPE-dropout (Provilkov et al. 2020): pieces fall apart into smaller ones.

It works on ids, so it needs neither the text nor the merges, and serves any SentencePiece or subword-nmt vocabulary.
"""

import numpy as np

from common.cli.errors import InputError
from tasks.nmt.vocabulary import CONTINUED, Vocabulary


class Splitter:
    """Each piece is split with the chance `rate` into two that spell it, and each of these may be split again."""

    def __init__(self, vocabulary: Vocabulary, rate: float) -> None:
        if rate and vocabulary.kind in ("words", "ids"):
            raise InputError(f"--subword_drop needs subwords, and this vocabulary has whole {vocabulary.kind}")
        self.rate = rate
        self._halves = _halves(vocabulary) if rate else {}

    def __call__(self, ids: list[int], rng: np.random.Generator) -> list[int]:
        if not self.rate:
            return ids
        pieces = []
        for piece, draw in zip(ids, rng.random(len(ids)).tolist(), strict=True):
            if draw < self.rate and piece in self._halves:
                ways = self._halves[piece]
                pieces += self(ways[int(draw / self.rate * len(ways))], rng)
            else:
                pieces.append(piece)
        return pieces


def _halves(vocabulary: Vocabulary) -> dict[int, list[list[int]]]:
    """For each piece that has any, the pairs of pieces that spell it."""
    unusable = {*vocabulary.forbidden, *vocabulary.byte_ids}
    ids = {token: index for token, index in vocabulary.ids.items() if index not in unusable}
    continued = CONTINUED if vocabulary.kind == "bpe" else ""
    halves: dict[int, list[list[int]]] = {}
    for token, index in ids.items():
        for cut in range(1, len(token.removesuffix(continued))):
            left = token[:cut] + continued
            right = token[cut:]
            if left in ids and right in ids:
                halves.setdefault(index, []).append([ids[left], ids[right]])
    return halves
