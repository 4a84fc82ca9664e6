"""Scatter plots, as PNG and as a self-contained page, and the picture of accuracy by class over time."""

import html
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.storage import files
from common.storage.records import read_records
from tasks.seq2seq import classes

GREY = "#999999"
MOST_LABELLED = 300
MOST_IN_LEGEND = 60
MOST_CLASS_TICKS = 50
MOST_PANELS = 12


class Point(NamedTuple):
    x: float
    y: float
    label: str
    detail: str
    group: str | None  # None is grey


def _figure(**options: Any) -> Any:
    from matplotlib.figure import Figure  # slow to import

    return Figure(layout="constrained", **options)


def _colours(points: Sequence[Point]) -> dict[str | None, str]:
    """A hue for each group, in the order in which they appear."""
    from matplotlib import colors

    groups = list(dict.fromkeys(point.group for point in points if point.group is not None))
    hues = np.linspace(0.62, -0.2, len(groups)) % 1 if len(groups) > 2 else [0.6, 0.05]
    coloured = {group: colors.to_hex(colors.hsv_to_rgb((hue, 0.85, 0.85)).tolist()) for group, hue in zip(groups, hues)}  # noqa: B905
    return {None: GREY} | coloured


def draw_scatter(points: Sequence[Point], title: str, legend: bool, path: Path) -> None:
    from matplotlib.lines import Line2D

    figure = _figure(figsize=(10, 8))
    colours = _colours(points)
    axes = figure.subplots()
    axes.scatter(
        [point.x for point in points], [point.y for point in points], c=[colours[point.group] for point in points]
    )
    for point in points if len(points) < MOST_LABELLED else ():
        axes.annotate(point.label, point[:2], xytext=(4, 3), textcoords="offset points", fontsize=8, parse_math=False)
    axes.set(xlabel="PC1", ylabel="PC2")
    axes.set_title(title, parse_math=False)
    if legend and (groups := [group for group in colours if group is not None]):
        groups = groups[:: -(-len(groups) // MOST_IN_LEGEND)]
        marks = [Line2D([], [], marker="o", linestyle="", color=colours[group]) for group in groups]
        box = figure.legend(marks, groups, loc="outside right upper", ncols=-(-len(groups) // 30), fontsize=8)
        for text in box.get_texts():
            text.set_parse_math(False)
    with files.atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=300)


def write_page(points: Sequence[Point], title: str, path: Path) -> None:
    colours = _colours(points)
    rows = [point._asdict() | {"colour": colours[point.group]} for point in points]
    parts = {"TITLE": html.escape(title), "POINTS": json.dumps(rows).replace("<", "\\u003c")}
    template = Path(__file__).with_name("scatter.html").read_text(encoding="utf-8")
    files.write_text(path, re.sub(r"@(TITLE|POINTS)@", lambda match: parts[match[1]], template))


def draw_classes(path: Path) -> None:
    """From the metrics.jsonl beside `path`: for each evaluation set, the accuracy of each class at each validation."""
    records = [record for record in read_records(path.with_name("metrics.jsonl")) if record["kind"] == "valid"]
    keys = dict.fromkeys(key for record in records for key in record)
    panels: dict[str, list[str]] = {}  # a set and a task -> its classes
    for key in keys:
        if (match := re.fullmatch(rf"(\w+?)_acc_({classes.SPELT})", key)) and not match[1].endswith("_beam"):
            panels.setdefault(match[1], []).append(match[2])
    if panels := dict(list(panels.items())[:MOST_PANELS]):
        figure = _figure(figsize=(1 + 5 * len(panels), 8))
        for axes, (name, labels) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            mesh = _draw_set(axes, name, sorted(labels, key=classes.order), records)
        figure.colorbar(mesh, ax=figure.axes, label="accuracy, % (white: no example)", shrink=0.6)
        with files.atomic(path) as partial:
            figure.savefig(partial, format="png", dpi=110)


def _draw_set(axes: Any, name: str, labels: Sequence[str], records: Sequence[dict[str, Any]]) -> Any:
    table = np.array([[record.get(f"{name}_acc_{label}", np.nan) for record in records] for label in labels], float)
    steps = [record["step"] for record in records]
    edges = [max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0, *steps]
    mesh = axes.pcolormesh(edges, np.arange(len(labels) + 1) - 0.5, table, vmin=0, vmax=100)
    ticks = range(0, len(labels), -(-len(labels) // (2 * MOST_CLASS_TICKS + 1)))
    counts = [records[-1].get(f"{name}_count_{label}", 0) for label in labels]
    texts = [f"{labels[tick].removeprefix('is_')} ({counts[tick]:,})" for tick in ticks]
    axes.set_yticks(ticks, texts, fontsize=9 if len(ticks) <= MOST_CLASS_TICKS else 5)
    axes.set(title=name.removesuffix("_arithmetic"), xlabel="step", ylim=(len(labels) - 0.5, -0.5))
    axes.set_ylabel("class (its examples in the last validation)")
    return mesh
