"""A panel for each metric. A row of the table is a line: the mean of its runs, in a band of one standard deviation."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.compare.runs import Result, Row
from common.storage import files, records

LINE_STYLES = "-", "--", ":"


def curves_of(runs: Sequence[Result], key: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps (T,) that all runs with this key have reached, and each one's values there, (runs, T)."""
    curves = [curve for curve in (records.curve(run.records, key) for run in runs) if curve[0]]
    if not curves:
        return np.zeros(0), np.zeros((1, 0))
    first = max(steps[0] for steps, _ in curves)
    last = min(steps[-1] for steps, _ in curves)
    shared = np.array(sorted({step for steps, _ in curves for step in steps if first <= step <= last}))
    return shared, np.stack([np.interp(shared, steps, values) for steps, values in curves])


def draw(rows: Sequence[Row], keys: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    width = min(3, len(keys))
    height = math.ceil(len(keys) / width)
    figure = Figure(figsize=(max(6, 4 * width), 3 * height + 0.25 * len(rows)), layout="constrained")
    lines = {}
    for place, key in enumerate(keys, 1):
        axes = figure.add_subplot(height, width, place, xlabel="step")
        axes.set_title(key, parse_math=False)
        axes.grid(alpha=0.3)
        for index, row in enumerate(rows):
            steps, values = curves_of(row.runs, key)
            mean = values.mean(0)
            color = f"C{index % 10}"
            style: dict[str, Any] = {
                "linestyle": LINE_STYLES[index // 10 % 3],
                "marker": "." if len(steps) < 40 else "",
            }
            label = ", ".join(f"{name} {value}" for name, value in row.settings.items()) or str(row.runs[0].folder)
            (lines[f"{index + 1}: {label[: 40 * width]}"],) = axes.plot(steps, mean, color=color, linewidth=1, **style)
            if len(values) > 1:
                spread = values.std(0, ddof=1)
                axes.fill_between(steps, mean - spread, mean + spread, color=color, alpha=0.2, linewidth=0)
    legend = figure.legend(lines.values(), lines.keys(), loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    files.make_folder(path.parent)
    with files.atomic(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=100)
