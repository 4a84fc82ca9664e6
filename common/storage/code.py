"""The code of an experiment: its files, their digests, their commit, and their copy in a run's `source/`."""

import ast
import contextlib
import functools
import hashlib
import inspect
import stat
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from common.storage import files

ROOT = Path(__file__).resolve().parents[2]
SUFFIXES = ".py", ".html"
COMMIT_FILE = "commit.txt"  # in a wheel and in a copy, which have no repository of ours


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
        if path.suffix in SUFFIXES and path.is_file() and not any(part.startswith(".") for part in name.parts):
            source[name.as_posix()] = CodeFile.read(path)
    return source


def write_files(source: dict[str, CodeFile], folder: Path) -> None:
    for name, file in source.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(folder / name) as partial:
            partial.touch(stat.S_IMODE(file.mode) | stat.S_IWUSR)
            partial.write_bytes(file.content)


def write_source(source: dict[str, CodeFile], folder: Path, step: int) -> None:
    """Write `source/`. If earlier updates ran on other code, that is kept as `source-until-<step>/`."""
    changed = {name: file for name, file in source.items() if not _holds(folder / name, file.content)}
    earlier = folder.with_name(f"{folder.name}-until-{step}")
    if step and changed and folder.exists() and not earlier.exists():
        folder.rename(earlier)
        changed = source
    write_files(changed, folder)


def _holds(path: Path, content: bytes) -> bool:
    return path.exists() and path.read_bytes() == content


def digests(source: dict[str, CodeFile]) -> dict[str, str]:
    """Of each Python file's syntax tree, which comments, docstrings and layout do not change."""
    return {name: _parsed(file.content)[0] for name, file in source.items() if name.endswith(".py")}


def digest_around(function: Callable[..., Any]) -> str:
    """Of the function's file, and of all in `tasks/` and `common/data/` that it imports, directly or not."""
    function = inspect.unwrap(getattr(function, "func", function))  # from a partial, and from `@torch.no_grad()`
    waiting = [Path(inspect.getfile(function)).resolve()]
    digest_by_path = {}
    while waiting:
        path = waiting.pop()
        if path not in digest_by_path and path.exists():
            digest_by_path[path], modules = _parsed(path.read_bytes())
            preparing = [module for module in modules if module.startswith(("tasks.", "common.data."))]
            waiting += [ROOT / f"{module.replace('.', '/')}.py" for module in preparing]
    return digest_of(" ".join(sorted(digest_by_path.values())))


@functools.cache
def _parsed(content: bytes) -> tuple[str, list[str]]:
    """The digest of the syntax tree, and the names of what may be imported modules."""
    words: list[str] = []
    modules: list[str] = []

    def visit(node: Any) -> None:
        """Unlike `ast.dump`, it gives the same in every Python: the fields that later ones added are empty."""
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
            return
        if isinstance(node, ast.ImportFrom):
            modules.extend([f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)])
        elif isinstance(node, ast.Import):
            modules.extend(alias.name for alias in node.names)
        elif not isinstance(node, ast.AST):
            words.append(repr(node))
            return
        words.append(type(node).__name__)
        for field in node._fields:
            value = getattr(node, field, None)
            if value is not None and value != [] and field not in ("ctx", "kind"):
                words.append(field)
                for child in value if isinstance(value, list) else (value,):
                    visit(child)
        words.append(")")

    try:
        visit(ast.parse(content))
    except (SyntaxError, ValueError):  # a draft that nothing imports
        return digest_of(repr(content)), []
    return digest_of(" ".join(words)), modules


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def commit() -> str | None:
    """That of Pentatrain from which this code comes, with `-dirty` if it had uncommitted changes."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if (ROOT / COMMIT_FILE).exists():
            return (ROOT / COMMIT_FILE).read_text().strip() or None
        if (ROOT / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=ROOT, capture_output=True, check=True, text=True).stdout.strip()
    return None
