"""A problem as the flags describe it: its encoding, its generated examples, and which examples a model can hold."""

import difflib
import functools
import math
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from common.errors import InputError
from common.logs import log
from tasks.seq2seq import operations, user_code
from tasks.seq2seq.encoding import OPEN_DIMENSION, Encoding, Example, Value, dims_of, parse_types
from tasks.seq2seq.operations import BUILT_IN, Sampler

TRIES = 10_000  # for one example
PILOT = 100  # examples drawn at the start, to see their shapes and lengths
NOTABLE_SHARE = 0.05


def encoding_of(args: Namespace) -> Encoding:
    if args.operation in BUILT_IN:
        source, target = parse_types(BUILT_IN[args.operation][1])
    else:
        source, target = parse_types(args.data_types or ("any:any" if args.operation == "data" else "any:range(2)"))
    if args.operation == "matrix_rank":
        source = replace(source, dims=(args.dim1, args.dim2))
    encoding = Encoding(args.base, source, target, args.fixed_vocabulary)
    encoding.lay_out(args.input_layout, args.output_layout)
    return encoding


def room_for_answer(source_length: int, args: Namespace) -> int:
    """The most output tokens that the model has positions for; negative if the input itself is too long."""
    if args.architecture == "decoder_only":
        return args.n_positions - source_length - 2
    if source_length >= args.n_positions:
        return -1
    return source_length if args.architecture == "encoder_only" else args.n_positions - 1


def misfit(example: Example, args: Namespace) -> str | None:
    """Why an example cannot be used, if it cannot."""
    if 0 < args.max_len <= max(map(len, example)):
        return f"a side of --max_len {args.max_len} tokens or more"
    if args.export_data or len(example.target) <= room_for_answer(len(example.source), args):
        return None
    if args.architecture == "encoder_only" and len(example.target) > len(example.source):
        return "an output longer than the input, which encoder_only cannot give"
    return f"more tokens than --n_positions {args.n_positions}"


def check_flags(args: Namespace) -> None:
    bent = {args.operand_distribution, args.later_operand_distribution} - {"uniform", None}
    drawn_first = {args.outcome_distribution, args.later_outcome_distribution} - {"natural", None}
    by_outcome = drawn_first or args.stratified_size
    later = args.later_operand_distribution or args.later_outcome_distribution
    for wrong, message in [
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
    if args.operation in BUILT_IN and args.data_types:
        log.warning("--data_types is ignored: %s has the types %s", args.operation, BUILT_IN[args.operation][1])


class Generator:
    """Examples keyed by the seed, a purpose and their place, so that no process or worker has a stream of its own."""

    def __init__(self, args: Namespace, missing_flag: str) -> None:
        """`missing_flag` is what would have spared the need for a generator. Settles a user's `data_types`."""
        self.args, self._own = args, user_code.file_of(args.operation) is not None
        operation = user_code.load(args, "operation") if self._own else BUILT_IN.get(args.operation, [None])[0]
        if operation is None:
            known = [name for name, (function, _) in BUILT_IN.items() if function]
            near = difflib.get_close_matches(args.operation.lower(), known, n=1)
            hint = f"did you mean {near[0]}?" if near else f"or choose one of {', '.join(known)}, or my_ops.py:function"
            raise InputError(f"--operation {args.operation} generates no examples: give {missing_flag}; {hint}")
        self._operation = operation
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

    def warn_of_redraws(self) -> None:
        """Redrawing the long examples bends the distribution: by default, it loses `matrix_rank` its high ranks."""
        for reason, count in Counter(misfit(self._encode(values), self.args) for values in self._pilot).items():
            if reason and count >= NOTABLE_SHARE * PILOT:
                log.warning("%d of %d generated examples have %s; such are redrawn", count, PILOT, reason)
        self.training([0, self.args.switch_after or 0])
        for outcome in range(self.args.max_outcome if any(stage.outcomes for stage in self._stages) else 0):
            operations.with_gcd(self._natural, outcome + 1)

    def training(self, places: Iterable[int]) -> list[Example]:
        switch = self.args.switch_after or math.inf
        return [self.draw(self._keyed(self._stages[int(place >= switch)], "train", 0, place)) for place in places]

    def validation(self, step: int, count: int) -> list[Example]:
        """Always of uniform operands and natural outcomes, so that training distributions can be compared."""
        return [self.draw(self._keyed(self._natural, "valid", step, place)) for place in range(count)]

    def stratified(self, step: int, count: int) -> list[Example]:
        """Uniform operands, with the gcds from 1 to `max_outcome` in turn."""
        samplers = (self._keyed(self._natural, "stratified", step, place) for place in range(count))
        return [self.draw(rng, place % self.args.max_outcome + 1) for place, rng in enumerate(samplers)]

    def draw(self, rng: Sampler, outcome: int | None = None) -> Example:
        for _ in range(TRIES):
            example = self._encode(operations.with_gcd(rng, outcome) if outcome else self._values(rng))
            if not (reason := misfit(example, self.args)):
                return example
        raise InputError(f"--operation {self.args.operation}: {TRIES:,} examples in a row had {reason}")

    def _keyed(self, rng: Sampler, purpose: str, step: int, place: int) -> Sampler:
        rng.seed(((self.args.seed << 32 | zlib.crc32(purpose.encode())) << 64 | step) << 64 | place)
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
                return user_code.as_value(values[0]), user_code.as_value(values[1])
            except InputError as error:
                raise InputError(f"{self.args.operation}: {error}") from error
        raise InputError(f"--operation {self.args.operation}: gave no example in {TRIES:,} draws")

    def _encode(self, values: tuple[Value, Value]) -> Example:
        encoding = self.encoding
        try:
            return Example(encoding.encode(values[0], encoding.source), encoding.encode(values[1], encoding.target))
        except InputError as error:
            raise InputError(f"{self.args.operation}: {error}; see --data_types") from error


def _type_of(values: Iterable[Value]) -> str:
    """The narrowest `int[..]` that holds them all."""
    shapes = set(map(dims_of, values))
    if len({len(dims) for dims in shapes}) > 1:
        raise InputError("an operation must always give numbers, or always arrays of the same number of dimensions")
    sizes = [set(each) for each in zip(*shapes, strict=True)]
    return "int" + "".join(f"[{min(each) if len(each) == 1 else ''}]" for each in sizes)
