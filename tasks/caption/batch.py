"""What one forward pass holds, as tensors.

Shapes: P photos; I items (a photo in a style); R regions of the photo that has most; K rows of the photo that has most.
A row is one caption of an item, being read or written.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from common.batches import chunks, keyed_rng, shard
from common.devices import to_device
from tasks.caption.text import END

DENSE_CAPTIONS = 5


class Features(Protocol):
    def __getitem__(self, key: str, /) -> tuple[np.ndarray, np.ndarray]:
        """The vector of the whole photo, and those of its regions."""


class Item(NamedTuple):
    number: int  # its record's place in the data set
    photo: str  # the key of its features
    style: int
    dense: tuple[tuple[int, ...], ...]
    captions: list[list[int]]  # to learn from, each with its end token unless it was cut
    visit: int = 0  # how often training has come to it before


def by_photo(items: Sequence[Item]) -> list[list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(item.photo, []).append(item)
    return list(groups.values())


def shard_by_photo(items: Sequence[Item], rank: int, processes: int) -> list[Item]:
    """One process's shard of a global batch. A photo's items stay together."""
    return [item for group in shard(by_photo(items), rank, processes) for item in group]


def micro_batches(items: Sequence[Item], most_photos: int) -> Iterator[list[Item]]:
    for groups in chunks(by_photo(items), most_photos):
        yield [item for group in groups for item in group]


class Rows(NamedTuple):
    item: Tensor
    photo: Tensor
    slot: Tensor  # its place in a (P, K) table of rows
    per_photo: int  # K

    def select(self, index: Tensor | slice) -> "Rows":
        return Rows(self.item[index], self.photo[index], self.slot[index], self.per_photo)


class Batch:
    """The features and dense captions of the items' photos, each photo once."""

    def __init__(self, items: Sequence[Item], features: Features, device: torch.device) -> None:
        self.items = items
        self.device = device
        photos = list(dict.fromkeys((item.photo, item.dense) for item in items))
        index_of = {photo: index for index, photo in enumerate(photos)}
        self._photo = np.array([index_of[item.photo, item.dense] for item in items])

        pooled, regions = zip(*(features[key] for key, _ in photos), strict=True)
        sizes = np.array(list(map(len, regions)))
        att_feats = np.zeros((len(photos), sizes.max(), regions[0].shape[1]), np.float16)
        longest = max((len(caption) for _, captions in photos for caption in captions), default=1)
        dense = np.zeros((len(photos), DENSE_CAPTIONS, longest), np.int64)
        for index, (_, captions) in enumerate(photos):
            att_feats[index, : sizes[index]] = regions[index]
            for number, caption in enumerate(captions):
                dense[index, number, : len(caption)] = caption
        self.fc_feats = to_device(np.stack(pooled), device).float()  # (P, width) of the whole photo
        self.att_feats = to_device(att_feats, device).float()  # (P, R, width) of its regions
        self.att_mask = to_device(np.arange(sizes.max()) < sizes[:, None], device)  # (P, R) False for padding
        self.dense = to_device(dense, device)  # (P, 5, longest)
        self.photo = to_device(self._photo, device)  # (I,)
        self.style = to_device(np.array([item.style for item in items]), device)  # (I,)

    def in_styles(self, styles: Sequence[int]) -> "Batch":
        """The same photos, with another style for each item."""
        other = copy.copy(self)
        other.style = to_device(np.array(styles), self.device)
        return other

    def rows(self, item: np.ndarray) -> Rows:
        """A row for each of these items; one may be named several times."""
        photo = self._photo[item]
        order = photo.argsort(kind="stable")
        within = np.empty_like(photo)
        within[order] = np.arange(len(photo)) - photo[order].searchsorted(photo[order])
        most = int(within.max()) + 1
        items, photos, slots = to_device(np.stack([item, photo, photo * most + within]), self.device)
        return Rows(items, photos, slots, most)


class Targets:
    """Given captions, longest first, so that those still going at any time are the first `sizes[time]` rows.

    The N tokens lie time by time, end to end, without padding.
    """

    def __init__(self, batch: Batch, captions: Sequence[Sequence[Sequence[int]]]) -> None:
        """`captions` has a list for each item of the batch."""
        flat = [caption for item_captions in captions for caption in item_captions]
        item = np.repeat(np.arange(len(captions)), [len(item_captions) for item_captions in captions])
        lengths = np.array([len(caption) for caption in flat])
        order = (-lengths).argsort(kind="stable")
        real = np.arange(lengths.max()) < lengths[order, None]
        words = np.zeros(real.shape, np.int64)
        words[real] = np.concatenate([flat[index] for index in order])
        time, row = real.T.nonzero()
        self._items = batch.items
        self._order = order
        self.sizes: list[int] = real.sum(0).tolist()
        self.rows = batch.rows(item[order])
        self.words = to_device(words, batch.device)  # (rows, longest), padded with END
        packed = np.stack([np.where(time > 0, words[row, time - 1], END), words[row, time], row, order[row]])
        # (N,) each: the word before, the word itself, its row, and its caption's place in the order given
        self.inputs, self.gold, self.row, self.caption = to_device(packed, batch.device)

    def noise(self, seed: int) -> np.ndarray:
        """(rows, longest, 2) in (0, 1], along the items' own captions. It depends on the item, and not on its batch."""
        rows = []
        for item in self._items:
            rng = keyed_rng(seed, "scheduled sampling", item.visit, item.number)
            for caption in item.captions:
                rows.append(np.ones((len(self.sizes), 2), np.float32))
                rows[-1][: len(caption)] -= rng.random((len(caption), 2), np.float32)
        return np.stack(rows)[self._order]
