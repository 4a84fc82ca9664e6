"""What makes two launches the same experiment, and the record of the code that ran."""

import ast
import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import json
import platform
import stat
import subprocess
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from common.storage import files, paths

ROOT = Path(__file__).resolve().parents[2]
CODE = ".py", ".html"


def script_digest(script: Path) -> str:
    return hashlib.sha256(script.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def digest_of_code_around(function: Callable[..., Any]) -> str:
    """Of the function's file, and of all in `tasks/` and `common/data/` that it imports, directly or not."""
    function = inspect.unwrap(getattr(function, "func", function))  # from a partial, and from `@torch.no_grad()`
    waiting = [Path(inspect.getfile(function)).resolve()]
    digests = {}
    while waiting:
        if (path := waiting.pop()) not in digests:
            digests[path], imported = _read_module(path, path.stat().st_mtime_ns)
            waiting += imported
    return hashlib.sha256(" ".join(sorted(digests.values())).encode()).hexdigest()[:16]


@functools.cache
def _read_module(path: Path, changed_at: int) -> tuple[str, list[Path]]:
    """A digest that comments, docstrings and layout do not change, and the imported files that prepare data."""
    tree = ast.parse(path.read_bytes())
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    imported = [
        ROOT / f"{name.replace('.', '/')}.py" for name in modules if name.startswith(("tasks.", "common.data."))
    ]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), [file for file in imported if file.exists()]


def differences(saved: dict[str, Any], now: dict[str, Any], may_change: Collection[str]) -> dict[str, str]:
    """A sentence for each setting or input in which two dicts of `config`, `data` and `script_digest` differ.

    A setting that only one side knows came or went with a change of script. `data` has a digest for each input, or
    None for a file that only the start of a run needs, and that is gone.
    """
    sentences = {
        name: f"{name} was {saved['config'][name]}, is now {value}"
        for name, value in now["config"].items()
        if name not in may_change and paths.hidden(saved["config"].get(name, value)) != paths.hidden(value)
    }
    for name in sorted(saved["data"].keys() | now["data"].keys()):
        if name not in saved["data"] or name not in now["data"]:
            sentences[name] = f"the data in {name} is {'new' if name in now['data'] else 'no longer given'}"
        elif now["data"][name] not in (None, saved["data"][name]):
            sentences[name] = f"the data in {name} has changed"
    if saved["script_digest"] != now["script_digest"]:
        sentences["script"] = f"the script has changed (the one that ran is source/{saved['script']})"
    return sentences


class CodeFile(NamedTuple):
    content: bytes
    mode: int

    @classmethod
    def read(cls, path: Path) -> "CodeFile":
        return cls(path.read_bytes(), path.stat().st_mode)


def read_source(script: Path, task: str) -> dict[str, CodeFile]:
    """The script, `common/` and its `tasks/`, by path under `source/`. Only code: other files may hold secrets."""
    source = {script.name: CodeFile.read(script)}
    for path in (*(ROOT / "common").rglob("*"), ROOT / "tasks/__init__.py", *(ROOT / "tasks" / task).rglob("*")):
        name = path.relative_to(ROOT)
        if path.suffix in CODE and path.is_file() and not any(part.startswith(".") for part in name.parts):
            source[str(name)] = CodeFile.read(path)
    return source


def write_source(source: dict[str, CodeFile], folder: Path, step: int) -> None:
    """Write `source/`. If earlier updates ran on other code, that is kept as `source-until-<step>/`."""
    changed = [name for name in source if not _holds(folder / name, source[name].content)]
    earlier = folder.with_name(f"{folder.name}-until-{step}")
    if step and changed and folder.exists() and not earlier.exists():
        folder.rename(earlier)
        changed = list(source)
    for name in changed:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(folder / name) as partial:
            partial.touch(stat.S_IMODE(source[name].mode) | stat.S_IWUSR)
            partial.write_bytes(source[name].content)


def _holds(path: Path, content: bytes) -> bool:
    return path.exists() and path.read_bytes() == content


def add_launch(folder: Path, launch: dict[str, Any]) -> None:
    """Add a line to launches.jsonl, with the versions of all that the code runs on."""
    packages = {package.name: package.version for package in importlib.metadata.distributions() if package.name}
    versions = {"git_commit": _git_commit(), "python": platform.python_version(), "packages": packages}
    path = folder / "launches.jsonl"
    earlier = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    files.write_text(path, f"{earlier}{json.dumps(launch | versions)}\n")


def _git_commit() -> str | None:
    if (ROOT / ".git").exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=ROOT, capture_output=True, check=True, text=True).stdout.strip()
    return None
