"""Running a script as a command: where its messages and results go, and its exit status."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from common import distributed, logs
from common.cli import copying, errors, signals
from common.logs import log
from common.storage import checkpoints, files, paths, records, run_folder

PATIENCE_SECONDS = 5


def exit_status(
    work: Callable[[Sequence[str]], None], script: str, argv: Sequence[str] | None, task: str | None = None
) -> int:
    """Do the work that the arguments ask for, and turn how it ended into one message and an exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if not argv:
        print(f"To see it work: {how_to_run(script, '--config', 'demo')}\nFor all flags, add --help.")
        return 0
    main_process = distributed.placement()[0] == 0
    logs.to_stderr(main_process)
    try:
        with paths.guarded(), signals.as_exceptions():
            if task and argv[0] == "copy":
                copy = copying.copy(Path(script), task, argv[1:])
                log.info("edit %s, and run it: %s", copy, how_to_run(str(copy), "--config", "demo"))
            else:
                work(argv)
        sys.stdout.flush()
    except (errors.Interrupted, KeyboardInterrupt):
        return errors.EXIT_INTERRUPTED
    except BrokenPipeError:  # as in `predict | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return errors.EXIT_FAILED
    except Exception as error:
        bad_input = isinstance(error, errors.InputError)
        if bad_input and not main_process:
            # The first process usually meets the same fault. Let it speak; the launcher then ends this one.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(PATIENCE_SECONDS)
        log.error("%s", errors.describe(error), exc_info=errors.explain(error) is None)
        return errors.EXIT_BAD_INPUT if bad_input else errors.EXIT_FAILED
    return 0


def fit(train: Callable[[Namespace, distributed.World], None], args: Namespace, script: str) -> dict[str, Any]:
    """Train from Python. Returns the validation record of best.pth, with the `run_dir`; faults are exceptions."""
    logs.to_stderr(distributed.placement()[0] == 0)
    try:
        with paths.guarded(), distributed.launch(args.device, args.precision, args.deterministic) as world:
            train(args, world)
            folder = run_folder.path_of(args, script)
            return world.on_main(lambda: _best_record(folder)) | {"run_dir": str(folder)}
    except errors.Interrupted as error:  # the run is saved; the loop that called this must end too
        raise KeyboardInterrupt(str(error)) from None
    finally:
        logs.to_stderr(distributed.placement()[0] == 0)  # which lets go of train.log


def _best_record(folder: Path) -> dict[str, Any]:
    if not (folder / "best.pth").exists():
        return {}
    step = checkpoints.load(folder / "best.pth")["step"]
    return records.validation_at(records.read_records(folder / "metrics.jsonl"), step)


def check_stdin(*paths: str) -> None:
    if "-" in paths and distributed.placement()[1] > 1:
        raise errors.InputError("several processes cannot share standard input; name a file")


def write(output: str, world: distributed.World, lines: Iterable[str]) -> None:
    """Every process draws the lines, since making them is shared work; the first one writes them."""
    with files.open_output(output) if world.is_main else contextlib.nullcontext() as file:
        for line in lines:
            if file:
                file.write(f"{line}\n")


def how_to_run(script: str, *arguments: object, stdin: str | None = None) -> str:
    """The shell command that runs this script as it is being run now, with these arguments."""
    path = Path(script).absolute()
    if path.parent.name == "pentatrain" and path.with_name("__init__.py").exists():  # installed from the wheel
        words = [path.stem.replace("_", "-")]
    else:
        python = "python" if shutil.which("python") == sys.executable else _short(Path(sys.executable))
        words = [python, _short(path)]
    line = shlex.join([*words, *map(str, arguments)])
    return line if stdin is None else f"echo {shlex.quote(stdin)} | {line}"


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
