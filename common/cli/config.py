"""Settings: the command line wins over the config file, and that over the defaults."""

import argparse
import difflib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from common.cli import roles
from common.cli.errors import InputError
from common.cli.flags import NONE_WORDS, Parser
from common.cli.roles import Role
from common.data.lines import read_lines
from common.logs import log
from common.storage import paths, run_folder

BUNDLED = Path(__file__).resolve().parents[2] / "configs"
LARGEST_CONFIG = 1 << 20  # characters
ADDED_BY_PARSE = "argv", "given", "typed", "from_bundled", "roles", "paths_read", "not_inputs", "path_types"
NOT_SETTINGS = "verb", "config", "model", "input", "reference", "output", "test_name", *ADDED_BY_PARSE


def parse(parser: Parser, argv: Sequence[str], task: str, warn_unused: bool = True) -> argparse.Namespace:
    """All settings. `typed` names those that the command line set, and `given` adds those of the config files.

    `from_bundled` names those whose value is a bundled config's.
    `roles` has those that the flags declared, and `paths_read` the paths that they name for reading.
    """
    args = parser.parse_args([])
    typed = _parse_given(parser, argv)
    if typed.get("verb") == "copy":
        raise InputError("copy comes first, and takes one new folder, as in: copy my_idea")
    from_file: dict[str, Any] = {}
    args.from_bundled = set()
    for path in (find_config(name, task) for name in typed.get("config", ())):
        layer = _read_config(parser, path)
        if path.name == "config.yaml" and run_folder.is_run(path.parent):  # which may have been moved or copied
            layer["run_dir"] = str(path.parent)
        from_file |= layer
        if path.resolve().is_relative_to(BUNDLED):
            args.from_bundled |= layer.keys() - typed.keys()
        else:
            args.from_bundled -= layer.keys()
    vars(args).update(from_file | typed)
    args.given = set(from_file | typed)
    args.typed = set(typed)
    args.roles = parser.roles
    args.not_inputs = parser.not_inputs
    args.path_types = {action.dest for action in parser._actions if action.type is Path}
    args.argv = list(argv)
    _check_files(parser, args)
    for name in typed:
        if _is_used(parser, name, args.verb):
            continue
        if name in parser.refused_if_unread and typed[name] != parser.get_default(name):
            raise InputError(f"{args.verb} does not take --{name}: {parser.refused_if_unread[name]}")
        if warn_unused:
            log.warning("--%s has no effect on %s", name, args.verb)
    return args


def _is_used(parser: Parser, name: str, verb: str) -> bool:
    return verb in parser.verbs_of.get(name, [verb])


def _check_files(parser: Parser, args: argparse.Namespace) -> None:
    """Refuse an output that is an input, another output, or one of a run's own files."""
    args.paths_read = []
    for name, paths_in in parser.reads.items():
        for value in _texts(getattr(args, name, None)):
            for path in paths_in(value):
                paths.note_read(path, f"--{name}")
                args.paths_read.append(path)
    writer_of: dict[str, str] = {}
    for name in sorted(name for name in parser.writes if _is_used(parser, name, args.verb)):
        for path in _texts(getattr(args, name)):
            if path == "-" or Path(path).is_char_device():
                continue
            paths.note_written(path, f"--{name}")
            if (other := writer_of.setdefault(os.path.realpath(path), name)) != name:
                raise InputError(f"--{name} and --{other} both name {path}, and one would overwrite the other")
            if run_folder.owns(Path(path)):
                raise InputError(f"--{name} {path} belongs to the run in that folder; name another file")


def _texts(value: Any) -> list[str]:
    return [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str) and text]


def as_argv(settings: dict[str, Any]) -> list[str]:
    """Python values as flags, so that they are checked like any others."""
    words: list[str] = []
    for name, value in settings.items():
        if not isinstance(value, list | tuple):
            words.append(f"--{name}={value}")
        elif name == "config":
            words += [f"--config={layer}" for layer in value]
        else:
            words += [f"--{name}", *map(str, value)]
    return words


def settings_of(args: argparse.Namespace, trait: Role = roles.LAUNCH) -> dict[str, Any]:
    """What is stored with a run, and can be read back as a config; or those of them whose role has this trait."""
    names = [name for name in vars(args) if name not in NOT_SETTINGS and roles.has(args, name, trait)]
    return {name: _converted(getattr(args, name), Path, str) for name in names}


def restore(args: argparse.Namespace, name: str, stored: Any) -> None:
    setattr(args, name, _converted(stored, str, Path) if name in args.path_types else stored)


def _converted(value: Any, kind: type, convert: type) -> Any:
    if isinstance(value, list):
        return [_converted(item, kind, convert) for item in value]
    return convert(value) if isinstance(value, kind) else value


def inherit(args: argparse.Namespace, stored: dict[str, Any], names: Iterable[str]) -> None:
    """Take these settings from a stored model, except those that the user gave."""
    for name in names:
        if name in stored and name not in args.given:
            restore(args, name, stored[name])


def find_config(name: str, task: str) -> Path:
    bundled = {path.stem: path for path in sorted((BUNDLED / task).glob("*.yaml"))}
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    if path := bundled.get(name.lower().removesuffix(".yaml")):
        return path
    raise InputError(f"--config {name}: no such file; the bundled configs are {', '.join(bundled)}")


def _parse_given(parser: Parser, argv: Sequence[str]) -> dict[str, Any]:
    """Only what `argv` sets: argparse fills in no default where the namespace has the name already."""
    unset: list[Any] = []  # a list, which `action="extend"` can copy and add to
    namespace = argparse.Namespace(**{action.dest: unset for action in parser._actions})
    # Before parsing, or the value of a misspelt flag would be taken for the verb.
    known = parser._option_string_actions
    for name in (word.partition("=")[0] for word in argv if word.startswith("--") and word != "--"):
        if name not in known:
            raise InputError(f"unknown flag {name}{_suggestion(name, known)}")
    parser.parse_args(argv, namespace)
    return {name: value for name, value in vars(namespace).items() if value is not unset}


def _suggestion(name: str, known: Iterable[str]) -> str:
    """Only a near miss: a wrong suggestion leads further astray than none."""
    spellings = {flag.lstrip("-").lower(): flag for flag in known}
    nearest = difflib.get_close_matches(name.lstrip("-").lower().replace("-", "_"), spellings, n=1, cutoff=0.8)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else "; see --help"


def _read_config(parser: Parser, path: Path) -> dict[str, Any]:
    flags = {flag[2:]: action for flag, action in parser._option_string_actions.items() if flag.startswith("--")}
    del flags["config"], flags["help"], flags["version"]
    spellings = {name.lower(): name for name in flags}
    values: dict[str, Any] = {}
    set_on: dict[str, int] = {}
    for line, key, value in _entries(path, parser.takes_pairs):
        try:
            name = spellings.get(key.lower().lstrip("-").replace("-", "_"))
            if name is None:
                raise InputError(f"unknown key {key!r}{_suggestion(key, flags)}")
            action = flags[name]
            if action.default != argparse.SUPPRESS and set_on.setdefault(action.dest, line) != line:
                raise InputError(f"{key} is already set on line {set_on[action.dest]}")
            if value is None and action.default is None:
                continue
            if value is None and action.type is None:
                raise InputError(f"{key} needs a value")
            if isinstance(value, list) and action.nargs not in ("+", "*"):
                raise InputError(f"{key} takes one value, not a list")
            values |= _parse_given(parser, as_argv({name: value}))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from error
    return values


def _entries(path: Path, takes_pairs: set[str]) -> Iterator[tuple[int, str, str | list[str] | None]]:
    """(line, key, value). Values stay text for the flag's own type to read: YAML makes `no` false and `1e-3` text."""
    lines = []
    size = 0
    for line in read_lines(path):
        if (size := size + len(line) + 1) > LARGEST_CONFIG:
            raise InputError(f"{path}: is longer than a config may be ({LARGEST_CONFIG:,} characters)")
        lines.append(line.rstrip().replace(":\t", ": "))
    try:
        root = yaml.compose("\n".join(lines), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        raise InputError(f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not flat YAML: {str(error).splitlines()[0]}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}, line {root.start_mark.line + 1}: expected lines of `name: value`")
    for key, node in root.value if root else ():
        number = key.start_mark.line + 1
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if isinstance(key, yaml.ScalarNode) and key.value.lower() in takes_pairs:
            items = list(map(_joined, items))
        if not all(isinstance(part, yaml.ScalarNode) for part in (key, *items)):
            raise InputError(
                f"{path}, line {number}: a config is flat: each value is a word, a number or a list of them"
            )
        if isinstance(node, yaml.SequenceNode):
            yield number, key.value, [item.value for item in items] or None
        else:
            yield number, key.value, None if not node.style and node.value.lower() in NONE_WORDS else node.value


def _joined(node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return yaml.ScalarNode(node.tag, ",".join(item.value for item in node.value))
    return node
