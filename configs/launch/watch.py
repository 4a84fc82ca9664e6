"""What a wrapper does at each launch: run the snapshot, pass stop signals on, and decide whether it goes on later.

    watch.py JOB_FOLDER LAUNCHER...

torchrun hides exit statuses, so the outcome is read from a copy of status.json that the run keeps in the job's folder.
"""

import fcntl
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

MOST_IDLE_LAUNCHES = 3
SAVING_SECONDS = 170  # within the three minutes of notice that the wrappers ask for
MAILED_LINES = 30
TORCHRUN_SUMMARY = re.compile(r"elastic/multiprocessing/api\.py:\d+\] failed")
POLL_SECONDS = 0.2


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def write(path: Path, content: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1))
    partial.replace(path)


def slurm(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def own_job() -> str:
    """An array's last task has the id of the whole array, so a task is named by its index."""
    env = os.environ
    return (
        f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        if "SLURM_ARRAY_TASK_ID" in env
        else env["SLURM_JOB_ID"]
    )


def ask_to_stop(process: subprocess.Popen[bytes], through_srun: bool) -> bool:
    """False if there is nobody to ask yet. srun would answer SIGTERM by killing its tasks, so they get it directly."""
    if not through_srun:
        process.terminate()
        return True
    steps = [x for x in slurm("squeue", "-h", "--steps", "-j", own_job(), "-o", "%i").split() if x[-1].isdigit()]
    if steps:
        slurm("scancel", "--signal=TERM", *steps)
    return bool(steps)


def is_saving(status: dict[str, Any]) -> bool:
    """A torchrun that is signalled twice leaves before its workers do."""
    if status.get("state") != "running" or status["launch"]["host"] != socket.gethostname():
        return False
    try:
        os.kill(status["launch"]["pid"], 0)
    except OSError:
        return False
    return True


def launch(command: list[str], status_copy: Path, log: IO[str] | None) -> tuple[str, dict[str, Any]]:
    """How the launch ended (`finished`, `stopped` or `failed`), and its last status."""
    received: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: received.append(number))
    status_copy.unlink(missing_ok=True)
    process, asked = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log), False
    while process.poll() is None:
        asked = asked or (bool(received) and ask_to_stop(process, command[0] == "srun"))
        time.sleep(POLL_SECONDS)
    deadline = time.monotonic() + SAVING_SECONDS
    while is_saving(status := read(status_copy)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    if status.get("state") == "finished" or (not status and process.returncode == 0):
        return "finished", status
    return "stopped" if received or status.get("state") in ("interrupted", "paused") else "failed", status


def go_on(job: Path, launcher: list[str], log: IO[str] | None) -> tuple[str, str]:
    """Launch this task, unless its record forbids. Returns the outcome and a line about it."""
    described, number = read(job / "job.json"), int(os.environ.get("SLURM_ARRAY_TASK_ID", 0) if log is None else 0)
    task, path, cron = described["tasks"][number], job / f"task-{number}.json", described.get("cron")
    record = read(path) or {"step": 0, "idle_launches": 0, "run_dir": None, "outcome": None}
    stuck = "failed", f"no progress in {MOST_IDLE_LAUNCHES} launches; to try again, delete {path}"
    if record["outcome"] == "finished":
        return "finished", "it had finished already"
    if record["idle_launches"] >= MOST_IDLE_LAUNCHES:
        return stuck
    os.chdir(described["folder"])
    os.environ.update(cron["env"] if cron else {}, PENTATRAIN_WRAPPER="1")
    os.environ["PENTATRAIN_STATUS_COPY"] = str(status_copy := job / f"status-{number}.json")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SAVING_SECONDS))  # else it kills a save after 30 s
    flags = ["--max_minutes", str(cron["minutes"])] if cron else []
    if record["run_dir"]:  # the folder of the first launch, also where the script drew its name
        flags, os.environ["PENTATRAIN_RESTART_COUNT"] = [*flags, "--run_dir", record["run_dir"]], "1"
    elif task["name"]:
        os.environ["PENTATRAIN_SUBFOLDER"] = task["name"]
    write(path, record := record | {"idle_launches": record["idle_launches"] + 1})  # in case we are killed too

    outcome, status = launch([*launcher, *task["command"], *flags], status_copy, log)
    if status.get("step", 0) > record["step"]:
        record |= {"step": status["step"], "idle_launches": 0}
    write(path, record | {"run_dir": status.get("run_dir", record["run_dir"]), "outcome": outcome})
    if outcome == "stopped" and record["idle_launches"] >= MOST_IDLE_LAUNCHES:
        return stuck
    return outcome, f"{outcome} at step {record['step']} ({status.get('reason', 'before it took its run folder')})"


def under_slurm(job: Path, launcher: list[str]) -> int:
    outcome, line = go_on(job, launcher, None)
    # A job that was cancelled is no longer RUNNING; nor is one that SLURM is requeueing itself.
    state = slurm("squeue", "-h", "-j", own_job(), "-o", "%T %r").split()
    requeue = outcome == "stopped" and (state[:1] == ["RUNNING"] or "TimeLimit" in state)
    print(f"{line}; {'requeueing' if requeue else 'not requeueing'}", file=sys.stderr, flush=True)
    return subprocess.call(["scontrol", "requeue", own_job()]) if requeue else int(outcome != "finished")


def under_cron(job: Path, launcher: list[str]) -> int:
    """Silent unless something is wrong, since cron mails whatever it prints."""
    with (job / "cron.log").open("a+", errors="replace") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the run inherits it, and its end releases it
        except BlockingIOError:
            return 0
        except OSError:  # no flock on this file system; the run folder's own lock still refuses a second launch
            pass
        start = log.tell()
        outcome, line = go_on(job, launcher, log)
        if outcome == "failed":
            log.seek(start)
            own_lines = list(itertools.takewhile(lambda line: not TORCHRUN_SUMMARY.search(line), log))
            print(f"{job}: {line}\n{''.join(own_lines[-MAILED_LINES:])}", end="", file=sys.stderr)
    return int(outcome == "failed")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sys.exit((under_cron if "cron" in read(folder / "job.json") else under_slurm)(folder, sys.argv[2:]))
