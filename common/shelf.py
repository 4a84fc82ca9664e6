"""The models that a run keeps beside its checkpoint: bests and periodic ones.

Weights are written once, as `.weights/<step>.pth`; the names that users see are hard links to those files. Each
checkpoint records which name meant which step, so after any crash, or a fall back to the checkpoint before, the
names can be put back exactly.
"""

import math
from pathlib import Path
from typing import Any

from common import files


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.store = folder / ".weights"
        self.steps: dict[str, int] = {}  # file name -> the step whose weights it holds
        self.bests: dict[str, float] = {}  # metric -> its best value
        self.earlier: list[int] = []  # the steps that the checkpoint before needs

    def improves(self, metric: str, value: float, higher_is_better: bool) -> bool:
        """Note a metric's value, and say whether it is strictly the best so far."""
        sign = 1 if higher_is_better else -1
        if not math.isfinite(value) or sign * value <= sign * self.bests.get(metric, -sign * math.inf):
            return False
        self.bests[metric] = value
        return True

    def put(self, name: str, step: int, limit: int | None = None) -> None:
        """Keep `step` as `<name>.pth`. A name ending in `-` gets the step appended; the newest `limit` of it stay."""
        self.steps[f"{name}{step if name.endswith('-') else ''}.pth"] = step
        if limit is not None:
            ring = sorted((each for each in self.steps if each.startswith(name)), key=self.steps.__getitem__)
            for each in ring[: max(0, len(ring) - limit)]:
                del self.steps[each]

    def path_of(self, step: int) -> Path:
        return self.store / f"{step}.pth"

    def publish(self) -> None:
        """Make the folder agree with the checkpoint that was just written or read."""
        # Only names on this list are ever removed, never a model that the user put here.
        listed = self.store / "names"
        for name in set(listed.read_text(encoding="utf-8").splitlines() if listed.exists() else ()) - set(self.steps):
            (self.folder / Path(name).name).unlink(missing_ok=True)
        self.store.mkdir(exist_ok=True)
        files.write_text(listed, "".join(f"{name}\n" for name in self.steps))
        for name, step in self.steps.items():
            if self.path_of(step).exists():
                files.link(self.path_of(step), self.folder / name)
        needed = {self.path_of(step) for step in (*self.steps.values(), *self.earlier)}
        for path in set(self.store.glob("*.pth")) - needed:
            path.unlink()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": dict(self.steps), "bests": dict(self.bests), "earlier": list(self.earlier)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.bests, self.earlier = dict(state["steps"]), dict(state["bests"]), list(state["earlier"])
