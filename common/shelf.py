"""The models that a run keeps beside its checkpoint: bests and periodic ones.

They change only after the checkpoint that lists them is written, and what they replace waits in `.undo/` for as long
as the checkpoint before lists it. So after any crash, or a fall back to that checkpoint, they can be put right.
"""

import json
import math
import string
from pathlib import Path
from typing import Any

from common import checkpoints, files


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder, self.undo = folder, folder / ".undo"
        self.steps: dict[str, int] = {}  # file name -> the step whose weights it holds
        self.earlier: dict[str, int] = {}  # the same, as the checkpoint before had it
        self.bests: dict[str, float] = {}  # metric -> its best value

    def improves(self, metric: str, value: float, higher_is_better: bool) -> bool:
        """Note a metric's value, and say whether it is strictly the best so far."""
        sign = 1 if higher_is_better else -1
        if not math.isfinite(value) or sign * value <= sign * self.bests.get(metric, -sign * math.inf):
            return False
        self.bests[metric] = value
        return True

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
        index = self.undo / "published.json"
        published: dict[str, int] = json.loads(index.read_bytes()) if index.exists() else {}
        self.undo.mkdir(exist_ok=True)
        for name in sorted(published.keys() | self.steps.keys()):
            path, old, new = self.folder / Path(name).name, published.get(name), self.steps.get(name)
            if old == new:
                continue
            if old is not None and path.exists() and not self._waiting(name, old).exists():
                files.link(path, self._waiting(name, old))
            if new is None:
                path.unlink(missing_ok=True)
            elif new == weights["step"]:
                checkpoints.save(path, weights)
            elif self._waiting(name, new).exists():
                files.link(self._waiting(name, new), path)
        if published != self.steps:
            files.write_text(index, json.dumps(self.steps))
        needed = {self._waiting(name, step) for name, step in self.earlier.items() if self.steps.get(name) != step}
        for path in set(self.undo.glob("*.pth")) - needed:
            path.unlink()

    def _waiting(self, name: str, step: int) -> Path:
        return self.undo / f"{step}-{Path(name).name}"

    def state_dict(self) -> dict[str, Any]:
        return {"steps": dict(self.steps), "earlier": dict(self.earlier), "bests": dict(self.bests)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.earlier, self.bests = dict(state["steps"]), dict(state["earlier"]), dict(state["bests"])
