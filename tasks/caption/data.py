"""Records as a model takes them, and the order of training."""

import math
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch

from common.batches import keyed_rng
from common.cli.errors import InputError
from common.data.lines import windows
from common.data.skipped import Skipped
from common.storage.checkpoints import FORMAT_VERSION
from tasks.caption import backbone
from tasks.caption.batch import DENSE_CAPTIONS, Features, Item, by_photo
from tasks.caption.records import PLAIN_STYLE, Record
from tasks.caption.sources import Sources
from tasks.caption.text import END, FUNCTION_WORDS, Vocabulary, text_of, words_of

SAMPLED_PHOTOS = 512


@dataclass
class Setting:
    """What a model is built on, and every .pth carries. The defaults are what models of format 1 have."""

    vocabulary: Vocabulary
    styles: list[str]
    has_dense: bool
    widths: list[int]  # of the features of a whole photo, and of a region
    backbone: dict[str, Any] | None  # None if the features were extracted elsewhere
    any_script: bool = False  # which tokens it has; see text.py
    bad_endings: list[str] = field(default_factory=lambda: sorted(FUNCTION_WORDS))  # no training caption ends on them
    doubled_words: list[str] = field(default_factory=list)  # some training caption has them twice running
    dense_length: int = 16  # the most words of a dense caption that are read
    needs_dense: bool = False  # every training photo had dense captions
    first_format: int = FORMAT_VERSION  # of its run

    def carried(self) -> dict[str, Any]:
        shared = self.backbone and backbone.shared(self.backbone)
        return vars(self) | {"vocabulary": self.vocabulary.words, "backbone": shared}

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Setting":
        values = {part.name: content[part.name] for part in fields(cls) if part.name in content}
        values["vocabulary"] = Vocabulary(content["vocabulary"])
        return cls(**values)

    def text_of(self, words: Sequence[str]) -> str:
        return text_of(words, self.any_script)

    def find_style(self, name: str | None) -> int | None:
        if not self.styles:
            return 0
        known = [style.casefold() for style in self.styles]
        wanted = unicodedata.normalize("NFKC", name or PLAIN_STYLE).strip().casefold()
        return known.index(wanted) if wanted in known else None

    def style_id(self, name: str | None, place: str) -> int:
        if (style := self.find_style(name)) is None:
            problem = f"unknown style {name!r}" if name else "no style is named"
            raise InputError(f"{place}: {problem}; the model knows {', '.join(self.styles)}")
        return style

    def dense_ids(self, texts: Sequence[str], args: Namespace) -> tuple[tuple[int, ...], ...]:
        if not self.has_dense or not args.use_dense_captions:
            return ()
        sentences = (words_of(text, args.rm_punc, self.any_script) for text in texts[:DENSE_CAPTIONS])
        return tuple(tuple(self.vocabulary.encode(words[: self.dense_length])) for words in sentences if words)

    def check_dense(self, records: Sequence[Record], args: Namespace, skipped: Skipped) -> None:
        """Count the photos that lack dense captions. If all do, and none did in training, they were forgotten."""
        if not self.has_dense or not args.use_dense_captions:
            return
        if self.needs_dense and records and not any(record.dense for record in records):
            raise InputError(
                f"{records[0].place}: these photos have no dense captions, and every training photo had some. "
                "Give them with --densecap_dir, or do without by --use_dense_captions false"
            )
        for name in dict.fromkeys(record.image for record in records if not record.dense):
            skipped.note("photo(s) have no dense captions, so the model's text branch reads nothing", name)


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
        self, records: Sequence[Record], sources: Sources, setting: Setting, args: Namespace, training: bool = False
    ) -> None:
        self.records, self.features, self.args = records, sources.features, args
        self.words = [sentences_of(record, args.rm_punc, setting.any_script) for record in records]
        self.items: list[Item] = []
        for number, record in enumerate(records):
            if (style := setting.find_style(args.style[0] if args.style else record.style)) is not None:
                captions = [self._target(setting, words, training) for words in self.words[number]]
                dense = setting.dense_ids(record.dense, args)
                self.items.append(Item(number, sources.key_of[record.image], style, dense, captions))
        if self.items and (widths := widths_of(self.features, self.items[0].photo)) != setting.widths:
            raise InputError(f"these features have the widths {widths}, but the model takes {setting.widths}")

    def _target(self, setting: Setting, words: list[str], training: bool) -> list[int]:
        ids, limit = setting.vocabulary.encode(words), self.args.max_length
        if setting.first_format == 1:
            return [*ids[:limit], END]
        # An end token where a caption was cut would teach the model to stop in the middle of a sentence.
        return ids[:limit] if training and len(ids) > limit else [*ids, END]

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
        groups, passes = by_photo(self.items), passes_per_epoch(len(self.items), self.args)
        batches: list[list[Item]] = []
        for visit in range(epoch * passes, (epoch + 1) * passes):
            order = keyed_rng(self.args.seed, "order", visit).permutation(len(groups))
            items = (item._replace(visit=visit) for index in order for item in groups[index])
            batches += windows(items, self.args.batch_size)
        return batches

    def drawn(self, item: Item) -> Item:
        """With `seq_per_img` of its captions: a run of them, or draws with replacement if it has too few."""
        wanted, captions = self.args.seq_per_img, item.captions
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
