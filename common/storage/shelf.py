"""The models that a run keeps beside its checkpoint: bests and periodic ones.

They change only after the checkpoint that lists them is written, and what they replace waits in `.undo/` for as long
as the checkpoint before lists it. So after any crash, or a fall back to that checkpoint, they can be put right.
"""

import contextlib
import json
import math
import string
import zipfile
from pathlib import Path
from typing import Any

from common.cli.errors import InputError
from common.logs import log
from common.storage import checkpoints, files
from common.storage.metrics import Metric


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder, self.undo = folder, folder / ".undo"
        self.index = self.undo / "published.json"  # `steps`, as the files in the folder have it
        self.steps: dict[str, int] = {}  # file name -> the step whose weights it holds
        self.earlier: dict[str, int] = {}  # the same, as the checkpoint before had it
        self.bests: dict[str, float] = {}  # metric -> its best value

    def improves(self, metric: Metric, value: float) -> bool:
        """Note a metric's value, and say whether it is strictly the best so far."""
        best = self.bests.get(metric.name)
        if not math.isfinite(value) or (best is not None and metric.gain(value) <= metric.gain(best)):
            return False
        self.bests[metric.name] = value
        return True

    def retire_bests(self, step: int) -> None:
        """Give the best models so far a second name, `until-<step>-best.pth`, before new bests take their place."""
        for path in sorted(self.folder.glob("best*.pth")):
            if not (retired := path.with_name(f"until-{step}-{path.name}")).exists():
                files.link(path, retired)
        # A new best may be of the very step of the old one, and must be written all the same, with its new data.
        others = {name: kept for name, kept in self.steps.items() if not name.startswith("best")}
        files.write_text(self.index, json.dumps(others))

    def put(self, name: str, step: int, limit: int | None = None) -> None:
        """Keep `step` as `<name>.pth`. A name ending in `-` gets the step appended.

        Of the names that differ only in their final number, the newest `limit` stay.
        """
        self.steps[f"{name}{step if name.endswith('-') else ''}.pth"] = step
        if limit is not None:
            stem = name.rstrip(string.digits)
            ring = sorted((each for each in self.steps if each.startswith(stem)), key=self.steps.__getitem__)
            for each in ring[: max(0, len(ring) - limit)]:
                del self.steps[each]

    def publish(self, weights: dict[str, Any]) -> None:
        """Make the folder agree with the checkpoint just written or read, whose content without state is `weights`.

        Only changes are acted on: a model that the user has deleted stays deleted, and one of theirs stays.
        """
        published = self._published(weights["run_id"])
        self.undo.mkdir(exist_ok=True)
        for name in sorted(published.keys() | self.steps.keys()):
            path, old, new = self.folder / Path(name).name, published.get(name), self.steps.get(name)
            if old == new:
                continue
            if old is None and path.exists() and _step_of(path, weights["run_id"]) is None:
                log.info("%s is not this run's, and stays as %s", path, files.set_aside(path).name)
            if old is not None and path.exists() and not self._waiting(name, old).exists():
                files.link(path, self._waiting(name, old))
            if new is None:
                path.unlink(missing_ok=True)
            elif new == weights["step"]:
                checkpoints.save(path, weights)
            elif self._waiting(name, new).exists():
                files.link(self._waiting(name, new), path)
        if published != self.steps:
            files.write_text(self.index, json.dumps(self.steps))
        needed = {self._waiting(name, step) for name, step in self.earlier.items() if self.steps.get(name) != step}
        for path in set(self.undo.glob("*.pth")) - needed:
            path.unlink()

    def _published(self, run_id: str) -> dict[str, int]:
        """What the folder held after the last `publish`. Without the index, the files themselves tell."""
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return dict(json.loads(self.index.read_bytes()).items())
        steps = {name: _step_of(self.folder / Path(name).name, run_id) for name in self.steps | self.earlier}
        return {name: step for name, step in steps.items() if step is not None}

    def mend(self, weights: dict[str, Any]) -> None:
        """Write again the kept models that are cut off, where the checkpoint has their weights."""
        for name, step in self.steps.items():
            path = self.folder / Path(name).name
            if not path.exists() or zipfile.is_zipfile(path):
                continue
            twins = (self.folder / Path(other).name for other, its_step in self.steps.items() if its_step == step)
            if step == weights["step"]:
                checkpoints.save(path, weights)
            elif twin := next(filter(zipfile.is_zipfile, twins), None):
                files.link(twin, path)
            else:
                log.warning("%s is damaged and cannot be used; no other file has the weights of step %d", path, step)
                continue
            log.info("%s was damaged, and is written again", path)

    def _waiting(self, name: str, step: int) -> Path:
        return self.undo / f"{step}-{Path(name).name}"

    def state_dict(self) -> dict[str, Any]:
        return {"steps": dict(self.steps), "earlier": dict(self.earlier), "bests": dict(self.bests)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.earlier, self.bests = dict(state["steps"]), dict(state["earlier"]), dict(state["bests"])


def _step_of(path: Path, run_id: str) -> int | None:
    """None unless the file is a sound model of this run."""
    with contextlib.suppress(InputError):
        content = checkpoints.load(path)
        return content["step"] if content.get("run_id") == run_id else None
    return None
