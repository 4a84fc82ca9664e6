"""Argparse pieces: value types that check their range, actions, and a parser whose flags declare their roles."""

import argparse
import codecs
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import common
from common.cli.errors import InputError
from common.cli.roles import Role
from common.logs import log
from common.storage import code

NONE_WORDS = "none", "null", "~", ""
_BOOLEANS = {"true": True, "1": True, "on": True, "yes": True, "false": False, "0": False, "off": False, "no": False}


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return _BOOLEANS[text.lower()]


def number(kind: type, wanted: str, fits: Callable[[float], bool]) -> Callable[[str], Any]:
    """A flag type for numbers of this kind that fit. `wanted` describes them, for the message."""

    def convert(text: str) -> Any:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not fits(value) or kind(value) != value:
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return kind(value)

    return convert


positive_int = number(int, "a whole number from 1 up", lambda value: 1 <= value < 2**53)
non_negative_int = number(int, "a whole number from 0 up", lambda value: 0 <= value < 2**53)
signed_int = number(int, "a whole number", lambda value: abs(value) < 2**53)
positive_float = number(float, "a number above 0", lambda value: value > 0)
amount = number(float, "a number from 0 up", lambda value: value >= 0)
fraction = number(float, "a share from 0 up to, but not including, 1", lambda value: 0 <= value < 1)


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
    value = optional(signed_int)(text)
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
            if self.dest in parser.writes or any(map(os.path.exists, read)):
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


class Version(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        print(f"Pentatrain {common.__version__}, commit {code.commit() or 'unknown'}")
        parser.exit()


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
        verb_help = "what to do; `copy FOLDER` writes this script there with all that it needs"
        self.add_argument("verb", nargs="?", choices=[*verbs, "copy"], default=verbs[0], help=verb_help)
        config_help = "flat YAML file of these flags, or a bundled one's name; if repeated, later ones win"
        self.add_argument("--config", action="append", help=config_help)
        self.add_argument("--version", action=Version, nargs=0, default=argparse.SUPPRESS, help="print the commit")
        self.reads: dict[str, Callable[[str], list[str]]] = {}  # flag -> the paths in one of its values
        self.writes: set[str] = set()
        self.not_inputs: set[str] = set()  # flags whose text names no file to read
        self.roles: dict[str, Role] = {}
        self.refused_if_unread: dict[str, str] = {}  # flag -> the way on
        self.verbs_of: dict[str, list[str]] = {}
        self.takes_pairs: set[str] = set()  # keys whose config value may be a list of lists, each read as `a,b`

    def group(self, title: str, verbs: str = "") -> Callable[..., argparse.Action]:
        """Start a group of flags for these verbs, or for all, and return its `add_argument`.

        That takes these further options:
        `role`: see `common.cli.roles`.
        `writes=True` marks an output. `reads=True` marks a file or folder that is read, `reads=function` gives the
        paths within a value, and `reads=False` marks text that is neither. Outputs are checked against inputs and each
        other, and text that is not marked counts as an input.
        `if_unread`: another verb refuses the flag, and if this is text gives it as advice. Without it, that verb warns.
        """
        verbs = verbs.replace("eval", "eval test")  # which scores in the same way
        group = self.add_argument_group(f"{title} ({', '.join(verbs.split())})" if verbs else title)

        def add_argument(
            *names: str,
            role: Role | None = None,
            reads: Any = None,
            writes: bool = False,
            if_unread: str | bool = False,
            **options: Any,
        ) -> argparse.Action:
            if reads or writes:
                options.setdefault("action", "extend" if options.get("nargs") == "+" else OneFile)
            action = group.add_argument(*names, **options)
            if role is not None:
                self.roles[action.dest] = role
            if verbs:
                self.verbs_of[action.dest] = verbs.split()
            if if_unread:
                advice = f"it is for {', '.join(verbs.split())}"
                self.refused_if_unread[action.dest] = advice if if_unread is True else if_unread
            if writes:
                self.writes.add(action.dest)
            if writes or reads is False or action.choices:
                self.not_inputs.add(action.dest)
            else:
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
