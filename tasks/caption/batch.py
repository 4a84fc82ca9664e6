"""What one forward pass holds, as tensors.

Shapes: P photos; I items (a photo in a style); R regions of the photo that has most; K rows of the photo that has most.
A row is one caption of an item, being read or written.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from common.attention import to_device
from common.batches import keyed_rng, share_of
from common.data.lines import windows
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


def own_parts(items: Sequence[Item], rank: int, processes: int, most_photos: int) -> Iterator[list[Item]]:
    """One process's share of a global batch, in micro-batches. A photo's items stay together."""
    for groups in windows(share_of(by_photo(items), rank, processes), most_photos):
        yield [item for group in groups for item in group]


class Rows(NamedTuple):
    item: Tensor
    photo: Tensor
    slot: Tensor  # its place in a (P, K) table of rows
    per_photo: int  # K

    def select(self, index: Tensor | slice) -> "Rows":
        return Rows(self.item[index], self.photo[index], self.slot[index], self.per_photo)


class Batch:
    def __init__(self, items: Sequence[Item], features: Features, device: torch.device) -> None:
        self.items, self.device = items, device
        places: dict[tuple[str, tuple[tuple[int, ...], ...]], int] = {}
        self._photo = np.array([places.setdefault((item.photo, item.dense), len(places)) for item in items])
        wholes, regions = zip(*(features[key] for key, _ in places), strict=True)
        sizes = np.array([len(each) for each in regions])
        cells = np.zeros((len(places), sizes.max(), regions[0].shape[1]), np.float16)
        longest = max((len(caption) for _, captions in places for caption in captions), default=1)
        dense = np.zeros((len(places), DENSE_CAPTIONS, longest), np.int64)
        for index, (_, captions) in enumerate(places):
            cells[index, : sizes[index]] = regions[index]
            for number, caption in enumerate(captions):
                dense[index, number, : len(caption)] = caption
        self.whole = to_device(np.stack(wholes), device).float()  # (P, width)
        self.cells = to_device(cells, device).float()  # (P, R, width)
        self.real_cells = to_device(np.arange(sizes.max()) < sizes[:, None], device)  # (P, R)
        self.dense = to_device(dense, device)  # (P, 5, longest)
        self.photo = to_device(self._photo, device)  # (I,)
        self.style = to_device(np.array([item.style for item in items]), device)  # (I,)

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
        flat = [caption for own in captions for caption in own]
        item = np.repeat(np.arange(len(captions)), [len(own) for own in captions])
        lengths = np.array([len(caption) for caption in flat])
        order = (-lengths).argsort(kind="stable")
        real = np.arange(lengths.max()) < lengths[order, None]
        words = np.zeros(real.shape, np.int64)
        words[real] = np.concatenate([flat[each] for each in order])
        time, row = real.T.nonzero()
        self._items, self._order = batch.items, order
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
