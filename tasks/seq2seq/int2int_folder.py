"""What Int2Int's users and their notebooks expect of a run: the form of its log, params.pkl, and requeueing."""

import contextlib
import logging
import os
import pickle
import shlex
import signal
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch

from common import logs
from common.cli import config
from common.cli.errors import Interrupted
from common.distributed import World
from common.logs import log
from common.storage import files, paths
from tasks.seq2seq.encoding import EOS, PAD, SEP, Encoding

TAKEN_OVER = "int2int-checkpoint.pth"
WRAPPER_VARIABLE = "PENTATRAIN_WRAPPER"  # set by a batch script that does the requeueing itself
UNSET_TEXTS = "train_data", "eval_data", "data_types", "validation_metrics", "stopping_criterion", "reload_checkpoint"
UNSET_NUMBERS = "reload_size", "max_len", "eval_size", "epoch_size", "amp", "local_gpu", "master_port"


class LogFormat(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._began = time.time()

    def format(self, record: logging.LogRecord) -> str:
        elapsed = timedelta(seconds=round(record.created - self._began))
        prefix = f"{record.levelname} - {self.formatTime(record, '%m/%d/%y %H:%M:%S')} - {elapsed} - "
        return prefix + super().format(record).replace("\n", "\n" + " " * len(prefix))


def log_other_ranks(folder: Path, world: World) -> None:
    if not world.is_main and folder.is_dir():
        for handler in log.handlers:
            handler.setLevel(logging.ERROR)
        log.setLevel(logging.INFO)
        logs.to_file(folder / f"train.log-{world.rank}")


def log_memory(device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    sizes = (torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)) if on_gpu else (0, 0)
    log.info("Memory allocated: %5.2fMB, reserved: %.2fMB", *(size / 2**20 for size in sizes))


def log_if_missing(line: str, folder: Path) -> None:
    """A `__log__:` line is written after its epoch is saved, so a crash can lose it, but not double it."""
    with (folder / "train.log").open(encoding="utf-8", errors="replace") as file:
        found = any(each.rstrip().endswith(line) for each in file)
    if not found:
        log.info("%s", line)


def vacated(path: Path) -> Path:
    """The path, free to be written. In a run folder, which may have been Int2Int's, an earlier file is set aside."""
    paths.note_written(path)
    if path.exists() and any(path.with_name(name).exists() for name in ("params.pkl", "checkpoint.pth", "train.log")):
        log.info("the earlier %s stays as %s", path, files.set_aside(path).name)
    return path


def make_room(folder: Path) -> None:
    """For a new run: the folder may hold another program's files under names that are rewritten at any time."""
    for name in ("params.pkl", "classes.png"):
        vacated(folder / name)


def write_params(args: Namespace, encoding: Encoding, folder: Path, world: World) -> None:
    """A plain Namespace under Int2Int's names. Nothing here ever reads it back."""
    params = config.settings_of(args)
    params |= {name: params[name] or "" for name in UNSET_TEXTS}
    params |= {name: -1 for name in UNSET_NUMBERS if params[name] is None}
    params |= {"dump_path": str(folder), "env_base_seed": args.seed, "reload_model": args.init_from or ""}
    params |= {"exp_name": args.exp_name or folder.absolute().parent.name, "exp_id": args.exp_id or folder.name}
    params |= {"env_name": "arithmetic", "tasks": ["arithmetic"], "command": shlex.join(["python", *sys.argv])}
    params |= {"n_words": len(encoding), "eos_index": EOS, "pad_index": PAD, "sep_index": SEP, "world_size": world.size}
    with files.atomic(folder / "params.pkl") as partial:
        partial.write_bytes(pickle.dumps(Namespace(**params)))


def keep_original(folder: Path) -> None:
    """Int2Int's checkpoint is about to be replaced by ours, which it cannot read."""
    original, kept = folder / "checkpoint.pth", folder / TAKEN_OVER
    if not (kept.exists() and kept.samefile(original)):
        files.link(original, vacated(kept))
    log.info("Int2Int's checkpoint stays as %s", kept)


@contextlib.contextmanager
def requeueing(world: World) -> Iterator[None]:
    """Once a signal has stopped the run and it is saved: say so, and on SIGUSR1 requeue its SLURM job."""
    try:
        yield
    except Interrupted as stop:
        log.warning("Signal handler called with signal %d", signal.Signals[str(stop)])
        job = os.environ.get("SLURM_JOB_ID")
        if str(stop) == "SIGUSR1" and job and world.is_main and WRAPPER_VARIABLE not in os.environ:
            log.warning("Requeuing job %s", job)
            try:
                subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
            except (OSError, subprocess.SubprocessError) as error:
                log.error("the job was not requeued: %s", error)
        raise
