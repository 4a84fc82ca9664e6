"""Argparse pieces: value types that check their range, and the flags that every script has."""

import argparse
import codecs
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from common.cli.errors import InputError
from common.logs import log

NONE_WORDS = "none", "null", "~", ""
_BOOLEANS = {"true": True, "1": True, "on": True, "yes": True, "false": False, "0": False, "off": False, "no": False}

# Limits, logging and hardware: these may differ between the launches of one run.
MAY_CHANGE = frozenset({
    "run_dir", "cache_dir", "resume", "max_steps", "max_minutes", "save_every_minutes",
    "device", "precision", "compile", "micro_batch", "tensorboard", "wandb", "wandb_watch",
})  # fmt: skip


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return _BOOLEANS[text.lower()]


def number(kind: type, wanted: str, fits: Callable[[float], bool]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not fits(value) or kind(value) != value:
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return kind(value)

    return convert


count = number(int, "a whole number from 1 up", lambda value: 1 <= value < 2**53)
whole = number(int, "a whole number from 0 up", lambda value: 0 <= value < 2**53)
signed = number(int, "a whole number", lambda value: abs(value) < 2**53)
amount = number(float, "a number from 0 up", lambda value: value >= 0)
positive = number(float, "a number above 0", lambda value: value > 0)
share = number(float, "a share from 0 up to, but not including, 1", lambda value: 0 <= value < 1)


def encoding(name: str) -> str:
    try:
        "".encode(name)  # which refuses codecs such as hex too
        return codecs.lookup(name).name
    except (LookupError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, such as utf-8, cp1252 or gb18030") from error


def optional(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """The same type, which also takes `none`."""
    return lambda text: None if text.lower() in NONE_WORDS else convert(text)


def unset_if_negative(text: str) -> int | None:
    """A whole number, or None for `none` and for the -1 that some original systems use instead."""
    value = optional(signed)(text)
    return None if value is None or value < 0 else value


def starting_with(args: argparse.Namespace, *prefixes: str) -> list[str]:
    return [name for name in vars(args) if name.startswith(prefixes)]


def warn_of_idle(args: argparse.Namespace, rules: Iterable[tuple[object, str | Iterable[str], str]]) -> None:
    """For each (applies, flags, reason), warn of those flags that were typed. A config may hold them for other uses."""
    for applies, names, reason in rules:
        idle = args.typed.intersection(names.split() if isinstance(names, str) else names) if applies else ()
        for name in sorted(idle):
            log.warning("--%s has no effect: %s", name, reason)


class Switch(argparse.Action):
    """`--flag`, `--flag true` or `--flag false`."""

    def __init__(self, option_strings: Sequence[str], dest: str, default: bool | None = False, **options: Any) -> None:
        super().__init__(option_strings, dest, "?", True, default, boolean, metavar="BOOL", **options)

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values)


class OneFile(argparse.Action):
    """A repeated setting keeps its last value, but a file must not be dropped in silence."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        if isinstance(earlier, str) and earlier not in (self.default, values):
            read = parser.reads[self.dest](earlier) if self.dest in parser.reads else []
            if self.dest in parser.writes or any(map(os.path.exists, read)) or self.dest == "config":
                raise InputError(f"{option_string} is given twice, as {earlier} and {values}; give it once")
        setattr(namespace, self.dest, values)


class Ignored(argparse.Action):
    """A flag of the original system that has no meaning here; `const` says why."""

    def __init__(self, option_strings: Sequence[str], dest: str, const: str) -> None:
        super().__init__(option_strings, dest, "*", const, argparse.SUPPRESS, help=argparse.SUPPRESS)
        self._warned: set[str] = set()

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if option_string not in self._warned:
            self._warned.add(option_string)
            log.warning("%s is ignored: %s", option_string, self.const)


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        shown = action.default not in (None, argparse.SUPPRESS)
        return f"{action.help} [%(default)s]" if shown else action.help

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        return "X"


class Parser(argparse.ArgumentParser):
    """`script [verb] [--config FILE] [--flag value ...]`. Each group of flags says which verbs read it."""

    def __init__(self, description: str | None, verbs: Sequence[str]) -> None:
        usage = "%(prog)s [verb] [--config FILE] [--flag value ...]"
        super().__init__(usage=usage, description=description, formatter_class=_Help, allow_abbrev=False)
        self.add_argument("verb", nargs="?", choices=verbs, default=verbs[0], help="what to do")
        self.add_argument("--config", action=OneFile, help="flat YAML file of these flags, or a bundled one's name")
        self.reads: dict[str, Callable[[str], list[str]]] = {}  # flag -> the paths in one of its values
        self.writes: set[str] = set()
        self.declared: set[str] = set()  # the flags that have said whether they read or write
        self.verbs_of: dict[str, list[str]] = {}
        self.takes_pairs: set[str] = set()  # keys whose config value may be a list of lists, each read as `a,b`

    def group(self, title: str, verbs: str = "") -> Callable[..., argparse.Action]:
        """Start a group of flags for these verbs, or for all, and return its `add_argument`.

        That takes two more options. `writes=True` marks an output. `reads=True` marks a file or folder that is read,
        `reads=function` gives the paths within a value, and `reads=False` marks text that is neither. Outputs are
        checked against inputs and each other, and text that is not marked counts as an input.
        """
        group = self.add_argument_group(f"{title} ({', '.join(verbs.split())})" if verbs else title)

        def add_argument(*names: str, reads: Any = None, writes: bool = False, **options: Any) -> argparse.Action:
            if reads or writes:
                options.setdefault("action", "extend" if options.get("nargs") == "+" else OneFile)
            action = group.add_argument(*names, **options)
            if verbs:
                self.verbs_of[action.dest] = verbs.split()
            if writes or reads is not None:
                self.declared.add(action.dest)
            if writes:
                self.writes.add(action.dest)
            elif reads is not False and not action.choices:
                self.reads[action.dest] = reads if callable(reads) else lambda value: [value]
            return action

        return add_argument

    def ignore(self, reasons: dict[str, str]) -> None:
        """Take an original system's flags that mean nothing here, with a warning. A key may hold several names."""
        for names, reason in reasons.items():
            for name in names.split():
                self.add_argument(f"--{name.lstrip('-')}", action=Ignored, const=reason)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def add_run_flags(
    parser: Parser, seed: int | None, max_steps: int | None, micro_batch_unit: str, aliases: dict[str, str]
) -> None:
    """The flags of all five scripts. `aliases` maps one of them to the original system's names for it.

    A script whose default `seed` is None draws one, also when it is given a negative one.
    """

    def names(name: str) -> list[str]:
        return [name, *aliases.get(name, "").split()]

    # fmt: off
    flag = parser.group("run", "train prepare")
    flag(*names("--run_dir"), reads=False, help="run folder [runs/<script>/<config name>]")
    flag(*names("--seed"), type=unset_if_negative if seed is None else whole, default=seed,
         help="fixes initial weights, batch order and noise" + (" [drawn once, and stored]" if seed is None else ""))
    flag(*names("--max_steps"), type=optional(whole), default=max_steps, help="updates in the whole run, or none")
    flag(*names("--init_from"), reads=True, help="model to take the weights from; a run's own checkpoint wins")
    flag("--max_minutes", type=optional(positive), help="save and stop after this many minutes of this launch")
    flag("--save_every_minutes", type=amount, default=10.0, help="longest time between checkpoints")
    flag("--resume", type=str.lower, choices=("auto", "force", "restart"), default="auto",
         help="auto refuses a changed experiment; force goes on all the same; restart moves the old folder aside")
    flag(*names("--compile"), action=Switch, help="torch.compile the model; slow to start")
    flag("--tensorboard", action=Switch, help="also log to <run folder>/tensorboard")
    flag("--wandb", action=Switch, help="also log to Weights & Biases, as set up by its WANDB_* variables")
    flag("--wandb_watch", action=Switch, help="--wandb, with histograms of weights and gradients")

    flag = parser.group("text files")
    flag("--encoding", reads=False, type=encoding, default="utf-8", help="of the text files that are read, as cp1252")

    flag = parser.group("hardware")
    flag(*names("--cache_dir"), reads=False, default="cache", help="folder of prepared data, shared between runs")
    flag(*names("--device"), reads=False, type=str.lower, default="auto", help="auto, cpu, cuda or cuda:N")
    flag("--precision", type=str.lower, choices=("auto", "fp32", "bf16", "fp16"), default="auto",
         help="auto is bf16 on a GPU that has it, else fp16 with loss scaling; fp32 on CPU")
    flag(*names("--micro_batch"), type=optional(count),
         help=f"the most that one forward pass holds, in {micro_batch_unit}; it never changes the experiment")
    # fmt: on
