"""Records as a model takes them, and the order of training."""

import copy
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from common.batches import chunks, keyed_rng
from common.cli.errors import InputError
from tasks.caption.batch import Features, Item, by_photo
from tasks.caption.records import Record
from tasks.caption.sources import Sources
from tasks.caption.spec import DataSpec
from tasks.caption.text import END, Vocabulary, words_of

SAMPLED_PHOTOS = 512


def sentences_of(record: Record, rm_punc: bool, any_script: bool) -> list[list[str]]:
    if record.words is None:
        record.words = [words_of(caption, rm_punc, any_script) for caption in record.captions]
    return record.words


def widths_of(features: Features, key: str) -> list[int]:
    return [array.shape[-1] for array in features[key]]


def passes_per_epoch(records: int, args: Namespace) -> int:
    """A small data set is gone through several times, since all schedules count epochs."""
    return math.ceil(args.min_epoch_updates / math.ceil(records / args.batch_size))


class Dataset:
    """A record in a style that the model lacks has no item, and is scored as if its caption were empty."""

    def __init__(
        self, records: Sequence[Record], sources: Sources, spec: DataSpec, args: Namespace, training: bool = False
    ) -> None:
        self.records = records
        self.features = sources.features
        self.args = args
        self.words = [sentences_of(record, args.rm_punc, spec.any_script) for record in records]
        self.items: list[Item] = []
        photos = [(sources.key_of[record.image], record) for record in records]
        if photos and (widths := widths_of(self.features, photos[0][0])) != spec.widths:
            raise InputError(f"these features have the widths {widths}, but the model takes {spec.widths}")
        texts = spec.texts_for(photos, self.features, args)
        for number, (key, record) in enumerate(photos):
            if (style := spec.find_style(args.style[0] if args.style else record.style)) is not None:
                captions = [self._target(spec, words, training) for words in self.words[number]]
                self.items.append(Item(number, key, style, texts[number], captions))

    def _target(self, spec: DataSpec, words: list[str], training: bool) -> list[int]:
        ids = spec.vocabulary.encode(words)
        limit = self.args.max_length
        if spec.first_format == 1:
            return [*ids[:limit], END]
        # An end token where a caption was cut would teach the model to stop in the middle of a sentence.
        return ids[:limit] if training and len(ids) > limit else [*ids, END]

    def in_style(self, style: int) -> "Dataset":
        """The same records, all asked for in one style."""
        other = copy.copy(self)
        other.items = [item._replace(style=style) for item in self.items]
        return other

    def describe(self, vocabulary: Vocabulary) -> str:
        sentences = [words for captions in self.words for words in captions]
        unknown = vocabulary.unknown_share(Counter(word for words in sentences for word in words))
        longer = sum(len(words) > self.args.max_length for words in sentences)
        return (
            f"{len(self.records):,} records of {len({record.image for record in self.records}):,} photos, "
            f"{len(sentences):,} captions ({longer:,} of over {self.args.max_length} words), "
            f"{unknown:.1%} unknown words"
        )

    def plan(self, epoch: int) -> list[list[Item]]:
        """An epoch's global batches. Photos are shuffled whole, so that each is projected once for all its styles."""
        groups = by_photo(self.items)
        passes = passes_per_epoch(len(self.items), self.args)
        batches: list[list[Item]] = []
        for visit in range(epoch * passes, (epoch + 1) * passes):
            order = keyed_rng(self.args.seed, "order", visit).permutation(len(groups))
            items = (item._replace(visit=visit) for index in order for item in groups[index])
            batches += chunks(items, self.args.batch_size)
        return batches

    def drawn(self, item: Item) -> Item:
        """With `seq_per_img` of its captions: a run of them, or draws with replacement if it has too few."""
        wanted = self.args.seq_per_img
        captions = item.captions
        if wanted in (None, len(captions)):
            return item
        rng = keyed_rng(self.args.seed, "captions", item.visit, item.number)
        if len(captions) < wanted:
            return item._replace(captions=[captions[index] for index in rng.integers(len(captions), size=wanted)])
        start = rng.integers(len(captions) - wanted + 1)
        return item._replace(captions=captions[start : start + wanted])

    def sample_features(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of photos from all over the set: whole ones, and regions."""
        keys = list(dict.fromkeys(item.photo for item in self.items))
        wholes, cells = zip(*(self.features[key] for key in keys[:: 1 + len(keys) // SAMPLED_PHOTOS]), strict=True)
        return torch.from_numpy(np.stack(wholes)).float(), torch.from_numpy(np.concatenate(cells)).float()
