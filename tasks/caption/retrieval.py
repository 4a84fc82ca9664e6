"""Text for the text branch where there are no dense captions: the captions of the nearest training photos.

Shapes: M photos and C captions of the memory; N captions of one photo's neighbours; V words.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.batches import chunks
from tasks.caption.batch import DENSE_CAPTIONS, Features
from tasks.caption.text import END

MOST_PHOTOS = 20_000  # so that a search takes the same time, however large the training set is
SAME_PHOTO = 0.98  # the cosine from which a photo counts as the very one that is asked about, or a copy of it
QUERIES_AT_ONCE = 256

Texts = tuple[tuple[int, ...], ...]


def memorise(captions: Mapping[str, Sequence[Sequence[int]]], features: Features, length: int) -> dict[str, Any]:
    """What a checkpoint carries. `captions` has the ids of each photo's, by the key of its features."""
    keys = list(captions)[:: -(-len(captions) // MOST_PHOTOS)]
    rows = [[*caption, *[END] * length][:length] for key in keys for caption in captions[key]]
    return {
        "photos": torch.from_numpy(np.stack([features[key][0] for key in keys])),  # (M, width)
        "bounds": torch.tensor(np.cumsum([0, *(len(captions[key]) for key in keys)])),  # (M + 1,) in the captions
        "captions": torch.tensor(rows, dtype=torch.int32),  # (C, length)
    }


class Retriever:
    def __init__(self, memory: dict[str, Any], neighbours: int) -> None:
        photos = memory["photos"].double()
        self.neighbours = min(neighbours, len(photos))
        self.centre = photos.mean(0)  # which all photos share, and so says nothing of how near two are
        self.photos = self._directions(photos)
        self.bounds = memory["bounds"].tolist()
        self.captions = memory["captions"].numpy()
        self.idf = np.log(1 + len(self.captions) / np.maximum(1, np.bincount(self.captions.ravel())))  # (V,)
        self.idf[END] = 0

    def _directions(self, photos: Tensor) -> Tensor:
        return F.normalize(photos.double() - self.centre, dim=1)

    def __call__(self, keys: Sequence[str], features: Features) -> dict[str, Texts]:
        """The captions for each of these photos. None is a photo's own."""
        texts = {}
        for some_keys in chunks(dict.fromkeys(keys), QUERIES_AT_ONCE):
            queries = torch.from_numpy(np.stack([features[key][0] for key in some_keys]))
            cosines = self._directions(queries) @ self.photos.T  # (queries, M)
            nearest = cosines.masked_fill(cosines >= SAME_PHOTO, -torch.inf).topk(self.neighbours)
            for key, photos, is_other in zip(some_keys, nearest.indices, nearest.values.isfinite(), strict=True):
                texts[key] = self._most_typical(photos[is_other].tolist())
        return texts

    def _most_typical(self, photos: Sequence[int]) -> Texts:
        """Of each photo's captions the one that agrees most with all the others', by tf-idf; the best of those."""
        if not photos:
            return ()
        groups = [self.captions[self.bounds[photo] : self.bounds[photo + 1]] for photo in photos]
        pool = np.concatenate(groups)  # (N, length)
        owner = np.repeat(np.arange(len(groups)), list(map(len, groups)))  # (N,)
        words, columns = np.unique(pool, return_inverse=True)
        bags = np.zeros((len(pool), len(words)))
        np.put_along_axis(bags, columns.reshape(pool.shape), self.idf[pool], 1)
        bags /= np.linalg.norm(bags, axis=1, keepdims=True) + 1e-12
        agreement = (bags @ bags.T * (owner[:, None] != owner)).sum(1)
        best_of: dict[int, int] = {}
        for row in np.argsort(-agreement.round(9), kind="stable"):
            best_of.setdefault(owner[row], row)
        chosen = pool[list(best_of.values())[:DENSE_CAPTIONS]]
        return tuple(tuple(caption[caption != END].tolist()) for caption in chosen)
