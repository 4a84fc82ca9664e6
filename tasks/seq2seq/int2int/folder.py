"""What Int2Int's users and their notebooks expect of a run: params.pkl, their files left whole, and requeueing."""

import contextlib
import os
import pickle
import shlex
import signal
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from common.cli import config
from common.cli.errors import Interrupted
from common.distributed import World
from common.logs import log
from common.storage import files, paths
from tasks.seq2seq import task_list
from tasks.seq2seq.encoding import EOS, PAD, SEP, Encoding

TAKEN_OVER = "int2int-checkpoint.pth"
WRAPPER_VARIABLE = "PENTATRAIN_WRAPPER"  # set by a batch script that does the requeueing itself
UNSET_TEXTS = "train_data", "eval_data", "data_types", "validation_metrics", "stopping_criterion", "reload_checkpoint"
UNSET_NUMBERS = "reload_size", "max_len", "eval_size", "epoch_size", "amp", "local_gpu", "master_port"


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
    params["tasks"] = list(task_list.settings_of_tasks(args))
    params |= {"env_name": "arithmetic", "command": shlex.join(["python", *sys.argv])}
    params |= {"n_words": len(encoding), "eos_index": EOS, "pad_index": PAD, "sep_index": SEP, "world_size": world.size}
    with files.atomic(folder / "params.pkl") as partial:
        partial.write_bytes(pickle.dumps(Namespace(**params)))


def keep_original(folder: Path) -> None:
    """Int2Int's checkpoint is about to be replaced by ours, which it cannot read."""
    original = folder / "checkpoint.pth"
    kept = folder / TAKEN_OVER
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
