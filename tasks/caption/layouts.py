"""Caption files in every layout that we read, as records."""

import io
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from common.cli.errors import InputError
from common.data.json_values import LARGEST_DOCUMENT, json_values
from common.data.lines import read_lines
from common.data.skipped import Skipped
from common.logs import log
from common.storage import paths
from tasks.caption import entries, splits
from tasks.caption.columns import Columns, Options
from tasks.caption.entries import Entry
from tasks.caption.records import Record, texts_of

FLICKR_STYLES = {"funny_train.txt": "humorous", "romantic_train.txt": "romantic"}


class Reader:
    """Reads the caption files of one command. `check_columns` then says whether they had those that flags name."""

    def __init__(self, options: Options, skipped: Skipped) -> None:
        self.options = options
        self.skipped = skipped
        self._keys: set[str] = set()

    def read(self, names: Sequence[str | Path], split: str | None = None, captioned: bool = True) -> list[Record]:
        """As the files have them, unmerged. `split` overrides whatever the files say."""
        files = list(map(Path, names))
        records: list[Record] = []
        for path in files:
            if path.name.lower() in FLICKR_STYLES:
                records += _flickr_style(path, self.options.encoding, self.skipped)
                continue
            of_file = splits.of_file_in_format_1(path) if self.options.format_1 else splits.of_file(path, files)
            listed = _flickr_splits(path, self.options.encoding)
            for record in self._records_of(path, captioned and of_file != "test"):
                record.split = record.split or listed.get(record.image) or of_file
                record.folder = path.parent
                records.append(record)
        for record in records if split else ():
            record.split = split
        return records

    def check_columns(self, names: Sequence[str | Path]) -> None:
        self.options.check_found(self._keys, ", ".join(map(str, names)))

    def _records_of(self, path: Path, captioned: bool) -> list[Record]:
        plain: list[Entry] = []
        documents: list[tuple[str, list[Entry], list[Entry]]] = []  # COCO's and Karpathy's
        for place, entry in entries.read(path, self.options.encoding, self.options.image_keys, self.skipped):
            if "ix_to_word" in entry:
                raise InputError(f"{place}: is a prepared talk file; give it as --input_json, with its label file")
            if "images" in entry or "annotations" in entry:
                images = entries.listed(entry.get("images", []), f"{place}, image")
                documents.append((place, images, entries.listed(entry.get("annotations", []), f"{place}, annotation")))
            else:
                plain.append((place, entry))
        nested = [entry for _, images, annotations in documents for entry in images + annotations]
        columns = Columns(plain + nested, self.options, self.skipped)
        records = [columns.record(entry, place) for place, entry in plain]
        for document in documents:
            records += _annotated(*document, columns)
        self._keys.update(columns.roles)
        if captioned and columns.unused and "caption" not in columns.roles.values():
            raise InputError(
                f"{path}: has no column of captions; name one of {', '.join(columns.unused[:12])} with --caption_column"
            )
        log.info("%s: read %s", path, columns.describe())
        return records


def read_dense(path: str | Path, encoding: str) -> dict[str, list[str]]:
    """3M's img_caption.json: {photo: {"captions": [text, ...]}}, or just the list for each photo."""
    dense = {}
    for line, value in json_values(read_lines(path, encoding, LARGEST_DOCUMENT), path):
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {line}: expected an object of photo name -> dense captions")
        for name, texts in value.items():
            dense[name] = texts_of(texts.get("captions") if isinstance(texts, dict) else texts, f"{path}, {name}")
    return dense


def _annotated(place: str, images: list[Entry], annotations: list[Entry], columns: Columns) -> Iterator[Record]:
    photos = [columns.record(entry, where) for where, entry in images]
    by_id = {photo.feature_id: photo for photo in photos}
    if annotations and len(by_id) < len(photos):
        raise InputError(f"{place}: two images have the same id, so their annotations cannot be told apart")
    annotated = set()
    for where, entry in annotations:
        record = columns.record({**entry, "id": None}, where)
        if photo := by_id.get(str(entry.get("image_id"))):
            record.image = photo.image
            record.id = photo.id
            record.split = record.split or photo.split
            annotated.add(photo.image)
        yield record
    yield from (photo for photo in photos if photo.captions or photo.image not in annotated)


def _flickr_splits(path: Path, encoding: str) -> dict[str, str]:
    """Flickr8k's three lists, if they lie beside the file."""
    return {
        name.strip(): split
        for word, split in (("train", "train"), ("dev", "val"), ("test", "test"))
        for listing in sorted(path.parent.glob(f"Flickr_8k.{word}Images.txt*"))
        for name in read_lines(listing, encoding)
    }


class _NamesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds {module}.{name}, not just a list of names")


def _flickr_style(path: Path, encoding: str, skipped: Skipped) -> Iterator[Record]:
    """Line i is about photo i of the pickled list beside it."""
    listing = path.with_name("train.p")
    paths.note_read(listing)
    try:
        names = _NamesOnly(io.BytesIO(listing.read_bytes().replace(b"\r\n", b"\n")), encoding="latin-1").load()
        names = [name.strip() for name in names]
    except Exception as error:  # a damaged pickle shows as almost any exception
        raise InputError(f"{listing}: FlickrStyle's list of photos cannot be read: {error}") from error
    lines = list(read_lines(path, encoding, errors="replace"))  # the published file has a comma in another encoding
    while lines and not lines[-1].strip():
        lines.pop()
    if len(lines) != len(names):
        raise InputError(f"{path}: has {len(lines):,} lines, but {listing} lists {len(names):,} photos")
    for number, (name, line) in enumerate(zip(names, lines, strict=True), 1):
        place = f"{path}, line {number}"
        text, replaced = re.subn("\ufffd+", " ", line)
        if replaced:
            skipped.note(f"caption(s) had bytes that are not {encoding}, read as a blank", place)
        yield Record(name, place, texts_of(text, place), FLICKR_STYLES[path.name.lower()])
