"""A problem as the flags describe it: its encoding, its generated examples, and which examples a model can hold."""

import difflib
import functools
import itertools
import math
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from common.cli import user_code
from common.cli.errors import InputError
from common.data import limits
from common.logs import log
from tasks.seq2seq import finite, functions, number_theory, operations, task_list
from tasks.seq2seq.encoding import (
    LONGEST_SEQUENCE,
    LOST,
    OPEN_DIMENSION,
    Encoding,
    Example,
    Value,
    dims_of,
    parse_types,
)
from tasks.seq2seq.operations import BUILT_IN, Sampler

TRIES = 10_000  # for one example
PILOT = 100  # examples drawn at the start, to see their shapes and lengths
NOTABLE_SHARE = 0.05
OVERLAP_PILOT = 1000  # examples drawn at the start, to see how many are held out
FEWEST_LEFT = 10  # of those; with fewer, redrawing could fail in the middle of a run


def encoding_of(args: Namespace) -> Encoding:
    if args.operation in BUILT_IN:
        source, target = parse_types(BUILT_IN[args.operation][1])
    else:
        source, target = parse_types(args.data_types or ("any:any" if args.operation == "data" else "any:range(2)"))
    if args.operation == "matrix_rank":
        source = replace(source, dims=(args.dim1, args.dim2))
    source = replace(source, min_digits=args.min_digits)
    tasks = task_list.named_values(args.task_types) if args.task_types else {}
    types_of_tasks = {name: parse_types(text) for name, text in tasks.items()}
    encoding = Encoding(
        args.base, source, target, args.fixed_vocabulary, args.low_digits_first, types_of_tasks, args.task
    )
    encoding.lay_out(args.input_layout, args.output_layout)
    return encoding


def mark_lost_layouts(args: Namespace, encoding: Encoding) -> None:
    """For a stored model: plain integers are refused where nothing says how it had them."""
    if not args.legacy_model or not args.train_data:
        return
    if not args.input_layout:
        encoding.lay_out(LOST, None)
    has_choice = encoding.target.kind == "any" or (encoding.target.dims and encoding.target.size)
    if not args.output_layout and has_choice and args.verb != "predict":
        encoding.target = replace(encoding.target, layout=LOST)


def room_for_answer(source_length: int, args: Namespace) -> int:
    """The most output tokens that the model has positions for; negative if the input itself is too long."""
    if args.architecture == "decoder_only":
        return args.n_positions - source_length - 2
    if source_length >= args.n_positions:
        return -1
    return source_length if args.architecture == "encoder_only" else args.n_positions - 1


def positions_needed(example: Example, args: Namespace) -> int:
    if args.architecture == "decoder_only":
        return example.length()
    return 1 + (len(example.source) if args.architecture == "encoder_only" else max(map(len, example)))


def over_max_len(example: Example, args: Namespace) -> str | None:
    if 0 < (args.max_len or 0) <= max(map(len, example)):
        return f"a side of --max_len {args.max_len} tokens or more"
    return None


def beyond_model(example: Example, args: Namespace) -> str | None:
    """Why the model cannot hold an example, if it cannot."""
    if args.export_data or len(example.target) <= room_for_answer(len(example.source), args):
        return None
    if args.architecture == "encoder_only" and len(example.target) > len(example.source):
        return "an output longer than the input, which encoder_only cannot give"
    return f"more tokens than --n_positions {args.n_positions}"


def misfit(example: Example, args: Namespace) -> str | None:
    """Why an example is not trained on, if it is not."""
    return over_max_len(example, args) or beyond_model(example, args)


def check_positions(positions: Counter[int], args: Namespace, origin: str) -> None:
    """Only outliers may be lost to the model's positions. `positions` counts how many the examples need."""
    needed = limits.length_limit(positions)
    if needed <= args.n_positions or args.export_data:
        return
    lost = sum(count for length, count in positions.items() if length > args.n_positions)
    way_on = f"Give --n_positions {needed} or more" if needed <= LONGEST_SEQUENCE else "Try a larger --base"
    raise InputError(
        f"{origin}: {lost:,} of {positions.total():,} examples need more than --n_positions {args.n_positions}. "
        f"{way_on}, or leave the long ones out with --max_len"
    )


def check_flags(args: Namespace) -> None:
    bent = {args.operand_distribution, args.later_operand_distribution} - {"uniform", None}
    drawn_first = {args.outcome_distribution, args.later_outcome_distribution} - {"natural", None}
    by_outcome = drawn_first or args.stratified_size
    later = args.later_operand_distribution or args.later_outcome_distribution
    is_limited = args.train_size or (args.train_share or 1) < 1
    of_residues = args.operation in ("mobius_of_residues", "squarefree_of_residues")
    for wrong, message in [
        (is_limited and args.train_data, "--train_size and --train_share are for generated data; see --reload_size"),
        (args.train_size and (args.train_share or 1) < 1, "choose one of --train_size and --train_share"),
        (args.train_size and args.switch_after, "--train_size draws its examples once, so nothing can switch"),
        ((args.train_size or 0) > finite.MOST_EXAMPLES, f"--train_size is at most {finite.MOST_EXAMPLES:,}"),
        (is_limited and args.export_data, "--export_data writes the whole stream; leave out --train_size and its kin"),
        (of_residues and args.maxint > number_theory.MOBIUS_LIMIT, f"{args.operation} takes a --maxint up to 1e18"),
        ((of_residues or args.operation == "long_collatz_step") and args.minint < 1, "--minint must be 1 or more"),
        (args.minint > args.maxint, f"--minint {args.minint} is above --maxint {args.maxint}"),
        (by_outcome and args.operation != "gcd", "--outcome_distribution and --stratified_size are for gcd"),
        (by_outcome and args.minint < 1, "drawing gcds first needs a --minint of 1 or more"),
        (args.outcome_max_prime and not drawn_first, "--outcome_max_prime needs --outcome_distribution"),
        (bool(later) != bool(args.switch_after), "--switch_after and the --later_ distributions need each other"),
        (by_outcome and args.max_outcome > args.maxint, "--max_outcome is above --maxint"),
        (args.stratified_size and args.max_outcome >= args.max_class, "--max_class must be above --max_outcome"),
        (bent and args.minint < 1, "log-uniform operands need a --minint from 1"),
        (bent and args.operation == "matrix_rank", "matrix entries are uniform"),
        (max(args.dim1, args.dim2) > OPEN_DIMENSION, f"--dim1 and --dim2 are at most {OPEN_DIMENSION}"),
        (args.operation == "matrix_rank" and args.maxint < 1, "matrix_rank needs a --maxint of 1 or more"),
    ]:
        if wrong:
            raise InputError(message)


class Generator:
    """Examples keyed by the seed, a purpose and their place, so that no process or worker has a stream of its own."""

    def __init__(self, args: Namespace, missing_flag: str) -> None:
        """`missing_flag` is what would have spared the need for a generator. Settles a user's `data_types`."""
        self.args = args
        self._own = user_code.file_of(args.operation) is not None
        operation = functions.load(args, "operation") if self._own else BUILT_IN.get(args.operation, [None])[0]
        if operation is None:
            known = [name for name, (function, _) in BUILT_IN.items() if function]
            near = difflib.get_close_matches(args.operation.lower(), known, n=1)
            hint = f"did you mean {near[0]}?" if near else f"or choose one of {', '.join(known)}, or my_ops.py:function"
            raise InputError(f"--operation {args.operation} generates no examples: give {missing_flag}; {hint}")
        self._operation = operation
        self.held_out: Container[int] = ()  # fingerprints of the inputs that training must not draw
        self.share: finite.Share | None = None  # the inputs that it may draw, if not all
        self.redraws_unfit = False  # for validation too, as in a run of format 1; else they count as wrong
        self._natural = Sampler(args=args)
        first = args.operand_distribution, args.outcome_distribution
        later = args.later_operand_distribution or first[0], args.later_outcome_distribution or first[1]
        self._stages = [
            Sampler(args=args, operands=operands, outcomes=outcomes, largest_prime=args.outcome_max_prime)
            for operands, outcomes in (first, later)
        ]
        self._natural.seed(0)
        self._pilot = [self._values(self._natural) for _ in range(PILOT)]
        if self._own and not args.data_types:
            args.data_types = ":".join(map(_type_of, zip(*self._pilot, strict=True)))
            log.info("%s gives %s (see --data_types)", args.operation, args.data_types)

    @functools.cached_property
    def encoding(self) -> Encoding:
        return encoding_of(self.args)

    def pilot(self) -> list[Example]:
        """The first draws, as the problem gives them."""
        return list(map(self._encode, self._pilot))

    def different_inputs(self, draws: int) -> int:
        """How many there are among so many draws for validation."""
        self._natural.seed(0)
        return len({self._draw(self._natural, over_max_len).fingerprint() for _ in range(draws)})

    def check_draws(self, training: bool) -> None:
        """Report what is redrawn, and meet now what would fail later."""
        for reason, count in Counter(misfit(example, self.args) for example in self.pilot()).items():
            if reason and count >= NOTABLE_SHARE * PILOT and (training or "max_len" in reason):
                log.warning("%d of %d generated examples have %s; such are redrawn", count, PILOT, reason)
        for outcome in range(self.args.max_outcome if any(stage.outcomes for stage in self._stages) else 0):
            operations.with_gcd(self._natural, outcome + 1)
        if not training:
            return
        for stage in self._stages[: 1 + bool(self.args.switch_after)] if self.held_out else ():
            stage.seed(0)
            drawn = (self._draw(stage, misfit) for _ in range(OVERLAP_PILOT))
            held = sum(example.fingerprint() in self.held_out for example in drawn)
            overlap = f"{held:,} of {OVERLAP_PILOT:,} generated examples have an input of --eval_data"
            if held > OVERLAP_PILOT - FEWEST_LEFT:
                raise InputError(
                    f"--operation {self.args.operation}: nothing is left to train on, as {overlap}. "
                    "Give smaller files, or widen the problem, as with --maxint"
                )
            log.info("%s; such are redrawn, and never trained on", overlap)
        self.training([0, self.args.switch_after or 0])

    def training(self, places: Iterable[int]) -> list[Example]:
        switch = self.args.switch_after or math.inf
        return [self.draw(self._keyed(self._stages[int(place >= switch)], "train", 0, place)) for place in places]

    def fixed(self, place: int) -> Example:
        """Of the stream from which a fixed training set is taken, which is the same whatever the run's seed."""
        return self.draw(self._keyed(self._stages[0], "fixed", 0, place, self.args.split_seed))

    def draw(self, rng: Sampler) -> Example:
        """An example to train on."""
        for _ in range(TRIES):
            example = self._draw(rng, misfit)
            if not (self.held_out or self.share):
                return example
            fingerprint = example.fingerprint()
            if fingerprint not in self.held_out and (not self.share or fingerprint in self.share):
                return example
        held_out = "were outside --train_share" if self.share else "were in --eval_data"
        raise InputError(f"--operation {self.args.operation}: {TRIES:,} inputs in a row {held_out}")

    def evaluation(
        self, name: str, step: int, count: int, trained_on: Callable[[Sequence[Example]], list[bool]] | None = None
    ) -> list[Example]:
        """`valid` has uniform operands and natural outcomes, so that training distributions can be compared.

        `stratified` has the gcds from 1 to `max_outcome` in turn. Examples that are `trained_on` are drawn again.
        """
        fault = misfit if self.redraws_unfit else over_max_len
        examples: dict[int, Example] = {}
        places = list(range(count))
        for attempt in range(TRIES // 4):
            for place in places:
                rng = self._keyed(self._natural, f"{name} {attempt}" if attempt else name, step, place)
                outcome = place % self.args.max_outcome + 1 if name == "stratified" else None
                examples[place] = self._draw(rng, fault, outcome)
            seen = trained_on([examples[place] for place in places]) if trained_on else ()
            places = list(itertools.compress(places, seen))
            if not places:
                return list(examples.values())
            if not attempt and count >= OVERLAP_PILOT and len(places) > count * (1 - FEWEST_LEFT / OVERLAP_PILOT):
                break
        if not self.args.train_data:
            flag = "--train_size" if self.args.train_size else "--train_share"
            way_on = "lower it" if self.args.train_size else "lower it, or train on all by --train_share 1"
            raise InputError(f"{flag} leaves too few inputs of {self.args.operation} for the {name} set; {way_on}")
        raise InputError(
            f"{self.args.train_data}: holds about every input that --operation {self.args.operation} generates for "
            f"the {name} set, so none is left to evaluate on. Move some examples to a file for --eval_data"
        )

    def _draw(
        self, rng: Sampler, fault: Callable[[Example, Namespace], str | None], outcome: int | None = None
    ) -> Example:
        for _ in range(TRIES):
            example = self._encode(operations.with_gcd(rng, outcome) if outcome else self._values(rng))
            if not (reason := fault(example, self.args)):
                return example
        raise InputError(f"--operation {self.args.operation}: {TRIES:,} examples in a row had {reason}")

    def _keyed(self, rng: Sampler, purpose: str, step: int, place: int, seed: int | None = None) -> Sampler:
        seed = self.args.seed if seed is None else seed
        rng.seed(((seed << 32 | zlib.crc32(purpose.encode())) << 64 | step) << 64 | place)
        return rng

    def _values(self, rng: Sampler) -> tuple[Value, Value]:
        for _ in range(TRIES):
            if (values := self._operation(rng, self.args)) is None:
                continue
            if not self._own:
                return values
            try:
                if not isinstance(values, tuple | list) or len(values) != 2:
                    raise InputError("it must return a pair: the input, and the answer")
                return functions.as_value([] if values[0] is None else values[0]), functions.as_value(values[1])
            except InputError as error:
                raise InputError(f"{self.args.operation}: {error}") from error
        raise InputError(f"--operation {self.args.operation}: gave no example in {TRIES:,} draws")

    def _encode(self, values: tuple[Value, Value]) -> Example:
        encoding = self.encoding
        try:
            source = encoding.with_task(encoding.encode(values[0], encoding.source))
            return Example(source, encoding.encode(values[1], encoding.target))
        except InputError as error:
            raise InputError(f"{self.args.operation}: {error}; see --data_types") from error


def _type_of(values: Sequence[Value]) -> str:
    """The narrowest `int[..]` that holds them all."""
    if all(value == [] for value in values):
        return "none"
    shapes = set(map(dims_of, values))
    if len({len(dims) for dims in shapes}) > 1:
        raise InputError("an operation must always give numbers, or always arrays of the same number of dimensions")
    sizes = [set(extents) for extents in zip(*shapes, strict=True)]
    return "int" + "".join(f"[{min(extents) if len(extents) == 1 else ''}]" for extents in sizes)
