"""What a run trains and is evaluated on: generated examples or files."""

import itertools
import os
from argparse import Namespace
from collections.abc import Generator as Stream
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from common import cache, signals
from common.batches import share_of
from common.distributed import World
from common.errors import InputError
from common.logs import log
from tasks.seq2seq import corpus, problem, user_code
from tasks.seq2seq.encoding import Encoding, Example, layout_of
from tasks.seq2seq.problem import Generator
from tasks.seq2seq.reading import ExampleFile

GENERATED_EVAL_SIZE = 10_000  # where `eval_size` asks for everything
GPU_WORKERS = 4


def eval_files(args: Namespace) -> dict[str, str]:
    """Set name -> path. A file whose own name has a comma is taken whole."""
    listed = args.eval_data or ""
    paths = [listed] if os.path.isfile(listed) else [path.strip() for path in listed.split(",") if path.strip()]
    names = itertools.chain(["valid", "test"], (f"test{number}" for number in itertools.count(2)))
    return dict(zip(names, paths, strict=False))


def set_names(args: Namespace) -> list[str]:
    return [*(eval_files(args) or ["valid"]), *["stratified"] * bool(args.stratified_size)]


def own_code(args: Namespace) -> dict[str, Path]:
    named = {flag: user_code.file_of(getattr(args, flag)) for flag in ("operation", "checker") if flag in args.given}
    for flag, path in named.items():
        if path and not path.is_file():
            raise InputError(f"--{flag} {getattr(args, flag)}: there is no Python file {path}")
    return {flag: path for flag, path in named.items() if path}


def digests(args: Namespace) -> dict[str, str | None]:
    paths = {"train_data": args.train_data} | {f"eval_data ({name})": path for name, path in eval_files(args).items()}
    return {name: cache.digest(path, Path(args.cache_dir)) for name, path in (paths | own_code(args)).items() if path}


def settle_layout(args: Namespace, encoding: Encoding, file: ExampleFile | None) -> None:
    """Lay the encoding out like this token file, unless the flags say how. Stores that layout in them."""
    if file and (sides := file.first_tokens):
        encoding.lay_out(args.input_layout or layout_of(sides[0]), args.output_layout or layout_of(sides[1]))
        if encoding.source.layout in ("sized", "signed"):
            file.warn_of_smaller_base()
        if encoding.source.kind == "int" and encoding.source.layout == "bare":
            log.warning(
                "%s: its inputs have no signs, and are read as tokens; plain integers go in a CSV file", file.path
            )
    args.input_layout, args.output_layout = encoding.source.layout, encoding.target.layout


class Data:
    """Making one settles `data_types` and the layouts in `args`, and reads the evaluation files."""

    def __init__(self, args: Namespace, training: bool = True) -> None:
        problem.check_flags(args)
        self.args, files = args, {} if args.export_data else eval_files(args)
        generating = training and not args.train_data
        untyped = user_code.file_of(args.operation) and not args.data_types
        self.generator: Generator | None = None
        if generating or not files or args.stratified_size or untyped:
            self.generator = Generator(args, "--train_data" if generating else "--eval_data")
        self.encoding = problem.encoding_of(args)
        opened = {name: ExampleFile(path, self.encoding) for name, path in files.items()}  # once: it may be a pipe
        train_file = ExampleFile(args.train_data, self.encoding) if training and args.train_data else None
        settle_layout(args, self.encoding, train_file if training else opened.get("valid"))
        if self.generator:
            self.generator.warn_of_redraws()
        self._files = {name: self._read(file) for name, file in opened.items()}
        self._corpus: corpus.Corpus | None = None

    def _read(self, file: ExampleFile) -> list[Example]:
        path = file.path
        examples = list(itertools.islice(corpus.usable(file, self.args), self.args.eval_size))
        if not examples:
            file.refuse_empty()
        file.skipped.report(path)
        if file.first_tokens and (layout := layout_of(file.first_tokens[0])) != self.encoding.source.layout:
            log.warning("%s: its inputs are %s, but the model's are %s", path, layout, self.encoding.source.layout)
        return examples

    def prepare(self, world: World) -> None:
        if self.args.train_data:
            with world.main_first():
                self._corpus = corpus.Corpus(self.args, self.encoding)

    @property
    def updates_per_epoch(self) -> int:
        examples = self._corpus.size if self._corpus and self.args.epoch_size is None else self.args.epoch_size
        return -(-examples // (self.args.batch_size * self.args.accumulate_gradients))

    def evaluation_sets(self, step: int) -> dict[str, list[Example]]:
        """Generated ones are fresh at each step."""
        sets = dict(self._files)
        if self.generator and not sets:
            sets["valid"] = self.generator.validation(step, self.args.eval_size or GENERATED_EVAL_SIZE)
        if self.generator and self.args.stratified_size:
            sets["stratified"] = self.generator.stratified(step, self.args.stratified_size)
        return sets

    def samples(self, count: int = 5) -> list[Example]:
        """A few examples to show, from the validation data."""
        return (
            self._files["valid"][:count] if self._files or not self.generator else self.generator.validation(0, count)
        )

    def share(self, step: int, world: World) -> list[Example]:
        """One process's share of the update that follows `step`."""
        count = self.args.batch_size * self.args.accumulate_gradients
        if self._corpus:
            indices = share_of(self._corpus.indices(step, count), world.rank, world.size)
            return [self._corpus.example(index) for index in indices]
        assert self.generator
        return self.generator.training(share_of(range(step * count, (step + 1) * count), world.rank, world.size))

    def shares(self, first_step: int, world: World) -> Stream[list[Example], None, None]:
        """`share` for each step in turn, generated ahead by workers if there are any. Close it to end them."""
        workers = self.args.num_workers
        if workers is None:  # on a CPU they would take their time from the model
            workers = 0 if world.device.type == "cpu" else min(GPU_WORKERS, os.cpu_count() or 1)
        if self._corpus or not workers or not hasattr(os, "fork"):
            yield from (self.share(step, world) for step in itertools.count(first_step))
            return
        loader = DataLoader(
            _Shares(self, world),
            batch_size=None,
            sampler=itertools.count(first_step),
            num_workers=min(workers, os.cpu_count() or 1),
            collate_fn=_unchanged,
            worker_init_fn=signals.leave_to_parent,
            multiprocessing_context="fork",
        )
        for result in loader:
            if isinstance(result, Exception):
                raise result
            yield result


class _Shares(Dataset):
    def __init__(self, data: Data, world: World) -> None:
        self.data, self.world = data, world

    def __getitem__(self, step: int) -> list[Example] | Exception:
        try:
            return self.data.share(step, self.world)
        except ValueError as error:  # the loader would wrap its message in a traceback
            return error


def _unchanged(result: Any) -> Any:
    return result
