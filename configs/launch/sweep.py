"""Run a script for each point of a grid over any of its flags: on this machine a few at a time, or as a SLURM array.

    python configs/launch/sweep.py --grid lr 0.001 0.01 --grid seed 1 2 3 --jobs 2 -- train_nmt.py --config demo
    python configs/launch/sweep.py --grid seed 1 2 3 --slurm --gpus=1 -- my_idea.py --config mine.yaml --run_dir runs/a

Each point has its own subfolder of the run folder, such as `lr=0.001,seed=1`. The same command goes on where it
stopped. The points run a snapshot of the code, so it can be edited meanwhile. Manual: docs/editing.md.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent))
import submit
import watch

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 75


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "train-sweep",
        usage="%(prog)s --grid FLAG VALUE... [options] -- SCRIPT [its flags]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    submit.add_sweep_flags(parser)
    parser.add_argument("--jobs", type=int, help="points to run at a time on this machine [one for each GPU, or 1]")
    parser.add_argument("--slurm", action="store_true", help="submit an array; further options go to sbatch")
    return parser


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name.strip() not in ("", "-1")]
    import torch  # slow, and --slurm does without

    return [str(index) for index in range(torch.cuda.device_count())]


def slot_environments(jobs: int | None) -> list[dict[str, str]]:
    """For each point that runs at a time: its GPU, and its share of the cores."""
    gpus = visible_gpus()
    jobs = jobs or len(gpus) or 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment = {"OMP_NUM_THREADS": str(max(1, cores // jobs))} | dict(os.environ)
    return [environment | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}) for slot in range(jobs)]


def start(job: Path, number: int, point: dict[str, Any], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    place = {"PENTATRAIN_SUBFOLDER": point["name"], "PENTATRAIN_STATUS_COPY": str(job / f"status-{number}.json")}
    with (job / f"{point['name']}.log").open("w") as log:
        command = [sys.executable, *point["command"]]
        return subprocess.Popen(command, env=environment | place, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def report(job: Path, number: int, name: str, exit_status: int) -> None:
    status = watch.read(job / f"status-{number}.json")
    if exit_status in (0, EXIT_INTERRUPTED) and status:
        outcome = f"{status['state']} at step {status['step']} ({status['reason']}) in {status['run_dir']}"
    elif exit_status in (0, EXIT_INTERRUPTED):
        outcome = "stopped before it trained" if exit_status else "done"
    else:
        log = job / f"{name}.log"
        last_lines = log.read_text(errors="replace").splitlines()[-1:]
        outcome = f"failed with status {exit_status}: {''.join(last_lines)} (see {log})"
    print(f"{name}: {outcome}", file=sys.stderr, flush=True)


def run_here(job: Path, jobs: int | None) -> int:
    """A failed point does not stop the others. A stop signal lets the running ones save, and starts no more."""
    points = watch.read(job / "job.json")["tasks"]
    waiting = list(range(len(points)))
    free_slots = slot_environments(jobs)
    running: dict[subprocess.Popen[bytes], tuple[int, dict[str, str]]] = {}
    exit_statuses = set()
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))

    while running or (waiting and not received):
        while waiting and free_slots and not received:
            point = waiting.pop(0)
            slot = free_slots.pop()
            running[start(job, point, points[point], slot)] = point, slot
        time.sleep(watch.POLL_SECONDS)
        for process in list(running):
            if process.poll() is not None:
                point, slot = running.pop(process)
                free_slots.append(slot)
                exit_status = EXIT_INTERRUPTED if received and process.returncode < 0 else process.returncode
                exit_statuses.add(exit_status)
                report(job, point, points[point]["name"], exit_status)
            elif received:
                process.terminate()
    if received or exit_statuses - {0} == {EXIT_INTERRUPTED}:
        print("stopped; the same command goes on", file=sys.stderr)
        return EXIT_INTERRUPTED
    return EXIT_BAD_INPUT if exit_statuses == {EXIT_BAD_INPUT} else int(exit_statuses != {0})


def main() -> int:
    parser = make_parser()
    options, command = submit.split_command(sys.argv[1:] or ["--help"])
    args, for_sbatch = parser.parse_known_args(options)
    if not (args.grid or args.seeds or args.configs):
        parser.error("give at least one --grid, as in: --grid seed 1 2 3")
    if args.jobs is not None and (args.jobs < 1 or args.slurm):
        parser.error("--jobs is a number from 1 up, for this machine; SLURM decides by itself")
    if args.slurm:
        options = [word for word in options if word != "--slurm"]
        return submit.main(Path(__file__).resolve().with_name("array.sh"), [*options, "--", *command])
    if for_sbatch:
        parser.error(f"unknown option {for_sbatch[0]}; the script's own flags come after its name")
    return run_here(submit.make_job(parser, args, command), args.jobs)


if __name__ == "__main__":
    sys.exit(main())
