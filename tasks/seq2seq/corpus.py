"""A training file as ids in HDF5, read an example at a time, so that it may be larger than memory."""

import itertools
import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from common import cache
from common.batches import keyed_rng
from common.errors import InputError
from common.lines import windows
from common.logs import log, progress
from tasks.seq2seq import problem
from tasks.seq2seq.encoding import Encoding, Example
from tasks.seq2seq.reading import ExampleFile, Skipped

CACHE_VERSION = 1
CHUNK = 1024  # numbers; small, since examples are read at random
SHAPING = "base", "max_len", "n_positions", "architecture", "fixed_vocabulary"


def usable(file: ExampleFile, args: Namespace) -> Iterator[Example]:
    """The examples that the model can hold. The others are counted in the file's `skipped`."""
    for number, example in file:
        if reason := problem.misfit(example, args):
            file.skipped.note(reason, number)
        else:
            yield example


class Corpus:
    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        self.args = args
        most = None if args.batch_load else args.reload_size
        digest = cache.digest(args.train_data, Path(args.cache_dir))
        shapes = [repr(encoding.source), repr(encoding.target), *(getattr(args, name) for name in SHAPING)]

        def build(store: h5py.File) -> None:
            log.info("preparing %s", args.train_data)
            _write(store, ExampleFile(args.train_data, encoding), args, most)

        store = cache.cached(Path(args.cache_dir), "seq2seq", [CACHE_VERSION, digest, shapes, most], build)
        self._ids, self._bounds = store["ids"], store["bounds"]  # bounds: where each input and each output starts
        self.size = len(self._bounds) // 2
        Skipped(json.loads(store.attrs["skipped"])).report(args.train_data)
        log.info("Loaded %d equations from %s.", self.size, args.train_data)
        if args.two_classes and self.size <= args.first_class_size:
            raise InputError(
                f"{args.train_data}: has {self.size} examples; --two_classes needs more than --first_class_size "
                f"{args.first_class_size}"
            )

    def example(self, index: int) -> Example:
        start, middle, end = self._bounds[2 * index : 2 * index + 3].tolist()
        ids = self._ids[start:end].tolist()
        return Example(ids[: middle - start], ids[middle - start :])

    def indices(self, step: int, count: int) -> list[int]:
        """The examples of one update, over all processes."""
        args = self.args
        if args.batch_load:
            return [place % self.size for place in range(step * count, (step + 1) * count)]
        rng = keyed_rng(args.seed, "draw", step)
        if not args.two_classes:
            return rng.integers(self.size, size=count).tolist()
        first, edge = rng.random(count) < args.first_class_prob, args.first_class_size
        return rng.integers(np.where(first, 0, edge), np.where(first, edge, self.size)).tolist()


def _write(store: h5py.File, file: ExampleFile, args: Namespace, most: int | None) -> None:
    ids = store.create_dataset("ids", (0,), np.int32, maxshape=(None,), chunks=(CHUNK,))
    bounds = store.create_dataset("bounds", data=[0], dtype=np.int64, maxshape=(None,), chunks=(CHUNK,))
    for examples in windows(progress(itertools.islice(usable(file, args), most), "preparing", "examples")):
        sides = list(itertools.chain.from_iterable(examples))
        ends = len(ids) + np.cumsum(list(map(len, sides)))
        for dataset, values in ((bounds, ends), (ids, np.fromiter(itertools.chain.from_iterable(sides), np.int32))):
            dataset.resize((len(dataset) + len(values),))
            dataset[-len(values) :] = values
    if not len(ids):
        file.refuse_empty()
    store.attrs["skipped"] = json.dumps(file.skipped)
