"""A run: one launch at a time, resuming, saving, and stopping in time. Only the first process writes.

with Run(args, world, __file__, task) as run:
    run.check(digests)                   # refuses to resume another experiment
    run.start(state, metadata, CURVES)   # restores the state
    while True:
        if run.needs_validation(due):
            with run.validation():
                ...                      # run.record, run.improves, run.save_as
        if run.must_stop(limit):
            break
        run.save_if_due()
        ...                              # one update
    run.finish()
"""

import contextlib
import itertools
import math
import shlex
import time
import uuid
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from common import checks, logs
from common.cli import config, errors, signals
from common.cli.errors import InputError, Interrupted, RunError
from common.cli.roles import Role
from common.data import cache
from common.distributed import World
from common.evaluation import CutShort, Metric
from common.logs import log
from common.storage import checkpoints, code, experiment, files, migration, records, run_folder
from common.storage.kept import KeptCheckpoints
from common.storage.lock import Lock
from common.storage.state import Saver, TrainState
from common.storage.stored import Checkpoint

CURVES_SECONDS = 120
SLOW_SAVE_SECONDS = 20
NEVER = -1  # as `validated_step`: a validation is due at once
RESUME_KEYS = "state", "shelf", "records", "validated_step"  # what a checkpoint holds beyond a kept model


class Run:
    def __init__(
        self, args: Namespace, world: World, script: str, task: str, foreign: Callable[[Any], bool] | None = None
    ) -> None:
        """`foreign` knows a checkpoint of the original system's, which then counts as none."""
        self.args = args
        self.world = world
        self.script = Path(script)
        self.folder = run_folder.path_of(args, script)
        self.kept = KeptCheckpoints(self.folder)
        self.saved: Checkpoint | None = None  # the checkpoint to resume, until `start`
        self.scored_anew = False  # a forced resume changed the validation, so patience must start anew
        self._foreign = foreign
        self._source = code.read_source(self.script, task) if world.is_main else {}
        self._header: dict[str, Any] = {"task": task}
        self._status = run_folder.Status(self.folder, world.size)
        self._state: TrainState | None = None
        self._lock: Lock | None = None
        self._records: records.Records | None = None
        self._began = self._saved_at = self._drawn_at = time.monotonic()
        self._same_experiment = True
        self._unsaved = self._save_asked = self._on_record = self._ended = False
        self._stop: tuple[str, str] | None = None  # the state and the reason for status.json

    @property
    def step(self) -> int:
        """The updates made so far."""
        return self._state.step if self._state else self.step_at_launch

    def __enter__(self) -> "Run":
        self._signals = signals.StopSignals()
        self.step_at_launch = 0
        try:
            content = self.world.on_main(self._open)
            self._header |= self.world.on_main(lambda: experiment.identity_of(self.script, self._source))
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        self.first_format = content["first_format"] if content else checkpoints.FORMAT_VERSION
        if content:
            self.saved = Checkpoint(self.folder, content, resumed=True)
            self.step_at_launch = content["step"]
            self.kept.load_state_dict(content["shelf"])
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        self._signals.defer()
        error = None if raised is None else self.world.root_cause(raised)
        # Until it trains, a resumed launch leaves the status alone, unless it breaks down, as on a full disk.
        expected = isinstance(error, Interrupted | InputError) or self._ended
        broke_down = not expected and self._lock and self._lock.held()
        with contextlib.suppress(OSError):  # the disk may be what failed
            if isinstance(error, Interrupted) and self._status.owned:
                self._status.write("interrupted", self.step, str(error))
            elif error is not None and (self._status.owned or broke_down):
                self._status.write("failed", self.step, errors.describe(error))
        if self._records:
            self._records.close()
        if self._lock:
            self._lock.release()
        self._signals.restore()
        if error is not None and error is not raised:
            raise error from None

    def _open(self) -> dict[str, Any] | None:
        self._lock = run_folder.take(self.folder, self.args.resume == "restart", self.args.paths_read)
        logs.to_file(self.folder / "train.log")
        content, self._checkpoint_is_good = run_folder.last_checkpoint(self.folder, self._header["task"], self._foreign)
        if not content:
            self._status.write("running", 0, "preparing")
        return content

    # Before the loop ------------------------------------------------------------------------------------------------

    def include(self, path: Path) -> None:
        """Keep a further file of the user's code in `source/`."""
        if self.world.is_main:
            self._source[f"user/{path.name}"] = code.CodeFile.read(path)

    def check(self, digests: dict[str, str | None], scored: Collection[str] = ()) -> None:
        """Refuse to resume another experiment. `digests` has one for each input; see `experiment.differences`.

        `scored` names the inputs on which validation scores depend; flags say so by their role.
        """
        settings = config.settings_of(self.args)
        digests = digests | self.world.on_main(lambda: cache.digests_of_new_flags(self.args))
        may_change = sorted(settings.keys() - config.settings_of(self.args, Role.CHECKED).keys())
        self._header |= {"config": settings, "data": digests, "may_change": may_change}
        if not self.saved:
            return
        differences = experiment.differences(self.saved.content, self._header, may_change)
        changes = "; ".join(differences.values())
        if changes and self.args.resume != "force":
            raise InputError(
                f"{self.folder} holds a different experiment: {changes}. Use another --run_dir, "
                "--resume force to go on all the same, or --resume restart to move it aside"
            )
        if changes:
            log.warning("resuming by force: %s", changes)
        self._same_experiment = not changes
        self.scored_anew = not differences.keys().isdisjoint({*scored, *config.settings_of(self.args, Role.SCORED)})
        earlier_digests = self.saved.content["data"]
        self._header["data"] = {name: digest or earlier_digests.get(name) for name, digest in digests.items()}

    def start(
        self,
        state: TrainState,
        metadata: dict[str, Any],
        curves: Sequence[Sequence[str]],
        validate_first: bool = False,
        **extras: Any,
    ) -> None:
        """Restore every field of `state`, and each of `extras` by `load_state_dict`, and save them from now on.

        `metadata` goes into every .pth: what the model needs to predict. `curves` groups the keys of the records into
        panels; a key may hold a `*`. With `validate_first`, a new run validates before its first update.
        """
        self._state = state
        self._saver = Saver(state, extras)
        trained = sum(param.numel() for param in state.model.parameters() if param.requires_grad)
        log.info("%s parameters to train, %d processes on %s", f"{trained:,}", self.world.size, self.world.device.type)
        self._header |= metadata | {"curves": [list(panel) for panel in curves], "first_format": self.first_format}
        self._header["run_id"] = self.saved.content["run_id"] if self.saved else uuid.uuid4().hex[:12]
        self.validated_step = NEVER if validate_first else state.step
        self._saved_step: int | None = None
        if self.saved:
            self._restore(state, self.saved)
        for module in self._saver.modules().values():  # replicas start equal, however their weights were drawn
            self.world.broadcast(module.state_dict().values())

        self._signals.defer()
        if self.world.is_main:
            self._open_records()
        if self.scored_anew:
            self.kept.bests.clear()
            self.validated_step = NEVER
        self.saved = None

    def _restore(self, state: TrainState, saved: Checkpoint) -> None:
        checkpoints.load_weights(state.model, saved.weights, self.folder)
        state.step = self._saved_step = saved.content["step"]
        is_older = saved.content["format_version"] < 3
        try:
            if is_older:
                migration.to_format_3(saved.content, self._saver)
            self._saver.load_state_dict(saved.content["state"], self._same_experiment and not is_older)
        except (KeyError, ValueError) as error:
            raise InputError(f"{self.folder}: cannot resume its training state ({error}); try --init_from") from error
        self.validated_step = saved.content["validated_step"]
        log.info("resuming %s at step %d", self.folder, self.step)

    def _open_records(self) -> None:
        """Roll the records and the kept models back to the checkpoint."""
        if not self.saved:
            self._put_on_record()
        known = self.saved.content["records"] if self.saved else 0
        self._records = records.Records(self.folder, self.args, self._header["run_id"], self.step, known)
        if self.saved:
            model_file = {key: value for key, value in self.saved.content.items() if key not in RESUME_KEYS}
            self.kept.publish(model_file)
            self.kept.mend(model_file)
        if self.scored_anew:
            self.kept.retire_bests(self.step)
            log.info("the validation has changed, so bests start anew; the old are until-%d-best*.pth", self.step)

    def _put_on_record(self) -> None:
        """Write this launch's settings, code and versions, once it has work to do. A finished run keeps its own."""
        if self._on_record or not self.world.is_main:
            return
        self._on_record = True
        self._status.write("running", self.step, "training")
        self._write_config()
        code.write_source(self._source, self.folder / "source", self.step)
        command = shlex.join([self.script.name, *self.args.argv])
        launch = {"step": self.step, "command": command, "threads": torch.get_num_threads()}
        experiment.add_launch(self.folder / "source", launch | self._status.launch)

    def _write_config(self) -> None:
        """With this file as --config, a launch goes on with this run."""
        settings = self._header["config"] | {"run_dir": str(self.folder), "resume": "auto"}
        files.write_text(self.folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    # Checks of an edit, at the start and at each validation. All are collective. --------------------------------------

    def check_fast_path(self, flag: str, loss: Callable[[], Mapping[str, Tensor]], applies: bool = True) -> None:
        """Compare `loss` with the switch `flag` on and off. If they differ before any update, turn it off.

        Unless the fast path `applies` to the model as it now is, it has given way by itself, which is put on record.
        """
        if not (self._state and getattr(self.args, flag)):
            return
        gap = max(self.world.gather(checks.fast_path_gap(self._state.model, flag, loss) if applies else 0.0))
        if gap and self.step > self.step_at_launch:
            self._fail(
                f"with --{flag}, the loss or its gradient now differs from the plain code's (by {gap:.2g}), so the "
                f"last updates did not do what the script says. Train again with --{flag} false"
            )
        if gap or not applies:
            log.info("--%s does not compute what the edited code says, so this run takes the plain path", flag)
            setattr(self.args, flag, False)
            self._header["config"][flag] = False
            if self._on_record:
                self._write_config()

    def check_decoding(self, forced: Callable[[], Tensor], stepwise: Callable[[], Tensor]) -> None:
        """Stop unless teacher forcing and step-by-step decoding give the same logits."""
        if self._state and self.args.self_check:
            with checks.exactly(self._state.model), torch.no_grad():
                gap = max(self.world.gather(checks.gap(stepwise(), forced())))
            if gap:
                self._fail(checks.DECODING_DIFFERS.format(gap=gap))

    def _check_replicas(self) -> None:
        modules = nn.ModuleDict(self._saver.modules())
        if self.args.self_check and (names := checks.drifted_weights(modules, self.world)):
            raise RunError(
                f"the processes' weights have drifted apart, in {len(names)} tensors such as {names[0]}. After "
                "`gradients.all_reduce`, something changes weights or gradients by one process's own data or random "
                "numbers; draw those from `keyed_rng`. If they are meant to differ, give --self_check false"
            )

    def _fail(self, message: str) -> None:
        with self.world.main_first():
            if self.step > self.step_at_launch:
                self.save()
        raise RunError(message)

    # In the loop ----------------------------------------------------------------------------------------------------

    def needs_validation(self, due: object) -> bool:
        """Whether one is due, or owed from before, and this step has not had it."""
        return self.validated_step == NEVER or (bool(due) and self.validated_step != self.step)

    @contextlib.contextmanager
    def validation(self) -> Iterator[None]:
        """If a signal cuts the block short, the next launch validates again."""
        self._check_replicas()
        with self.interruptible():
            yield
            self.validated_step = self.step
            self._unsaved = True

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """A stop signal ends this block within its `map_batches`, and the run then counts as interrupted."""
        self._put_on_record()
        self.world.stop_requested = self._stop_requested
        try:
            yield
        except CutShort:
            self._agree_to_stop(out_of_time=False)
        finally:
            self.world.stop_requested = World.stop_requested

    def _stop_requested(self) -> bool:
        self._status.show_life(self.step)
        return self._signals.received is not None

    def record(self, kind: str, values: dict[str, Any], logged: bool = True) -> None:
        """Add a line to metrics.jsonl, and unless told otherwise to the log."""
        self._put_on_record()
        self._unsaved = True
        if logged:
            log.info("%s %s", kind, logs.describe({"step": self.step} | values))
        if self._records and self._state:
            self._records.add({"step": self.step, "kind": kind} | values, self._state.model)

    def improves(self, metric: Metric, value: float) -> bool:
        """Note a metric's value, and say whether it is strictly the best so far."""
        best = self.kept.bests.get(metric.name)
        if not math.isfinite(value) or (best is not None and metric.gain(value) <= metric.gain(best)):
            return False
        self.kept.bests[metric.name] = value
        return True

    def save_as(self, name: str, model: nn.Module, limit: int | None = None) -> None:
        """Keep the weights that `model` has now as `<name>.pth`. It may be the model in training, or an average.

        A name that ends in `-` gets the step appended. Of those that differ only in that number, `limit` stay.
        """
        if self._state and model.state_dict().keys() != self._state.model.state_dict().keys():
            raise RunError(f"{name}.pth could not be loaded: keep a copy of the model, as `averaged_model.module`")
        if self.world.is_main:
            self.kept.add(name, self.step, model, limit)
        self._save_asked = self._unsaved = True
        if self._ended:
            self.save()

    def must_stop(self, limit: str | None) -> bool:
        """Whether the loop ends: by the `limit` that it has reached, a signal, or `--max_minutes`. Collective."""
        if self._stop:
            return True
        if limit:
            self._stop = "finished", limit
            return True
        self._put_on_record()
        self._status.show_life(self.step)
        late = time.monotonic() - self._began >= 60 * (self.args.max_minutes or math.inf)
        self._agree_to_stop(out_of_time=late and self.step > self.step_at_launch)  # a launch makes at least one update
        return self._stop is not None

    def _agree_to_stop(self, out_of_time: bool) -> None:
        votes = [self._signals.received == name for name in signals.NAMES] + [out_of_time]
        *received, late = self.world.sum(torch.tensor(votes).int()).tolist()
        if any(received):
            self._stop = "interrupted", next(itertools.compress(signals.NAMES, received))
        elif late:
            self._stop = "paused", f"max_minutes {self.args.max_minutes:g}"

    def save_if_due(self) -> None:
        """Call this before each update."""
        overdue = time.monotonic() - self._saved_at >= 60 * self.args.save_every_minutes
        if overdue or self._save_asked or self._saved_step is None:
            self.save()

    def save(self) -> None:
        if self._records and self._lock and self._state and (self._unsaved or self.step != self._saved_step):
            if not self._lock.held():
                self._status.owned = False
                raise RunError(f"{self.folder} was taken over by another launch while this one stood still")
            self._write_checkpoint(self._state.model, self._records)
        self._saved_step = self.step
        self._saved_at = time.monotonic()
        self._save_asked = self._unsaved = False

    def _write_checkpoint(self, model: nn.Module, metric_records: records.Records) -> None:
        began = time.monotonic()
        weights = checkpoints.weights_of(model)
        model_file = self._header | {"step": self.step, "model": weights, "probe": checks.make_probe(model)}
        checkpoint = model_file | {
            "state": self._saver.state_dict(),
            "shelf": self.kept.state_dict(self.step, weights),
            "records": metric_records.count,
            "validated_step": self.validated_step,
        }
        metric_records.sync()
        previous = self.folder / "checkpoint.prev.pth" if self._checkpoint_is_good else None
        checkpoints.save(self.folder / "checkpoint.pth", checkpoint, keep_old_as=previous)
        self._checkpoint_is_good = True
        self.kept.publish(model_file)
        if (seconds := time.monotonic() - began) > SLOW_SAVE_SECONDS:
            log.warning("saving took %.0f s; by default, torchrun and SLURM allow 30 s after SIGTERM", seconds)
        if began - self._drawn_at > CURVES_SECONDS:
            self._draw_curves()

    def draw(self, name: str, drawing: Callable[[Path], None]) -> None:
        """Have `drawing` write a picture into the run folder."""
        try:
            drawing(self.folder / name)
        except Exception as error:  # a picture is never worth a run
            log.warning("%s could not be drawn: %s", name, error)

    def _draw_curves(self) -> None:
        self._drawn_at = time.monotonic()
        self.draw("curves.png", lambda path: records.draw_curves(self._header["curves"], path, self.args.log_axis))

    # After the loop -------------------------------------------------------------------------------------------------

    @property
    def finished(self) -> bool:
        """Whether the run has reached a limit, and nothing was cut short."""
        return self._stop is not None and self._stop[0] == "finished"

    def finish(self) -> None:
        """Save, and record why the loop ended. Raises Interrupted if that was a signal."""
        state, reason = self._stop or ("finished", "the loop has ended")
        self.save()
        if self.world.is_main:
            self._status.write(state, self.step, reason, by_this_launch=self._on_record or state != "finished")
            self._status.owned = False
            self._ended = True
            self._draw_curves()
        self.world.sum(torch.zeros(1))  # a process that left early could get the saving one killed
        if state != "finished":
            log.info("%s at step %d (%s) and saved; the same command goes on", state, self.step, reason)
        elif self.step == self.step_at_launch:
            log.info("nothing to train: %s has finished (%s); raise its limits to go on", self.folder, reason)
        else:
            log.info("finished at step %d (%s) in %.1f min", self.step, reason, (time.monotonic() - self._began) / 60)
        if state == "interrupted":
            raise Interrupted(reason, is_saved=True)
