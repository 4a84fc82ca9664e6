"""The run folder: one launch at a time, resuming, saving, and stopping in time. Only the first process writes."""

import contextlib
import itertools
import json
import os
import shlex
import socket
import time
import uuid
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml
from torch import nn

from common import logs
from common.cli import config, errors, flags, signals
from common.cli.errors import InputError, Interrupted, RunError
from common.distributed import World
from common.logs import log
from common.storage import checkpoints, experiment, files, metrics, run_folder
from common.storage.lock import Lock
from common.storage.shelf import Shelf

T = TypeVar("T")
STATUS_SECONDS = 10
CURVES_SECONDS = 120
SLOW_SAVE_SECONDS = 20
RESUME_KEYS = "state", "shelf", "records"  # what a checkpoint holds beyond a kept model


class Run:
    """`with Run(...) as run`: `check`, `start`, then a loop that counts `step` and asks `must_stop`, then `finish`."""

    def __init__(
        self, args: Namespace, world: World, script: str, task: str, foreign: Callable[[Any], bool] | None = None
    ) -> None:
        self.args, self.world, self.script, self._foreign = args, world, Path(script), foreign
        self.folder = run_folder.path_of(args, script)
        self.step = 0
        self.shelf = Shelf(self.folder)
        self.saved: dict[str, Any] | None = None  # the checkpoint to resume, until `start`
        self.scored_anew = False  # a forced resume changed the validation: validate again, and start patience anew
        self._source = experiment.read_source(self.script, task) if world.is_main else {}
        self._header: dict[str, Any] = {
            "script": self.script.name,
            "script_digest": experiment.script_digest(self.script),
            "task": task,
        }
        self._lock: Lock | None = None
        self._metrics: metrics.Metrics | None = None
        self._launched_at = _now()
        self._began = self._saved_at = self._status_at = self._drawn_at = time.monotonic()
        self._owns_status = self._unsaved = self._kept = self._on_record = self._ended = False
        self._stop: tuple[str, str] | None = None

    def __enter__(self) -> "Run":
        self._signals = signals.StopSignals()
        try:
            self.saved = self.world.on_main(self._open)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        if self.saved:
            self.step = self.saved["step"]
            self.shelf.load_state_dict(self.saved["shelf"])
        self.step_at_launch = self.step
        self.first_format = self.saved["first_format"] if self.saved else checkpoints.FORMAT_VERSION
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._signals.defer()
        stopped = isinstance(error, Interrupted)
        # Until it trains, a resumed launch leaves the status alone, unless it breaks down, as on a full disk.
        refused = isinstance(error, InputError)
        broke_down = not (stopped or refused or self._ended) and self._lock and self._lock.held()
        if error is not None and (self._owns_status or broke_down):
            reason = errors.explain(error) or f"{type(error).__name__}: {error}"
            with contextlib.suppress(OSError):  # the disk may be what failed
                self._write_status(*(("interrupted", str(error)) if stopped else ("failed", reason)))
        if self._metrics:
            self._metrics.close()
        if self._lock:
            self._lock.release()

    def _open(self) -> dict[str, Any] | None:
        self._lock = run_folder.take(self.folder, self.args.resume == "restart", self.args.paths_read)
        logs.to_file(self.folder / "train.log")
        saved, self._checkpoint_is_good = run_folder.last_checkpoint(self.folder, self._foreign)
        if not saved:
            self._write_status("running", "preparing")
        return saved

    def include(self, path: Path) -> None:
        """Keep a further file of the user's code in `source/`."""
        if self.world.is_main:
            self._source[f"user/{path.name}"] = experiment.CodeFile.read(path)

    def check(self, data: dict[str, str | None], may_change: Collection[str], validation: Collection[str] = ()) -> None:
        """Refuse to resume another experiment. `data` has a digest for each input; see `experiment.differences`.

        `validation` names the inputs and flags on which scores depend. If one is changed by force, bests start anew.
        """
        free = sorted({*flags.MAY_CHANGE, *may_change})
        self._header |= {"config": config.settings_of(self.args), "data": data, "may_change": free}
        if not self.saved:
            return
        differences = experiment.differences(self.saved, self._header, free)
        changes = "; ".join(differences.values())
        if changes and self.args.resume != "force":
            raise InputError(
                f"{self.folder} holds a different experiment: {changes}. Use another --run_dir, "
                "--resume force to go on all the same, or --resume restart to move it aside"
            )
        if changes:
            log.warning("resuming by force: %s", changes)
        self.scored_anew = not differences.keys().isdisjoint(validation)
        self._header["data"] = {name: digest or self.saved["data"].get(name) for name, digest in data.items()}

    def start(self, model: nn.Module, carry: dict[str, Any], curves: Sequence[Sequence[str]], **state: Any) -> None:
        """Restore the model and each `state` object (by `load_state_dict`), and save them from now on.

        `carry` goes into every .pth: what the model needs to predict. `curves` groups the record keys into panels.
        """
        self._model, self._state = model, state
        trained = f"{sum(param.numel() for param in model.parameters() if param.requires_grad):,}"
        log.info("%s parameters to train, %d processes on %s", trained, self.world.size, self.world.device.type)
        self._header |= carry | {"curves": [list(panel) for panel in curves]}
        self._header |= {"run_id": self.saved["run_id"] if self.saved else uuid.uuid4().hex[:12]}
        self._header |= {"first_format": self.first_format}
        if self.saved:
            checkpoints.load_weights(model, self.saved["model"], self.folder)
            for name, part in state.items():
                try:
                    part.load_state_dict(self.saved["state"][name])
                except (KeyError, ValueError) as error:
                    raise InputError(f"{self.folder}: cannot resume its {name} ({error}); try --init_from") from error
            log.info("resuming %s at step %d", self.folder, self.step)
        self._signals.defer()
        if self.world.is_main:
            if not self.saved:
                self._put_on_record()
            records = self.saved["records"] if self.saved else 0
            self._metrics = metrics.Metrics(self.folder, self.args, self._header["run_id"], self.step, records)
            if self.saved:
                weights = {key: value for key, value in self.saved.items() if key not in RESUME_KEYS}
                self.shelf.publish(weights)
                self.shelf.mend(weights)
            if self.scored_anew:
                self.shelf.retire_bests(self.step)
                log.info("the validation has changed, so bests start anew; the old are until-%d-best*.pth", self.step)
        if self.scored_anew:
            self.shelf.bests.clear()
        self._saved_step = self.step if self.saved else None
        self._shelved = dict(self.shelf.steps)
        self.saved = None

    def _put_on_record(self) -> None:
        """Write this launch's settings, code and versions, once it has work to do. A finished run keeps its own."""
        if self._on_record or not self.world.is_main:
            return
        self._on_record = True
        self._write_status("running", "training")
        # With this file as --config, a launch goes on with this run.
        settings = self._header["config"] | {"run_dir": str(self.folder), "resume": "auto"}
        files.write_text(self.folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        experiment.write_source(self._source, self.folder / "source", self.step)
        command = shlex.join([self.script.name, *self.args.argv])
        launch = {"step": self.step, "command": command, "threads": torch.get_num_threads()}
        experiment.add_launch(self.folder / "source", launch | self._launch())

    def record(self, kind: str, values: dict[str, Any], logged: bool = True) -> None:
        self._put_on_record()
        if logged:
            log.info("%s %s", kind, logs.describe({"step": self.step} | values))
        self._unsaved = True
        if self._metrics:
            self._metrics.add({"step": self.step, "kind": kind} | values, self._model)

    def improves(self, metric: metrics.Metric, value: float) -> bool:
        return self.shelf.improves(metric, value)

    def keep(self, name: str, limit: int | None = None) -> None:
        """Keep the present weights as in `Shelf.put`. That makes a save due, which must come before the next update."""
        self.shelf.put(name, self.step, limit)
        self._kept = self._unsaved = True

    @property
    def save_due(self) -> bool:
        overdue = time.monotonic() - self._saved_at >= 60 * self.args.save_every_minutes
        return self._kept or overdue or self._saved_step is None

    def save(self) -> None:
        if self._metrics and self._lock and (self._unsaved or self.step != self._saved_step):
            if not self._lock.held():
                self._owns_status = False
                raise RunError(f"{self.folder} was taken over by another launch while this one stood still")
            began = time.monotonic()
            self.shelf.earlier, self._shelved = self._shelved, dict(self.shelf.steps)
            weights = self._header | {"step": self.step, "model": checkpoints.weights_of(self._model)}
            state = {name: checkpoints.on_cpu(part.state_dict()) for name, part in self._state.items()}
            whole = weights | {"state": state, "shelf": self.shelf.state_dict(), "records": self._metrics.count}
            self._metrics.sync()
            previous = self.folder / "checkpoint.prev.pth" if self._checkpoint_is_good else None
            checkpoints.save(self.folder / "checkpoint.pth", whole, keep_old_as=previous)
            self._checkpoint_is_good = True
            self.shelf.publish(weights)
            if (seconds := time.monotonic() - began) > SLOW_SAVE_SECONDS:
                log.warning("saving took %.0f s; torchrun and SLURM allow 30 s after a stop signal", seconds)
            if began - self._drawn_at > CURVES_SECONDS:
                self._draw()
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._kept = self._unsaved = False

    def until_signal(self, items: Iterable[T]) -> Iterator[T]:
        """Cut long work short on a stop signal. Ask `signalled` afterwards, and if so drop the result."""
        self._put_on_record()
        for item in items:
            if self._signals.received:
                return
            self._sign_of_life()
            yield item

    def signalled(self) -> bool:
        """Whether any process has had a stop signal. Collective."""
        return self._agree(out_of_time=False)

    def must_stop(self) -> bool:
        """`signalled`, or out of time for this launch, which always makes at least one update. Collective."""
        self._put_on_record()
        self._sign_of_life()
        minutes = (time.monotonic() - self._began) / 60
        return self._agree(minutes >= (self.args.max_minutes or float("inf")) and self.step > self.step_at_launch)

    def finish(self, limit: str | None) -> None:
        """Save, and record why the loop ended: it reached `limit`, or was told to stop. Raises if by a signal."""
        state, reason = ("finished", limit) if limit or not self._stop else self._stop
        with self.world.main_first():  # a process that left early could get the saving one killed
            self.save()
            if self.world.is_main:
                self._write_status(state, str(reason))
                self._owns_status, self._ended = False, True
                self._draw()
        self.world.sum(torch.zeros(1))  # under srun the store lives in the first process, which must outlast the rest
        if state != "finished":
            log.info("%s at step %d (%s) and saved; the same command goes on", state, self.step, reason)
        elif self.step == self.step_at_launch:
            log.info("nothing to train: %s has finished (%s); raise its limits to go on", self.folder, reason)
        else:
            log.info("finished at step %d (%s) in %.1f min", self.step, reason, (time.monotonic() - self._began) / 60)
        if state == "interrupted":
            raise Interrupted(reason)

    def _agree(self, out_of_time: bool) -> bool:
        votes = [self._signals.received == name for name in signals.NAMES] + [out_of_time]
        *received, late = self.world.sum(torch.tensor(votes).int()).tolist()
        if any(received):
            self._stop = "interrupted", next(itertools.compress(signals.NAMES, received))
        elif late:
            self._stop = "paused", f"max_minutes {self.args.max_minutes:g}"
        return self._stop is not None

    def _sign_of_life(self) -> None:
        if self._owns_status and time.monotonic() - self._status_at > STATUS_SECONDS:
            with contextlib.suppress(OSError):  # not worth a run; a lasting fault shows at the next save
                self._write_status("running", "training")

    def _launch(self) -> dict[str, Any]:
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": self._launched_at,
            "processes": self.world.size,
            "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
        }

    def _write_status(self, state: str, reason: str) -> None:
        self._owns_status, self._status_at = True, time.monotonic()
        launch = self._launch()
        if state == "finished" and not self._on_record:  # it was an earlier launch that finished it
            launch = run_folder.status_of(self.folder).get("launch", launch)
        status = {"state": state, "step": self.step, "reason": reason, "launch": launch, "last_seen": _now()}
        if copy := os.environ.get("PENTATRAIN_STATUS_COPY"):  # for a wrapper, which does not know the run folder
            files.write_text(Path(copy), json.dumps(status | {"run_dir": str(self.folder)}))
        files.write_text(self.folder / "status.json", json.dumps(status, indent=1) + "\n")

    def draw(self, name: str, drawing: Callable[[Path], None]) -> None:
        try:
            drawing(self.folder / name)
        except Exception as error:  # a picture is never worth a run
            log.warning("%s could not be drawn: %s", name, error)

    def _draw(self) -> None:
        self._drawn_at, records, panels = time.monotonic(), self.folder / "metrics.jsonl", self._header["curves"]
        self.draw("curves.png", lambda path: metrics.draw_curves(metrics.read_records(records), panels, path))


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
