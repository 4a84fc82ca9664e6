"""Taking hold of a run folder, finding the checkpoint to go on from, and status.json."""

import contextlib
import json
import os
import re
import socket
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from common.cli.errors import InputError
from common.logs import log
from common.storage import checkpoints, files
from common.storage.lock import BusyError, Lock

STATUS_SECONDS = 10
CHECKPOINTS = "checkpoint.pth", "checkpoint.prev.pth"
RESTART_COUNTS = "SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "PENTATRAIN_RESTART_COUNT"
OVERWRITTEN = "status.json", "config.yaml", "metrics.jsonl", "source", "curves.png", "best.pth"
_OWN_NAME = re.compile(
    r"(checkpoint(\.prev)?|best(-.+)?|(periodic|top|epoch)-\d+)\.pth|train\.log|source-until-\d+|\.undo|\.lock"
)


def path_of(args: Namespace, script: str) -> Path:
    configs = "-".join(Path(name).stem for name in args.config or ["default"])
    folder = Path(args.run_dir or Path("runs", Path(script).stem, configs))
    task = os.environ.get("PENTATRAIN_SUBFOLDER")  # set for each task of a job array
    return folder / task if task and (args.run_dir or task != folder.name) else folder


class Status:
    """status.json, which wrappers read, since torchrun hides exit statuses."""

    def __init__(self, folder: Path, processes: int) -> None:
        self.folder = folder
        self.owned = False  # this launch has written it, and so must say how it ends
        self.launch = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": _now(),
            "processes": processes,
            "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
        }
        self._written_at = time.monotonic()

    def write(self, state: str, step: int, reason: str, by_this_launch: bool = True) -> None:
        self.owned = True
        self._written_at = time.monotonic()
        launch = self.launch if by_this_launch else status_of(self.folder).get("launch", self.launch)
        status = {"state": state, "step": step, "reason": reason, "launch": launch, "last_seen": _now()}
        if copy := os.environ.get("PENTATRAIN_STATUS_COPY"):  # for a wrapper, which does not know the run folder
            files.write_text(Path(copy), json.dumps(status | {"run_dir": str(self.folder)}))
        files.write_text(self.folder / "status.json", json.dumps(status, indent=1) + "\n")

    def show_life(self, step: int) -> None:
        if self.owned and time.monotonic() - self._written_at > STATUS_SECONDS:
            with contextlib.suppress(OSError):  # not worth a run; a lasting fault shows at the next save
                self.write("running", step, "training")


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def status_of(folder: Path) -> dict[str, Any]:
    """Empty unless the folder has a status.json of ours."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        status = json.loads((folder / "status.json").read_bytes())
        return status if {"state", "step", "launch", "last_seen"} <= status.keys() else {}
    return {}


def is_run(folder: Path) -> bool:
    return bool(status_of(folder)) or any((folder / name).exists() for name in CHECKPOINTS)


def runs_in(paths: Iterable[Path]) -> list[Path]:
    """The run folders that these are, or hold at any depth."""
    folders: dict[Path, Path] = {}
    for path in paths:
        if path.is_file():  # as a shell pattern brings them
            log.warning("%s is a file, and is left out", path)
            continue
        inside = [path / "metrics.jsonl"] if (path / "metrics.jsonl").exists() else sorted(path.rglob("metrics.jsonl"))
        if not inside:
            raise InputError(f"{path}: is no run folder, and holds none")
        for folder in (records.parent for records in inside):
            if re.search(r"\.old-\d+$", folder.resolve().name):
                log.info("%s was set aside by --resume restart, and is left out", folder)
            else:
                folders[folder.resolve()] = folder
    if not folders:
        raise InputError("name run folders: not files, nor runs that were set aside as <name>.old-<n>")
    return list(folders.values())


def owns(path: Path) -> bool:
    """Whether this is, or lies in, something that a run keeps in its folder. Other names there are the user's."""
    real = path.resolve()
    candidates = (part for part in (real, *real.parents) if part.name in OVERWRITTEN or _OWN_NAME.fullmatch(part.name))
    return any(is_run(part.parent) for part in candidates)


def take(folder: Path, restart: bool, inputs: Sequence[str]) -> Lock:
    """Lock the folder, first moving an old run aside if `restart`."""
    files.make_folder(folder)
    if (foreign := [name for name in OVERWRITTEN if (folder / name).exists()]) and not is_run(folder):
        raise InputError(f"{folder}: is no run folder, and its {foreign[0]} would be lost; use another --run_dir")
    for path in (".", *filter(os.path.exists, inputs)) if restart and is_run(folder) else ():
        if Path(path).resolve().is_relative_to(folder.resolve()):
            needed = "the working folder" if path == "." else f"{path}, which --init_from or a data flag names"
            raise InputError(f"{folder}: holds {needed}, so it cannot be moved aside")
    lock = _lock(folder)
    # A requeued job or a restarted worker repeats the command, but means to go on.
    relaunched = any(os.environ.get(name, "0") != "0" for name in RESTART_COUNTS)
    if restart and is_run(folder) and not relaunched:
        real = folder.resolve()
        lock.release()
        log.info("moved the old run to %s", files.set_aside(real))
        lock = _lock(real)
    files.remove_partials(folder)
    files.remove_partials(folder / ".undo")
    return lock


def _lock(folder: Path) -> Lock:
    try:
        return Lock(folder / ".lock")
    except BusyError as owner:
        raise InputError(f"{folder}: is in use by another launch ({owner})") from owner
    except OSError as error:
        raise InputError(f"{folder}: cannot be written to: {error.strerror}") from error


def last_checkpoint(
    folder: Path, task: str, foreign: Callable[[Any], bool] | None
) -> tuple[dict[str, Any] | None, bool]:
    """The newest sound checkpoint, if there is any, and whether that is checkpoint.pth.

    One that `foreign` knows as the original system's counts as none: taking it over is left to the script.
    """
    problems = []
    for name in (name for name in CHECKPOINTS if (folder / name).exists()):
        try:
            content = checkpoints.read(folder / name)
        except checkpoints.DamagedError as error:
            problems.append(str(error))
            continue
        if foreign and foreign(content):
            return None, False
        content = checkpoints.check(content, folder / name, task)
        if "state" not in content:
            raise InputError(f"{folder / name}: holds weights only; start a new run from it with --init_from")
        if name != CHECKPOINTS[0]:
            log.warning("%s; going on from %s", problems[0] if problems else f"{CHECKPOINTS[0]} is missing", name)
        return content, name == CHECKPOINTS[0]
    if problems or (folder / "best.pth").exists():
        cause = "; ".join(problems) or f"{folder}: holds best.pth but no checkpoint"
        raise InputError(f"{cause}. Nothing to resume; --resume restart moves the folder aside and starts anew")
    return None, False
