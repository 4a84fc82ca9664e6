"""What makes two launches the same experiment, and the record of each launch."""

import functools
import importlib.metadata
import json
import platform
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common.storage import code, files, paths

NAMED_FILES = 5


def differences(saved: dict[str, Any], now: dict[str, Any], may_change: Collection[str]) -> dict[str, str]:
    """A sentence for each setting or input in which the headers of two checkpoints differ, and one for the code.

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
        sentences["the code"] = f"the code has changed in {changed_files(saved, now)} (the code that ran is in source/)"
    return sentences


def identity_of(script: Path, source: dict[str, code.CodeFile]) -> dict[str, Any]:
    """For a checkpoint's header: `code` has a digest for each file, and `script_digest` one of them all."""
    digests = code.digests(source)
    digests["script"] = digests.pop(script.name)  # whatever its name
    whole = code.digest_of(json.dumps(digests, sort_keys=True))
    return {"script": script.name, "script_digest": whole, "code": digests}


def changed_files(saved: dict[str, Any], now: dict[str, Any]) -> str:
    if "code" not in saved:  # formats 1 and 2 knew only the script's
        return now["script"]
    names = {name for name, _ in saved["code"].items() ^ now["code"].items()}
    named = [now["script"]] if "script" in names else []
    named += sorted(names - {"script"})
    more = f" and {len(named) - NAMED_FILES} more files" if len(named) > NAMED_FILES else ""
    return ", ".join(named[:NAMED_FILES]) + more


@functools.cache
def _packages() -> dict[str, str]:
    headers = (package.metadata for package in importlib.metadata.distributions())
    return {header["Name"]: header["Version"] for header in headers if "Name" in header}


def add_launch(folder: Path, launch: dict[str, Any]) -> None:
    """Add a line to launches.jsonl, with the versions of all that the code runs on."""
    versions = {"git_commit": code.commit(), "python": platform.python_version(), "packages": _packages()}
    path = folder / "launches.jsonl"
    earlier = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    files.write_text(path, f"{earlier}{json.dumps(launch | versions)}\n")
