"""Functions in a user's own file, named as `my_file.py:my_function`."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.cli.errors import InputError


def file_of(name: str | None) -> Path | None:
    """The file that a flag's value names, if it is of that form."""
    if name and name.lower().endswith(".py"):
        raise InputError(f"{name}: name a function in it, as {name}:my_function")
    path, colon, _ = (name or "").rpartition(":")
    return Path(path) if colon else None


def paths_in(name: str) -> list[str]:
    path, colon, _ = name.rpartition(":")
    return [path] if colon else []


def load(name: str, flag: str) -> Callable[..., Any]:
    """Runs the file. So call it only at the user's word, and never because a stored model names it."""
    path = Path(name.rpartition(":")[0])
    function_name = name.rpartition(":")[2]
    spec = importlib.util.spec_from_file_location(f"user_{flag}", path.absolute())
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"--{flag} {name}: there is no Python file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))  # for its own imports
    guarded(spec.loader.exec_module, path)(module)
    if not callable(function := getattr(module, function_name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise InputError(f"{path}: has no function {function_name!r}; it has {', '.join(defined) or 'none'}")
    return function


def guarded(function: Callable[..., Any], path: Path) -> Callable[..., Any]:
    """The same function, whose exceptions become a message with their line in that file."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
            line = lines[-1] if lines else getattr(error, "lineno", None)
            raise InputError(f"{path}{f', line {line}' if line else ''}: {type(error).__name__}: {error}") from error

    return call
