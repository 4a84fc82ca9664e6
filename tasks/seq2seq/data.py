"""What one task is trained and evaluated on: generated examples or files."""

import itertools
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from common.batches import shard
from common.cli import config, user_code
from common.cli.errors import InputError
from common.cli.roles import Role
from common.data import cache, limits
from common.distributed import World
from common.logs import log
from common.storage import checkpoints
from tasks.seq2seq import finite, problem, task_list
from tasks.seq2seq.corpus import Corpus
from tasks.seq2seq.encoding import Encoding, Example
from tasks.seq2seq.problem import Generator
from tasks.seq2seq.reading import ExampleFile

GENERATED_EVAL_SIZE = 10_000  # where `eval_size` asks for everything
CODE_FLAGS = "operation", "checker", "classes"
SHAPE_DRAWS = "data_types", "operand_distribution", "outcome_distribution", "outcome_max_prime", "task"
USUAL_OUTPUT_LEN = 512  # Int2Int's
USUAL_SHARE = 0.9  # of a small problem's inputs, for training
FEWEST_TO_SPLIT = 100  # inputs; a problem with fewer is a table to be learned whole
SIZING_DRAWS = 1000, 10_000  # the fewest and the most draws that tell whether a problem is small
REPEATED_SHARE = 0.01  # of a generated set's inputs; above it, the problem has so few that training meets them too


def is_chosen(args: Namespace, name: str) -> bool:
    """Whether the user set this flag. A bundled config's values suit its own problem, and give way to other data."""
    return name in args.typed or name in args.given - args.from_bundled


def paths_in(listed: str) -> list[str]:
    """A file whose own name has a comma is taken whole."""
    return [listed] if os.path.isfile(listed) else [path.strip() for path in listed.split(",") if path.strip()]


def eval_files(args: Namespace) -> dict[str, str]:
    """Set name -> path."""
    names = itertools.chain(["valid", "test"], (f"test{number}" for number in itertools.count(2)))
    return dict(zip(names, paths_in(args.eval_data or ""), strict=False))


def set_names(args: Namespace) -> list[str]:
    names = list(eval_files(args)) or ["valid"]
    return [*names, "stratified"] if args.stratified_size else names


def own_code(args: Namespace) -> dict[str, Path]:
    named = {flag: user_code.file_of(getattr(args, flag)) for flag in CODE_FLAGS if flag in args.given}
    for flag, path in named.items():
        if path and not path.is_file():
            raise InputError(f"--{flag} {getattr(args, flag)}: there is no Python file {path}")
    return {flag: path for flag, path in named.items() if path}


def digests_of(paths: Mapping[str, str | Path | None], args: Namespace) -> dict[str, str | None]:
    of_task = f" of {args.task}" if task_list.has_tasks(args) else ""
    return {f"{name}{of_task}": cache.digest(path, Path(args.cache_dir)) for name, path in paths.items() if path}


def eval_digests(args: Namespace) -> dict[str, str | None]:
    return digests_of({f"eval_data ({name})": path for name, path in eval_files(args).items()}, args)


def digests(args: Namespace) -> dict[str, str | None]:
    return digests_of({"train_data": args.train_data} | own_code(args), args) | eval_digests(args)


def settle_layout(args: Namespace, encoding: Encoding, file: ExampleFile | None) -> None:
    """Lay the encoding out like this token file, unless the flags say how. Stores that layout in them."""
    if file and (layouts := file.layouts):
        encoding.lay_out(args.input_layout or layouts[0], args.output_layout or layouts[1])
        if encoding.source.kind == "int" and encoding.source.layout == "bare":
            log.info("%s: its inputs have no signs, and are read as tokens; plain integers go in a CSV", file.path)
    if args.min_digits > 1 and encoding.source.layout == "bare":
        raise InputError("--min_digits is for inputs that are written as signs and digits, and these are bare tokens")
    args.input_layout = encoding.source.layout
    args.output_layout = encoding.target.layout


def check_base(file: ExampleFile, args: Namespace) -> None:
    """Tokens of a smaller base are valid in a larger one, where they are other numbers."""
    digit = file.largest_digit()
    if digit is not None and digit < args.base // 2 and not is_chosen(args, "base"):
        raise InputError(
            f"{file.path}: its first lines have no digit above {digit}, so it does not seem to be in base {args.base}. "
            f"Say which with --base, or rewrite it with `convert --base {max(2, digit + 1)} --to jsonl`"
        )


class Data:
    """Making one settles `data_types`, the layouts and the columns in `args`, and reads the evaluation files.

    `stored_format` is the `first_format` of the run whose own data this is, if that run exists already.
    """

    def __init__(self, args: Namespace, training: bool = True, stored_format: int | None = None) -> None:
        problem.check_flags(args)
        self.args = args
        self._training = training
        self._is_new = stored_format is None
        self._format = stored_format or checkpoints.FORMAT_VERSION
        files = eval_files(args)
        generating = training and not args.train_data
        untyped = user_code.file_of(args.operation) and not args.data_types
        self.generator: Generator | None = None
        if generating or not files or args.stratified_size or untyped:
            self.generator = Generator(args, "--train_data" if generating else "--eval_data")
        self.encoding = problem.encoding_of(args)
        # Generated evaluation sets keep clear of the training file, so `eval` needs that too.
        self._avoids_file = bool(args.train_data and (not files or args.stratified_size) and self._format > 1)
        self._train_file = self._open_train_file() if args.train_data and (training or self._avoids_file) else None
        # Each is opened once, since it may be a pipe.
        opened = {name: self._open(path, named_here=not self._train_file) for name, path in files.items()}
        if not training and not (opened and opened["valid"].layouts):
            problem.mark_lost_layouts(args, self.encoding)
        settle_layout(args, self.encoding, self._train_file if training else opened.get("valid"))
        self._held_out: dict[str, set[int]] = {}
        self.files = {name: self._read(name, file) for name, file in opened.items()}
        self._corpus: Corpus | None = None
        self._fixed_set: finite.FixedSet | None = None
        self._told_of_repeats = False
        if self.generator:
            self._check_generator(self.generator, generating)

    def _open(self, path: str, named_here: bool) -> ExampleFile:
        file = ExampleFile(path, self.encoding, self.args, named_here, self._format)
        file.skips_torn_lines = self._training and self._format == 1
        if self._is_new:
            check_base(file, self.args)
        return file

    def _open_train_file(self) -> ExampleFile:
        """The model stores this file's columns, by which all other tables are then read."""
        args = self.args
        file = self._open(self.args.train_data, named_here=self._training)
        file.skips_torn_lines = True
        if self._format == 1:  # such a run reads each table by itself
            return file
        args.n_inputs = file.n_inputs
        if file.columns and len(set(map(str.casefold, file.columns.header))) == len(file.columns.header):
            args.input_columns = file.columns.names(file.columns.inputs)
            args.output_columns = file.columns.names(file.columns.outputs)
        return file

    def _read(self, name: str, file: ExampleFile) -> list[Example]:
        """The examples to score. All of the file is held out, also where `eval_size` scores a part of it."""
        args = self.args
        examples = list[Example]()
        self._held_out[name] = set()
        total = 0
        for number, example in file:
            total += 1
            self._held_out[name].add(example.fingerprint())
            if len(examples) == args.eval_size:
                continue
            examples.append(example)
            if reason := problem.beyond_model(example, args):
                file.skipped.note(f"example(s) count as wrong for {reason}", f"{file.path}, line {number}")
        if not examples:
            raise InputError(f"{file.path}: holds no usable example")
        if self._training and name == "valid" and all(problem.beyond_model(example, args) for example in examples):
            raise InputError(f"{file.path}: the model can hold none of it: {file.skipped.summary()}")
        file.skipped.report()
        if total > len(examples):
            log.info("%s: --eval_size scores the first %d of its %d examples", file.path, len(examples), total)
        return examples

    def _check_generator(self, generator: Generator, generating: bool) -> None:
        args = self.args
        generator.redraws_unfit = self._training and self._format == 1
        if self._format > 1:
            generator.held_out = set().union(*self._held_out.values())
        if generating and self._is_new:
            wanted = (example for example in generator.pilot() if not problem.over_max_len(example, args))
            positions = Counter(problem.positions_needed(example, args) for example in wanted)
            problem.check_positions(positions, args, f"--operation {args.operation}")
            if not (self.files or args.train_share or args.train_size or args.export_data):
                self._split_if_small(generator)
        if (args.train_share or 1) < 1:
            generator.share = finite.Share(args.train_share, args.split_seed)
        generator.check_draws(generating)
        if generating and generator.share:
            self._check_unseen_inputs()

    def _split_if_small(self, generator: Generator) -> None:
        """If draws repeat, training would meet the validation inputs, and the score would be of memory."""
        fewest, most = SIZING_DRAWS
        draws = min(max(self.args.eval_size or most, fewest), most)
        if FEWEST_TO_SPLIT <= (different := generator.different_inputs(draws)) < draws:
            self.args.train_share = USUAL_SHARE
            log.info(
                "%s is small: %d draws have %d different inputs. So training keeps to %.0f%% of its inputs, and "
                "validation to the rest; --train_share 1 trains on all",
                *(self.args.operation, draws, different, 100 * USUAL_SHARE),
            )

    def _prepare_fixed_set(self, generator: Generator, world: World) -> None:
        args = self.args
        if self._training and args.two_classes and args.first_class_size >= args.train_size:
            raise InputError(f"--two_classes needs a --first_class_size below --train_size {args.train_size}")
        of_problem = config.settings_of(args, Role.SCORED) | {name: getattr(args, name) for name in SHAPE_DRAWS}
        code = [digest for name, digest in digests(args).items() if name.startswith("operation")]
        inputs = [of_problem, code, [sorted(fingerprints) for fingerprints in self._held_out.values()]]
        with world.main_first():
            self._fixed_set = finite.FixedSet(args, generator.fixed, inputs)
        self._check_unseen_inputs()

    def _check_unseen_inputs(self) -> None:
        """Fail now, if training leaves nothing for a generated evaluation set."""
        if not self.files:
            self._generate("valid", 0, problem.OVERLAP_PILOT)
        if self.args.stratified_size:
            self._generate("stratified", 0, min(self.args.stratified_size, self.args.max_outcome))

    def prepare(self, world: World) -> None:
        """Cache the training file or the fixed set, if that has not been done."""
        args = self.args
        if args.train_size and self.generator and not self._fixed_set:
            self._prepare_fixed_set(self.generator, world)
        if self._corpus or not self._train_file:
            return
        with world.main_first():
            self._corpus = corpus = Corpus(args, self._train_file, self._held_out, self._format)
        if not self._training:
            return
        if self._is_new:
            problem.check_positions(corpus.positions, args, args.train_data)
        corpus.skipped.report()
        log.info("Loaded %d equations from %s.", corpus.size, args.train_data)
        if args.two_classes and not 0 < corpus.first_class_size < corpus.size:
            raise InputError(
                f"{args.train_data}: has {corpus.size} examples to train on; --two_classes needs some both within and "
                f"after the first --first_class_size {args.first_class_size}"
            )
        if self._avoids_file:
            self._check_unseen_inputs()

    def output_limit(self, world: World) -> int:
        """A `max_output_len` with room for the answers of this data."""
        self.prepare(world)
        lengths = [Counter(len(example.target) for example in examples) for examples in self.files.values()]
        if self._corpus:
            lengths.append(self._corpus.answer_lengths)
        if self.generator:  # the pilot is too small to have met the longest
            lengths.append(Counter(2 * len(example.target) for example in self.generator.pilot()))
        return max(limits.length_limit(counts, USUAL_OUTPUT_LEN) for counts in lengths)

    @property
    def has_long_examples(self) -> bool:
        """Whether an evaluation file has examples that training would leave out."""
        return any(problem.misfit(example, self.args) for examples in self.files.values() for example in examples)

    @property
    def n_inputs(self) -> int | None:
        """How many numbers each input of the training file has, if no column or type says so."""
        return self._corpus.n_inputs if self._corpus else None

    @property
    def updates_per_epoch(self) -> int:
        examples = self.args.epoch_size or (self._corpus.size if self._corpus else self.args.train_size)
        return -(-examples // (self.args.batch_size * self.args.accumulate_gradients))

    def evaluation_sets(self, step: int) -> dict[str, list[Example]]:
        """Generated ones are fresh at each step."""
        sets = dict(self.files)
        if not sets:
            sets["valid"] = self._generate("valid", step, self.args.eval_size or GENERATED_EVAL_SIZE)
            self._tell_of_repeats(sets["valid"])
        if self.args.stratified_size:
            sets["stratified"] = self._generate("stratified", step, self.args.stratified_size)
        return sets

    def _generate(self, name: str, step: int, count: int) -> list[Example]:
        assert self.generator
        trained_on = (self._corpus if self._avoids_file else None) or self._fixed_set or self.generator.share
        return self.generator.evaluation(name, step, count, trained_on.holds if trained_on else None)

    def _tell_of_repeats(self, examples: list[Example]) -> None:
        distinct = len({example.fingerprint() for example in examples})
        is_split = self.args.train_data or self.args.train_size or (self.args.train_share or 1) < 1
        if distinct < (1 - REPEATED_SHARE) * len(examples) and not (is_split or self._told_of_repeats):
            self._told_of_repeats = True
            log.warning(
                "valid has only %d different inputs in %d, so training draws them too: its score is the share of the "
                "whole problem that is learned. To measure unseen inputs, give a --train_share",
                distinct,
                len(examples),
            )

    def samples(self, count: int = 5) -> list[Example]:
        """A few examples to show, from the validation data."""
        examples = self.files.get("valid") or self._generate("valid", 0, problem.PILOT)
        return [example for example in examples if not problem.beyond_model(example, self.args)][:count]

    def update(self, step: int, world: World) -> list[Example]:
        """One process's shard of the update that follows `step`."""
        count = self.args.batch_size * self.args.accumulate_gradients
        return self.examples(step, shard(range(count), world.rank, world.size))

    def examples(self, step: int, slots: Sequence[int]) -> list[Example]:
        """Those at these places within that update."""
        count = self.args.batch_size * self.args.accumulate_gradients
        if fixed := self._corpus or self._fixed_set:
            indices = finite.indices(self.args, fixed.size, fixed.first_class_size, step, count)
            return [fixed.example(indices[slot]) for slot in slots]
        assert self.generator
        return self.generator.training(step * count + slot for slot in slots)
