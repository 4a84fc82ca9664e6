"""A training file as ids in HDF5, read an example at a time, so that it may be larger than memory."""

import itertools
import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from common.batches import chunks
from common.cli.errors import InputError
from common.data import cache
from common.data.held_out import HeldOut
from common.data.skipped import Skipped
from common.logs import log, progress
from tasks.seq2seq import problem
from tasks.seq2seq.encoding import Example, flatten
from tasks.seq2seq.reading import ExampleFile

WINDOW = 10_000  # examples prepared at once
CHUNK = 1024  # numbers; small, since examples are read at random
BLOCK = 1 << 20  # fingerprints held at once


class Corpus:
    def __init__(self, args: Namespace, file: ExampleFile, held_out: dict[str, set[int]], first_format: int) -> None:
        """`held_out` has the fingerprints of each evaluation file's inputs. A run of format 1 trains on those too."""
        self.args = args
        self._file = file
        self._most = None if args.batch_load else args.reload_size
        self._held_out = HeldOut("example(s)", file.skipped, enforced=first_format > 1)
        for name, fingerprints in held_out.items():
            self._held_out.add(fingerprints, f"the {name} set")
        inputs = {
            "file": cache.digest(file.path, Path(args.cache_dir)),
            "types": [repr(file.encoding.source), repr(file.encoding.target)],
            "task": args.task,
            "most": self._most,
            "first_class": args.two_classes and args.first_class_size,
            "held_out": {name: cache.key_of(sorted(fingerprints)) for name, fingerprints in held_out.items()},
            "trains_on_held_out": first_format == 1,
        }
        store = cache.cached(args, "seq2seq", inputs, self._build)
        self._ids = store["ids"]
        self._bounds = store["bounds"]  # where each input and each output starts
        self._fingerprints = store["fingerprints"]
        self.size = len(self._bounds) // 2
        self.first_class_size = int(store.attrs["first_class_size"])
        self.n_inputs = int(store.attrs["n_inputs"]) or None  # of every input, where the type leaves that open
        self.positions = Counter(dict(json.loads(store.attrs["positions"])))
        self.answer_lengths = Counter(dict(json.loads(store.attrs["answer_lengths"])))
        self.skipped = Skipped.from_json(store.attrs["skipped"])

    def _build(self, draft: cache.Draft) -> None:
        args = self.args
        file = self._file
        encoding = self._file.encoding
        log.info("preparing %s", file.path)
        positions = Counter[int]()
        answer_lengths = Counter[int]()
        first_class_size = 0
        input_counts = set[int]()
        counts_inputs = encoding.source.kind == "any" and encoding.source.layout != "other" and not args.n_inputs

        def usable() -> Iterator[tuple[str, Example]]:
            for number, example in progress(file, "preparing", "examples"):
                place = f"{file.path}, line {number}"
                if not problem.over_max_len(example, args):
                    positions[problem.positions_needed(example, args)] += 1
                if reason := problem.misfit(example, args):
                    file.skipped.note(f"training example(s) were left out for {reason}", place)
                else:
                    yield place, example

        draft.append("bounds", np.zeros(1, np.int64), CHUNK)
        size = 0
        for window in chunks(enumerate(itertools.islice(usable(), self._most)), WINDOW):
            sides: list[list[int]] = []
            fingerprints = [example.fingerprint() for _, (_, example) in window]
            for (index, (place, example)), fingerprint in zip(window, fingerprints, strict=True):
                if self._held_out.admits(fingerprint, place):
                    sides += example
                    answer_lengths[len(example.target)] += 1
                    first_class_size += index < args.first_class_size
                    if counts_inputs and len(input_counts) < 2:
                        input_counts.add(len(flatten(encoding.read(example.source, encoding.source) or [])))
            ids = np.fromiter(itertools.chain.from_iterable(sides), np.int32)
            draft.append("bounds", size + np.cumsum(list(map(len, sides)), dtype=np.int64), CHUNK)
            draft.append("ids", ids, CHUNK)
            draft.append("fingerprints", np.array(fingerprints, np.int64), CHUNK)
            size += len(ids)
        if not size:
            problem.check_positions(positions, args, file.path)
            if not file.skipped.counts:
                raise InputError(f"{file.path}: holds no usable example")
            raise InputError(
                f"{file.path}: nothing is left to train on ({file.skipped.summary()}). Training needs examples that "
                "the model can hold, and whose inputs are in no file of --eval_data"
            )
        draft.attrs["first_class_size"] = first_class_size
        draft.attrs["n_inputs"] = min(input_counts) if len(input_counts) == 1 else 0
        draft.attrs["positions"] = json.dumps(list(positions.items()))
        draft.attrs["answer_lengths"] = json.dumps(list(answer_lengths.items()))
        draft.attrs["skipped"] = file.skipped.to_json()

    def holds(self, examples: Sequence[Example]) -> list[bool]:
        """For each example, whether the file has its input."""
        wanted = np.array([example.fingerprint() for example in examples], np.int64)
        held = np.zeros(len(wanted), bool)
        for start in range(0, len(self._fingerprints), BLOCK):
            held |= np.isin(wanted, self._fingerprints[start : start + BLOCK])
        return held.tolist()

    def example(self, index: int) -> Example:
        start, middle, end = self._bounds[2 * index : 2 * index + 3].tolist()
        ids = self._ids[start:end].tolist()
        return Example(ids[: middle - start], ids[middle - start :])
