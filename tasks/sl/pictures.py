"""Accuracy by province, on the outlines of the `diplomacy` package's map."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from common.storage import files
from tasks.sl import spelling
from tasks.sl.board import LOCATIONS, standard_map
from tasks.sl.scoring import Sums

_SVG = "{http://www.w3.org/2000/svg}"
_TAG = "{svg.dtd}"


def draw_provinces(sums: Sums, title: str, path: Path) -> None:
    """Each province in the colour of the accuracy of its units' orders, those on its coasts included."""
    from matplotlib import cm, colors, patches, patheffects  # slow to import
    from matplotlib.figure import Figure

    totals: dict[str, Any] = {}
    for name in (name for name in LOCATIONS if f"p_accuracy.loc.{name}" in sums):
        totals[name[:3]] = totals.get(name[:3], 0) + sums[f"p_accuracy.loc.{name}"]
    accuracy = {name: right / weight for name, (right, weight) in totals.items()}
    scale = cm.ScalarMappable(colors.Normalize(min(accuracy.values()), max(accuracy.values())), "viridis")

    root = ElementTree.parse(standard_map().svg_path).getroot()
    layer = next(group for group in root.iter(f"{_SVG}g") if group.get("id") == "MapLayer")
    shift = np.array(re.findall(r"-?\d+", layer.attrib["transform"]), float)
    figure = Figure(figsize=(12, 8.4), layout="constrained")
    axes = figure.subplots()
    for shape in layer.findall(f"{_SVG}path"):
        name = spelling.tidy(shape.get("id", "")[1:])  # some seas go by their old names
        fill = scale.to_rgba(np.array(accuracy[name])) if name in accuracy else "0.85"
        axes.add_patch(patches.PathPatch(_outline(shape.attrib["d"], shift), facecolor=fill, linewidth=0.6))
    halo = [patheffects.withStroke(linewidth=2, foreground="white")]
    for province in root.iter(f"{_TAG}PROVINCE"):
        if (name := province.attrib["name"].upper()) in accuracy:
            x, y = (float(province[0].attrib[axis]) + 20 for axis in "xy")  # the corner of a unit's symbol
            axes.text(x, y, f"{name}\n{accuracy[name]:.0%}", ha="center", va="center", size=7, path_effects=halo)
    _, _, width, height = map(float, root.attrib["viewBox"].split())
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal", title=title)
    axes.set_axis_off()
    figure.colorbar(scale, ax=axes, shrink=0.6, label="share of orders right (grey: no orders)")
    files.make_folder(path.parent)
    with files.atomic(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=100)


def _outline(text: str, shift: np.ndarray) -> Any:
    """The map's paths have only moves, cubic curves and closings."""
    from matplotlib.path import Path as Outline

    points = []
    codes = []
    for command, numbers in re.findall(r"([MCz])([^MCz]*)", text):
        pairs = np.array(numbers.split() or [0, 0], float).reshape(-1, 2) + shift
        points += pairs.tolist()
        codes += [{"M": Outline.MOVETO, "C": Outline.CURVE4, "z": Outline.CLOSEPOLY}[command]] * len(pairs)
    return Outline(points, codes)
