"""The models that a run keeps beside its checkpoint: bests and periodic ones.

They change only after the checkpoint that lists them is written, and what they replace waits in `.undo/` for as long
as the checkpoint before lists it. So after any crash, or a fall back to that checkpoint, they can be put right.
"""

import contextlib
import copy
import json
import string
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checks
from common.cli.errors import InputError
from common.logs import log
from common.storage import checkpoints, files

Weights = dict[str, Tensor]


class KeptCheckpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.undo = folder / ".undo"
        self.index = self.undo / "published.json"  # `steps`, as the files in the folder have it
        self.steps: dict[str, int] = {}  # file name -> the step whose weights it holds
        self.earlier: dict[str, int] = {}  # the same, as the checkpoint before had it
        self.bests: dict[str, float] = {}  # metric -> its best value
        self._checkpointed: dict[str, int] = {}  # `steps`, as the last checkpoint has it
        self._models: dict[str, dict[str, Any]] = {}  # for the files that the checkpoint's own weights do not give
        self._substituted: set[str] = set()  # the files that have held such other weights

    def retire_bests(self, step: int) -> None:
        """Give the best models so far a second name, `until-<step>-best.pth`, before new bests take their place."""
        for path in sorted(self.folder.glob("best*.pth")):
            if not (retired := path.with_name(f"until-{step}-{path.name}")).exists():
                files.link(path, retired)
        # A new best may be of the very step of the old one, and must be written all the same, with its new data.
        others = {name: kept for name, kept in self.steps.items() if not name.startswith("best")}
        files.write_text(self.index, json.dumps(others))

    def add(self, name: str, step: int, model: nn.Module, limit: int | None) -> None:
        """As `Run.save_as` says. The weights are copied, since the script may swap them back before the next save."""
        file_name = f"{name}{step}.pth" if name.endswith("-") else f"{name}.pth"
        self.steps[file_name] = step
        weights = checkpoints.weights_of(model)
        same = [other for other in self._models.values() if other["step"] == step and _equal(other["model"], weights)]
        if not same:
            same.append({"step": step, "model": copy.deepcopy(weights), "probe": checks.make_probe(model)})
        self._models[file_name] = same[0]
        if limit is not None:
            stem = name.rstrip(string.digits)
            series = [other for other in self.steps if other.removesuffix(".pth").rstrip(string.digits) == stem]
            series.sort(key=self.steps.__getitem__)
            for oldest in series[: max(0, len(series) - limit)]:
                del self.steps[oldest]

    def publish(self, model_file: dict[str, Any]) -> None:
        """Make the folder agree with the checkpoint just written or read, whose content without state is `model_file`.

        Only changes are acted on: a model that the user has deleted stays deleted, and one of theirs stays.
        """
        published = self._published(model_file["run_id"])
        self.undo.mkdir(exist_ok=True)
        for name in sorted(published.keys() | self.steps.keys()):
            path = self.folder / Path(name).name
            old_step = published.get(name)
            new_step = self.steps.get(name)
            if old_step == new_step:
                continue
            if old_step is None and path.exists() and _step_of(path, model_file["run_id"]) is None:
                log.info("%s is not this run's, and stays as %s", path, files.set_aside(path).name)
            if old_step is not None and path.exists() and not self._waiting(name, old_step).exists():
                files.link(path, self._waiting(name, old_step))
            if new_step is None:
                path.unlink(missing_ok=True)
            elif new_step == model_file["step"] or name in self._models:
                self._write(name, model_file)
            elif self._waiting(name, new_step).exists():
                files.link(self._waiting(name, new_step), path)
        if published != self.steps:
            files.write_text(self.index, json.dumps(self.steps))
        needed = {self._waiting(name, step) for name, step in self.earlier.items() if self.steps.get(name) != step}
        for path in set(self.undo.glob("*.pth")) - needed:
            path.unlink()

    def _write(self, name: str, model_file: dict[str, Any]) -> None:
        checkpoints.save(self.folder / Path(name).name, model_file | self._models.get(name, {}))

    def _published(self, run_id: str) -> dict[str, int]:
        """What the folder held after the last `publish`. Without the index, the files themselves tell."""
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return dict(json.loads(self.index.read_bytes()).items())
        steps = {name: _step_of(self.folder / Path(name).name, run_id) for name in self.steps | self.earlier}
        return {name: step for name, step in steps.items() if step is not None}

    def mend(self, model_file: dict[str, Any]) -> None:
        """Write again the kept models that are cut off, where the checkpoint or another file has their weights."""
        for name, step in self.steps.items():
            path = self.folder / Path(name).name
            if not path.exists() or zipfile.is_zipfile(path):
                continue
            twins = [
                self.folder / Path(other).name
                for other, other_step in self.steps.items()
                if other_step == step and self._substituted.isdisjoint((name, other))
            ]
            if step == model_file["step"]:
                self._write(name, model_file)
            elif twin := next(filter(zipfile.is_zipfile, twins), None):
                files.link(twin, path)
            else:
                log.warning("%s is damaged and cannot be used; no other file has the weights of step %d", path, step)
                continue
            log.info("%s was damaged, and is written again", path)

    def _waiting(self, name: str, step: int) -> Path:
        return self.undo / f"{step}-{Path(name).name}"

    def state_dict(self, step: int, trained: Weights) -> dict[str, Any]:
        """For a new checkpoint of this step, which holds the weights `trained`."""
        for name, kept in list(self._models.items()):
            if kept["step"] == step:
                is_needed = not _equal(kept["model"], trained)
            else:  # it was kept after the last save, and an update has come between
                is_needed = self._checkpointed.get(name) != kept["step"]
            if name not in self.steps or not is_needed:
                del self._models[name]
        self.earlier = self._checkpointed
        self._checkpointed = dict(self.steps)
        self._substituted = (self._substituted | self._models.keys()) & self.steps.keys()
        lists = {"steps": self._checkpointed, "earlier": self.earlier, "bests": self.bests}
        return lists | {"models": self._models, "substituted": sorted(self._substituted)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = dict(state["steps"])
        self._checkpointed = dict(state["steps"])
        self.earlier = dict(state["earlier"])
        self.bests = dict(state["bests"])
        self._models = dict(state.get("models", {}))
        self._substituted = set(state.get("substituted", ()))


def _equal(weights: Weights, others: Weights) -> bool:
    return weights.keys() == others.keys() and all(torch.equal(weights[name], others[name]) for name in weights)


def _step_of(path: Path, run_id: str) -> int | None:
    """None unless the file is a sound model of this run."""
    with contextlib.suppress(InputError):
        content = checkpoints.load(path)
        return content["step"] if content.get("run_id") == run_id else None
    return None
