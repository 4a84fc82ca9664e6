"""The reward of a caption: CIDEr-D and BLEU-4 on ids, end token included, with frequencies from the training set."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from common.data import cache
from common.distributed import World
from common.logs import log
from tasks.caption import ngrams
from tasks.caption.batch import Item
from tasks.caption.scoring import ENDING_WORDS
from tasks.caption.text import END, UNK, Vocabulary

Samples = Sequence[Sequence[Sequence[int]]]  # for each item, the ids of each sample


def reference_ids(references: Iterable[Sequence[Sequence[str]]], vocabulary: Vocabulary) -> list[list[list[int]]]:
    """Uncut, and with ids of their own for rare words: writing `UNK` must earn nothing."""
    ids: dict[str, int] = defaultdict(lambda: len(ids) + 1, vocabulary.ids)
    ids[UNK] = -1
    return [
        [[*(ids[word] for word in reference), END] for reference in item_references] for item_references in references
    ]


class Reward:
    def __init__(
        self,
        references: Sequence[Sequence[Sequence[str]]],
        vocabulary: Vocabulary,
        args: Namespace,
    ) -> None:
        """`references` has the words of each caption of each training record."""

        def build(file: cache.Draft) -> None:
            log.info("counting the n-grams of %s records for the reward", f"{len(references):,}")
            file.update(ngrams.tabulate(reference_ids(references, vocabulary)))

        # Mapped, so that the processes of a node share one copy, and only what is looked up is read.
        with cache.cached(args, "caption-ngrams", [references, vocabulary.words], build) as file:
            self.table = {
                name: np.asarray(np.memmap(file.filename, array.dtype, "r", array.id.get_offset(), array.shape))
                for name, array in file.items()
            }
        self.cider_weight = args.cider_reward_weight
        self.bleu_weight = args.bleu_reward_weight

    def __call__(self, captions: Sequence[Sequence[int]], records: Sequence[int]) -> np.ndarray:
        matches = ngrams.Matches(self.table, captions, records)
        rewards = self.cider_weight * matches.cider()
        if self.bleu_weight:
            rewards += self.bleu_weight * ngrams.bleu(matches.bleu_statistics())[:, -1]
        return rewards


class Endings:
    """The last words of all samples of an update. CIDEr alone rewards one stock ending on every caption."""

    def __init__(self, rollouts: Iterable[tuple[Sequence[Item], Samples]], world: World) -> None:
        """Of this process's items, each with its samples. Collective."""
        own = [
            (item.style, _ending(caption))
            for items, samples in rollouts
            for item, captions in zip(items, samples, strict=True)
            for caption in captions
        ]
        self.counts = Counter(ending for endings in world.gather(own) for ending in endings)
        self.by_style = Counter(style for style, _ in self.counts.elements())

    def shares(self, items: Sequence[Item], samples: Samples) -> np.ndarray:
        """(I, samples): the share of the other items' samples in that style which end in the same way."""
        shares = []
        for item, captions in zip(items, samples, strict=True):
            endings = list(map(_ending, captions))
            others = max(1, self.by_style[item.style] - len(endings))
            shares.append([(self.counts[item.style, ending] - endings.count(ending)) / others for ending in endings])
        return np.array(shares)


def _ending(caption: Sequence[int]) -> tuple[int, ...]:
    return tuple([word for word in caption if word != END][-ENDING_WORDS:])
