"""Training pairs that are varied anew each epoch, by the seed and their place alone.

A small corpus has short sentences and few names, so its model stops early and cannot pass on a word that it has never
seen. Joined pairs teach the first, and copied words the second.
"""

import itertools
from argparse import Namespace
from collections.abc import Sequence

import numpy as np

from common.batches import keyed_rng
from common.cli.errors import InputError
from tasks.nmt.data.mixture import Mixture
from tasks.nmt.dev import DevSet
from tasks.nmt.likeness import MARK, Marker, is_marked
from tasks.nmt.splitting import Splitter
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import WORD_START, Vocabulary

RARE_WORD = range(3, 13)  # its pieces
LONGEST_JOINED = 128  # tokens of a side


class Augmenter:
    """`--unlike_share`, `--copy_share`, `--join_share` and `--subword_drop`, in that order."""

    def __init__(
        self, vocabularies: Sequence[Vocabulary], data: Mixture, dev_sets: Sequence[DevSet], args: Namespace
    ) -> None:
        source, target = vocabularies
        if args.copy_share and not (args.share_emb and source.kind in ("sentencepiece", "pieces")):
            raise InputError("--copy_share needs --share_emb, and SentencePiece's pieces")
        self.args = args
        self._mark = Marker(args.unlike_share, vocabularies, data, dev_sets)
        self._split_source = Splitter(source, args.subword_drop[0])
        self._split_target = Splitter(target, args.subword_drop[-1])
        self._tags = {MARK, *source.tags.values()}
        self._word_starts = {index for token, index in source.ids.items() if token.startswith(WORD_START)}
        self._letters = {index for token, index in source.ids.items() if token.lstrip(WORD_START).isalnum()}
        self._letters -= set(target.forbidden)

    def __call__(self, batches: list[list[Pair]], place: Sequence[int]) -> list[list[Pair]]:
        """One update's batches."""
        rng = keyed_rng(self.args.seed, "augmenting", *place)
        if self.args.unlike_share:
            batches = [[self._mark(pair) for pair in batch] for batch in batches]
        if self.args.copy_share:
            words = [word for batch in batches for pair in batch for word in self._rare_words(pair.source)]
            batches = [[self._with_copies(pair, words, rng) for pair in batch] for batch in batches]
        if self.args.join_share:
            batches = [self._joined(batch, rng) for batch in batches]
        if any(self.args.subword_drop):
            batches = [[self._split(pair, rng) for pair in batch] for batch in batches]
        return batches

    def _starts(self, ids: list[int]) -> list[int]:
        """Where the words begin."""
        return [place for place, piece in enumerate(ids) if piece in self._word_starts]

    def _rare_words(self, ids: list[int]) -> list[list[int]]:
        """Those of several pieces, without the punctuation after them."""
        words = []
        for start, end in itertools.pairwise([*self._starts(ids), len(ids)]):
            word = [ids[start], *itertools.takewhile(self._letters.__contains__, ids[start + 1 : end])]
            if len(word) in RARE_WORD and word[0] in self._letters:
                words.append(word)
        return words

    def _with_copies(self, pair: Pair, words: list[list[int]], rng: np.random.Generator) -> Pair:
        """Words of other sentences go into both sides, at the same relative place."""
        while words and rng.random() < self.args.copy_share:
            word = words[rng.integers(len(words))]
            share = rng.random()
            pair = Pair(self._inserted(pair.source, word, share), self._inserted(pair.target, word, share))
        return pair

    def _inserted(self, ids: list[int], word: list[int], share: float) -> list[int]:
        starts = self._starts(ids) or [len(ids)]
        start = starts[int(share * len(starts))]
        return ids[:start] + word + ids[start:]

    def _joined(self, batch: list[Pair], rng: np.random.Generator) -> list[Pair]:
        """A batch is of one corpus, and marked pairs join only each other, so the first one's tags serve them all."""
        joined: list[Pair] = []
        shuffled = [batch[index] for index in rng.permutation(len(batch))]
        for pair in sorted(shuffled, key=is_marked):
            source, target = pair
            if joined and is_marked(joined[-1]) == is_marked(pair) and rng.random() < self.args.join_share:
                untagged = [piece for piece in source if piece not in self._tags]
                longer = Pair(joined[-1].source + untagged, joined[-1].target + target)
                if max(map(len, longer)) <= LONGEST_JOINED:
                    joined[-1] = longer
                    continue
            joined.append(pair)
        return joined

    def _split(self, pair: Pair, rng: np.random.Generator) -> Pair:
        return Pair(self._split_source(pair.source, rng), self._split_target(pair.target, rng))
