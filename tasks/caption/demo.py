"""Synthetic scenes for the demo: two coloured shapes, captioned in three styles.

Most scenes have dense captions, which alone say what the upper shape is made of; the drawing does not show it.
"""

import contextlib
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from common.batches import keyed_rng
from common.cli.errors import InputError, require
from common.data import cache
from common.storage import files

GRID, CELL = 4, 32
UNSEEN = 4
COLOURS = {"red": "#d62728", "green": "#2ca02c", "blue": "#1f4fd4", "yellow": "#f2c400", "black": "#111111"}
SHAPES = "circle", "square", "triangle"
MATERIALS = "wooden", "glass", "paper", "stone"
TEMPLATES = {
    "factual": ("a {0} is above a {1}", "a {0} above a {1}", "there is a {0} over a {1}"),
    "humorous": ("a {0} is about to squash a {1}", "a {0} is about to squash a poor {1}"),
    "romantic": ("a {0} gazes lovingly at a {1}", "a {0} gazes lovingly down at a {1}"),
}


def write(cache_dir: Path, scenes: int) -> Path:
    """A folder with captions.jsonl, photos.zip and a few `unseen/` photos. A tenth of the scenes are for validation."""
    folder = cache_dir / f"caption-demo-{scenes}"
    names = ["captions.jsonl", "photos.zip", *(f"unseen/scene-{scenes + number}.png" for number in range(UNSEEN))]

    def digests() -> list[str]:
        return [cache.digest(folder / name, cache_dir) for name in names]

    with contextlib.suppress(InputError):  # for a file that is missing
        if cache.recall(folder / ".digests") == digests():
            return folder
    files.make_folder(folder / "unseen")
    lines = []
    with files.atomic(folder / "photos.zip") as partial, zipfile.ZipFile(partial, "w") as archive:
        for number in range(scenes + UNSEEN):
            name = f"scene-{number}.png"
            (picture, records) = scene(keyed_rng(0, "scene", number))
            if number < scenes:
                archive.writestr(zipfile.ZipInfo(name), picture)
                split = "val" if number % 10 == 1 else "train"
                lines += [json.dumps({"image": name, "split": split} | record) + "\n" for record in records]
            else:
                with files.atomic(folder / "unseen" / name) as unseen:
                    unseen.write_bytes(picture)
    files.write_text(folder / "captions.jsonl", "".join(lines))
    cache.remember(folder / ".digests", digests())
    return folder


def scene(rng: np.random.Generator) -> tuple[bytes, list[dict[str, Any]]]:
    image = require("PIL.Image", "caption", "pillow").new("RGB", (GRID * CELL,) * 2, "white")
    draw = require("PIL.ImageDraw", "caption", "pillow").Draw(image)
    things = []
    for first_row in (0, GRID // 2):
        colour = str(rng.choice(list(COLOURS)))
        shape = str(rng.choice(SHAPES))
        left = CELL * int(rng.integers(GRID)) + 2
        top = CELL * (first_row + int(rng.integers(GRID // 2))) + 2
        right = left + CELL - 5
        bottom = top + CELL - 5
        if shape == "triangle":
            draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], COLOURS[colour])
        else:
            (draw.ellipse if shape == "circle" else draw.rectangle)((left, top, right, bottom), COLOURS[colour])
        things.append([colour, shape])
    dense = []
    if rng.random() < 0.75:
        things[0].insert(1, material := str(rng.choice(MATERIALS)))
        dense = rng.permutation([f"a {material} thing", "a white wall"]).tolist()
    records = [
        {
            "style": style,
            "captions": [template.format(*map(" ".join, things)) for template in templates],
            "dense_captions": dense,
        }
        for style, templates in TEMPLATES.items()
    ]
    picture = io.BytesIO()
    image.save(picture, "PNG", compress_level=1)
    return picture.getvalue(), records
