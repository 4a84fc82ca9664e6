"""What makes two launches the same experiment, and the record of the code that ran."""

import contextlib
import hashlib
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common import files

ROOT = Path(__file__).resolve().parent.parent


def script_digest(script: Path) -> str:
    return hashlib.sha256(script.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def differences(saved: dict[str, Any], now: dict[str, Any], may_change: Collection[str]) -> list[str]:
    """Compare two dicts of `config`, `data` (a digest for each input) and `script_digest`.

    A setting that only one side knows came or went with a change of script. A digest of None stands for a file that
    only the start of a run needs, and that is gone.
    """
    found = [
        f"{name} was {saved['config'][name]}, is now {value}"
        for name, value in now["config"].items()
        if name not in may_change and saved["config"].get(name, value) != value
    ]
    for name in sorted(saved["data"].keys() | now["data"].keys()):
        if name not in saved["data"] or name not in now["data"]:
            found.append(f"the data in {name} is {'new' if name in now['data'] else 'no longer given'}")
        elif now["data"][name] not in (None, saved["data"][name]):
            found.append(f"the data in {name} has changed")
    if saved["script_digest"] != now["script_digest"]:
        found.append(f"the script has changed (the one that ran is source/{saved['script']})")
    return found


def read_source(script: Path, task: str) -> dict[str, bytes]:
    """The script, `common/` and its `tasks/`, and the versions of what they run on, by path under `source/`."""
    paths = [*ROOT.glob("common/*.py"), ROOT / "tasks/__init__.py", *(ROOT / "tasks" / task).rglob("*")]
    paths = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    packages = {each.name: each.version for each in importlib.metadata.distributions() if each.name}
    versions = {"python": platform.python_version(), "git_commit": _git_commit(), "packages": packages}
    return {str(path.relative_to(ROOT)): path.read_bytes() for path in paths} | {
        script.name: script.read_bytes(),
        "versions.json": json.dumps(versions, indent=1, sort_keys=True).encode(),
    }


def write_source(source: dict[str, bytes], folder: Path, step: int) -> None:
    """Write `source/`. If earlier updates ran on other code, that is kept as `source-until-<step>/`."""
    changed = [name for name in source if not (folder / name).exists() or (folder / name).read_bytes() != source[name]]
    earlier = folder.with_name(f"{folder.name}-until-{step}")
    if step and folder.exists() and not earlier.exists() and set(changed) - {"versions.json"}:
        folder.rename(earlier)
        changed = list(source)
    for name in changed:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(folder / name) as partial:
            partial.write_bytes(source[name])


def _git_commit() -> str | None:
    if (ROOT / ".git").exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=ROOT, capture_output=True, check=True, text=True).stdout.strip()
    return None
