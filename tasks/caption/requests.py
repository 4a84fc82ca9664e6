"""What `predict` is asked to caption: photos, folders and zip files, or lists of photos; and the features of each."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from common.batches import chunks
from common.cli.errors import InputError
from common.data.lines import COMPRESSED, read_lines
from common.data.skipped import Skipped
from tasks.caption import data, inputs, layouts, photos, splits
from tasks.caption.backbone import Backbone
from tasks.caption.batch import Item
from tasks.caption.columns import Options
from tasks.caption.feature_files import FeatureFiles, check_bare_names
from tasks.caption.records import Record, merged, texts_of
from tasks.caption.spec import DataSpec

LISTS = frozenset({".json", ".jsonl", ".csv", ".tsv", ".txt", *COMPRESSED})


@dataclass
class Request:
    record: Record
    photo: Any = None  # a `Photo`, or a Pillow image
    stored: tuple[FeatureFiles, str] | None = None  # or where its features are
    error: str | None = None
    styles: list[str | None] = field(default_factory=list)

    def identity(self, style: str | None) -> dict[str, Any]:
        return replace(self.record, style=style).identity()

    def open(self) -> Any:
        return self.photo.open() if isinstance(self.photo, photos.Photo) else photos.upright_rgb(self.photo)


def requests_of(items: Sequence[Any], args: Namespace, spec: DataSpec) -> list[Request]:
    """An input is a path, `-` for paths on standard input, a Pillow image, or a dict like a line of a caption file."""
    skipped = Skipped()
    requests = [request for number, item in enumerate(items) for request in _of_input(item, number, args, skipped)]
    if not requests:
        raise InputError(f"no photos in {', '.join(map(str, items)) or 'the input'}")
    for request in requests:
        if isinstance(request.photo, photos.Photo):
            request.photo.note_read()
    inputs.add_dense([request.record for request in requests], args, skipped)
    spec.check_dense([request.record for request in requests], args, skipped)
    skipped.report()
    asked = args.style or []
    if [name.lower() for name in asked] == ["all"]:
        asked = spec.styles
    if asked and not spec.styles:
        raise InputError("--style: this model was trained without styles")
    for request in requests:
        record_style = [request.record.style] if request.record.style and args.style is None else []
        place = "--style" if asked else request.record.place
        names = (asked or record_style or spec.styles) if spec.styles else []
        request.styles = [spec.styles[spec.style_id(name, place)] for name in names] or [None]
    if args.split not in (None, splits.ALL) and not all(request.record.split for request in requests):
        raise InputError("--split chooses among the records of a caption file, and photos have none; name that file")
    if args.input_att_dir:
        _add_feature_files(requests, args, spec)
    elif spec.backbone is None:
        raise InputError("this model was trained on features from elsewhere; list ids, and give --input_att_dir")
    return requests


def _of_input(given: Any, number: int, args: Namespace, skipped: Skipped) -> Iterator[Request]:
    if isinstance(given, dict):
        for request in _of_input(given["image"], number, args, skipped):
            request.record.style = given.get("style")
            request.record.dense = texts_of(given.get("dense_captions"), request.record.place)
            yield request
    elif not isinstance(given, str | Path):
        yield Request(Record(str(number), f"item {number}"), given)
    elif given == "-":
        for name in filter(str.strip, read_lines("-", args.encoding)):
            yield Request(Record(name, "standard input"), photos.Photo(Path(name), name))
    elif Path(given).suffix.lower() in LISTS and not Path(given).is_dir():
        yield from _of_list(Path(given), args, skipped)
    else:
        yield from (
            Request(Record(str(photo.path), str(given)), photo) for photo in photos.list_photos([given], skipped)
        )


def _of_list(path: Path, args: Namespace, skipped: Skipped) -> Iterator[Request]:
    reader = layouts.Reader(Options.of(args), skipped)
    records = merged(reader.read([path], captioned=False))
    reader.check_columns([path])
    album = photos.Album(args.images, skipped, names=(record.image for record in records)) if args.images else None
    for record in splits.chosen(records, args.split):
        if album:
            photo = album.find(album.name_beside(record.image, path.parent))
        else:
            places = filter(os.path.isfile, (path.parent / record.image, Path(record.image)))
            photo = next((photos.Photo(place, place.name) for place in places), None)
        yield Request(record, photo, error=None if photo else "not found; name its folder with --images")


def _add_feature_files(requests: Sequence[Request], args: Namespace, spec: DataSpec) -> None:
    ids = [request.record.feature_id for request in requests]
    check_bare_names(ids, args, with_training_photos=False)
    store = FeatureFiles(ids, args)
    store.fill()
    for request, name in zip(requests, ids, strict=True):
        request.error = store.unreadable.get(name)
        if not request.error and (widths := data.widths_of(store, name)) != spec.widths:
            raise InputError(f"these features have the widths {widths}, but the model takes {spec.widths}")
        request.stored = None if request.error else (store, name)


def items_of(
    requests: Sequence[tuple[int, Request]], spec: DataSpec, backbone: Backbone | None, args: Namespace
) -> tuple[list[Item], dict[str, tuple[np.ndarray, np.ndarray]]]:
    """An item for each style of each numbered request, and their features. Those that have none get an `error`."""
    features = {}
    pixels = {}
    for number, request in requests:
        if request.stored:
            features[str(number)] = request.stored[0][request.stored[1]]
        elif backbone and not request.error:
            try:
                pixels[str(number)] = backbone.pixels(request.open())
            except photos.UnreadableError as error:
                request.error = str(error)
    for keys in chunks(pixels, backbone.batch_size) if backbone else ():
        assert backbone
        features |= dict(zip(keys, zip(*backbone.features([pixels[key] for key in keys]), strict=True), strict=True))
    readable = [(number, request) for number, request in requests if not request.error]
    texts = spec.texts_for([(str(number), request.record) for number, request in readable], features, args)
    items = [
        Item(number, str(number), spec.style_id(style, ""), dense, [])
        for (number, request), dense in zip(readable, texts, strict=True)
        for style in request.styles
    ]
    return items, features
