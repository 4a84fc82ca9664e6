"""The class of an example, by which accuracy is broken down: by a user's function, or as the problem suggests."""

import re
from argparse import Namespace
from typing import Any

from common.cli import user_code
from common.cli.errors import InputError
from common.logs import log
from tasks.seq2seq import functions, number_theory
from tasks.seq2seq.encoding import Encoding, Example, Value, flatten, spell

Label = tuple[int | str, ...]
SPELT = r"is_\w+|-?\d+(?:--?\d+)*"  # a label in the key of a score
MOST_CLASSES = 10_000  # of a user's function, in one set


def spelt(label: Label) -> str:
    return "-".join(f"is_{part}" if isinstance(part, str) else spell(part) for part in label)


def order(text: str) -> tuple[int, list[int], str]:
    """A sort key for labels as they are spelt."""
    numbers = [] if text.startswith("is_") else list(map(int, re.findall(r"-(-?\d+)", f"-{text}")))
    return len(numbers), numbers, text


class Classes:
    def __init__(self, args: Namespace, encoding: Encoding) -> None:
        self.args = args
        self.encoding = encoding
        self.function = None
        if args.classes and not user_code.file_of(args.classes):
            raise InputError(f"--classes {args.classes}: name a function in a file, as my_ops.py:size")
        if args.classes and "classes" in args.given:
            self.function = functions.load(args, "classes")
        elif args.classes:
            log.info("the run's own classes need --classes %s, as a stored model never runs code", args.classes)

    def of(self, example: Example, answer: Value | None) -> Label:
        args = self.args
        first = 0 if answer is None else flatten(answer)[0]
        if self.function:
            return self._checked(self.function(self._inputs(example), answer))
        if args.operation == "long_collatz_step":
            return number_theory.collatz_loops(self._inputs(example))[1:]
        if args.operation in ("gcd", "modular_add", "modular_mul"):
            operands = self._inputs(example) if args.class_by_length else None
            power_of_ten = len(spell(max(map(abs, flatten(operands or 0))))) - 1
            return (power_of_ten, min(first, args.max_class)) if power_of_ten else (min(first, args.max_class),)
        if (args.export_pred or args.operation == "mobius_of_residues") and isinstance(answer, int):
            return (min(answer, args.max_class),)
        if args.operation.startswith("fraction_") and args.operation != "fraction_compare":
            return (0,)
        return (first % args.max_class,)

    def _inputs(self, example: Example) -> Value:
        return self.encoding.read(example.source, self.encoding.source)

    def _checked(self, result: Any) -> Label:
        if isinstance(result, str) and re.fullmatch(r"\w{1,40}", result):
            return (result,)
        try:
            numbers = flatten(functions.as_value(result))
        except InputError:
            numbers = []
        if not 0 < len(numbers) <= 8 or max(map(abs, numbers)) >= 10**18:
            raise InputError(
                f"{self.args.classes}: must return an integer of up to 18 digits, a few of them, or one word of "
                f"letters, digits and underscores; it returned {repr(result)[:40]}"
            )
        return tuple(numbers)
