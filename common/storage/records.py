"""A run's metric records: metrics.jsonl, curves.png and, on request, TensorBoard and Weights & Biases."""

import contextlib
import fnmatch
import json
import math
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from common.cli import config
from common.cli.errors import InputError, require
from common.storage import files, paths


def read_records(path: Path) -> list[dict[str, Any]]:
    """The records in a metrics.jsonl, less a last line that a crash tore."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [_record(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]


def _record(line: bytes, place: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict) and {"step", "kind"} <= record.keys():
            return record
    raise InputError(f"{place}: is not a record, which is a JSON object with step and kind")


def curve(records: Sequence[dict[str, Any]], key: str) -> tuple[list[int], list[float]]:
    """The steps at which the key has a number, and those numbers."""
    having = [record for record in records if isinstance(record.get(key), int | float)]
    return [record["step"] for record in having], [record[key] for record in having]


def validation_at(records: Sequence[dict[str, Any]], step: int) -> dict[str, Any]:
    """The last validation record of that step; empty if it has none."""
    return next((record for record in reversed(records) if (record["kind"], record["step"]) == ("valid", step)), {})


def as_json(values: dict[str, Any]) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    lost = {name: None for name, value in values.items() if isinstance(value, float) and not math.isfinite(value)}
    return json.dumps(values | lost)


class Records:
    """The open records of a run."""

    def __init__(self, folder: Path, args: Namespace, run_id: str, step: int, kept_records: int) -> None:
        """Open the records, rolled back to the `kept_records` that the checkpoint at `step` knew."""
        self.path = folder / "metrics.jsonl"
        lines = self.path.read_bytes().split(b"\n")[:-1][:kept_records] if self.path.exists() else []
        with files.atomic(self.path) as partial:
            partial.write_bytes(b"".join(line + b"\n" for line in lines))
        self.count = len(lines)
        self._watch = args.wandb_watch
        self._board = self._wandb = None
        if args.tensorboard:
            require("tensorboard", "tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
        if args.wandb or args.wandb_watch:
            self._wandb = require("wandb", "wandb").init(
                project=os.environ.get("WANDB_PROJECT", "pentatrain"),
                name=folder.name,
                id=run_id,
                resume="allow",
                dir=folder,
                config=paths.hidden(config.settings_of(args)),
                allow_val_change=True,
            )
            self._wandb.define_metric("*", step_metric="step")  # its own counter cannot roll back

    def add(self, record: dict[str, Any], model: nn.Module) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(as_json(record) + "\n")
        self.count += 1
        numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
        if self._board:
            for name in numbers.keys() - {"step"}:
                self._board.add_scalar(name, numbers[name], record["step"])
        if self._wandb:
            self._wandb.log(numbers | (_histograms(model) if self._watch else {}))

    def sync(self) -> None:
        """Make the records as durable as the checkpoint that is about to count them."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()


def _histograms(model: nn.Module) -> dict[str, Any]:
    histogram = require("wandb", "wandb").Histogram
    return {
        f"{kind}/{name}": histogram(tensor.detach().flatten().cpu().double().numpy())
        for name, param in model.named_parameters()
        for kind, tensor in (("weights", param), ("gradients", param.grad))
        if tensor is not None and tensor.isfinite().all()
    }


def plotted_keys(panel: Sequence[str], records: Sequence[dict[str, Any]]) -> list[str]:
    """The keys that have numbers, and that one of the panel's names or patterns matches."""
    keys = dict.fromkeys(key for record in records for key in record if isinstance(record[key], int | float))
    return list(dict.fromkeys(key for pattern in panel for key in keys if fnmatch.fnmatchcase(key, pattern)))


def draw_curves(panels: Sequence[Sequence[str]], path: Path, log_axis: bool = False) -> None:
    """From the metrics.jsonl beside `path`: one panel for each group of keys, against the step."""
    from matplotlib.figure import Figure  # slow to import, and only training needs it

    records = read_records(path.with_name("metrics.jsonl"))
    drawn = [keys for panel in panels if (keys := plotted_keys(panel, records))]
    if not drawn:
        return
    figure = Figure(figsize=(4 * len(drawn), 3.6), layout="constrained")
    for axes, keys in zip(figure.subplots(1, len(drawn), squeeze=False)[0], drawn, strict=True):
        for key in keys:
            steps, values = curve(records, key)
            axes.plot(steps, values, marker="." if len(steps) < 40 else "", label=key)
        axes.set_xlabel("step")
        if log_axis:
            axes.set_xscale("log", nonpositive="mask")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize="small", frameon=False, columnspacing=1)
    with files.atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
