"""Caption files in every layout that we read, as records: one for each photo and style."""

import ast
import contextlib
import csv
import io
import itertools
import pickle
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from common.errors import InputError
from common.json_values import LARGEST_DOCUMENT, json_values
from common.lines import read_lines
from common.skipped import Skipped
from tasks.caption.photos import SUFFIXES

LONGEST_CAPTION = 10_000  # characters
PLAIN_STYLE = "factual"  # of captions without a style, among others that have one
# The names of each field, the preferred first. Lower case, and without blanks or hyphens.
IMAGE = ("image", "file_name", "filename", "image_hash", "image_name", "image_path", "file_path", "photo", "file",
         "path", "img", "image_id", "id")  # fmt: skip
CAPTIONS = [
    re.compile(rf"({each})_?\d*")
    for each in ("captions?|references?", "comments?|additional_comments", "sentences?", "text", "description")
]
STYLE = "style", "personality"
DENSE = re.compile(r"dense(_?captions?)?_?\d*")
SPLITS = {
    "train": "train", "training": "train", "restval": "train",
    "val": "val", "valid": "val", "validation": "val", "dev": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
FAILED_COMMENTS = "[DISCONNECT]", "[TIMEOUT]", "[RETURNED]"  # PERSONALITY-CAPTIONS' marks
FLICKR_STYLES = {"funny_train.txt": "humorous", "romantic_train.txt": "romantic"}
_END = "\ufffe"  # follows a table's last line; inside a cell, it shows that a quotation never ended
_NUMBERED = re.compile(r"#\d+$")
_JSON_START = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*([\[{"\]]|$))')


@dataclass
class Record:
    image: str
    place: str  # where it was read, for messages
    captions: list[str] = field(default_factory=list)
    style: str | None = None
    split: str | None = None
    dense: list[str] = field(default_factory=list)
    id: str | int | None = None  # the layout's own, if it has one beside the photo's name
    words: list[list[str]] | None = None  # the captions as a prepared label file has them

    def identity(self) -> dict[str, Any]:
        name = self.image if self.id is None else self.id
        return {"image_id": f"{name}_{self.style}" if self.style else name, "image": self.image, "style": self.style}


def read_records(paths: Sequence[str | Path], skipped: Skipped, split: str | None = None) -> list[Record]:
    """As the files have them, unmerged. `split` overrides whatever the files say."""
    records = [record for path in paths for record in _records_of(Path(path), skipped)]
    for record in records if split else ():
        record.split = split
    return records


def merged(records: Iterable[Record]) -> list[Record]:
    """One record for each photo, style and split. One that names no split goes with its photo, else into training."""
    records = list(records)
    styled = any(record.style for record in records)
    split_of = {record.image: record.split for record in reversed(records) if record.split}
    spellings: dict[str, str] = {}
    found: dict[tuple[str, str | None, str], Record] = {}
    for record in records:
        style = unicodedata.normalize("NFKC", record.style or PLAIN_STYLE)
        record.style = spellings.setdefault(style.casefold(), style) if styled else None
        record.split = record.split or split_of.get(record.image, "train")
        first = found.setdefault((record.image, record.style, record.split), record)
        if first is not record:
            first.captions += record.captions
            first.dense = first.dense or record.dense
            first.words = None if first.words is None or record.words is None else first.words + record.words
    return list(found.values())


def read_dense(path: str | Path) -> dict[str, list[str]]:
    """3M's img_caption.json: {photo: {"captions": [text, ...]}}, or just the list for each photo."""
    found = {}
    for line, value in json_values(read_lines(path, longest=LARGEST_DOCUMENT), path):
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {line}: expected an object of photo name -> dense captions")
        for name, own in value.items():
            found[name] = texts_of(own.get("captions") if isinstance(own, dict) else own, f"{path}, {name}")
    return found


def texts_of(value: Any, place: str) -> list[str]:
    """A caption or a list of them; each is text, a list of tokens, or an object with `raw` or `tokens`."""
    texts = []
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, dict):
            each = next((each[key] for key in ("raw", "caption", "tokens") if key in each), each)
        if isinstance(each, list) and all(isinstance(token, str) for token in each):
            each = " ".join(each)
        if each is not None and not isinstance(each, str):
            raise InputError(f"{place}: a caption must be text, not {str(each)[:40]}")
        if each and len(each) > LONGEST_CAPTION:
            raise InputError(f"{place}: a caption is longer than the limit of {LONGEST_CAPTION:,} characters")
        texts += [" ".join(each.split())] if each and each.strip() else []
    return texts


def entries_of(path: str | Path, lines: Iterable[str] | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """(place, object with plain keys) for each object of a JSON list, or of JSON lines."""
    for line, value in json_values(read_lines(path, longest=LARGEST_DOCUMENT) if lines is None else lines, path):
        if isinstance(value, list):
            yield from _listed(value, f"{path}, line {line}, entry")
        else:
            yield f"{path}, line {line}", _plain(value, f"{path}, line {line}")


def split_named(name: Any, place: str) -> str | None:
    if name is None or not str(name).strip():
        return None
    if (split := SPLITS.get(str(name).strip().lower())) is None:
        raise InputError(f"{place}: the split {str(name)[:40]!r} is none of {', '.join(SPLITS)}")
    return split


def _records_of(path: Path, skipped: Skipped) -> Iterator[Record]:
    if path.name.lower() in FLICKR_STYLES:
        yield from _flickr_style(path, skipped)
        return
    lines, start = read_lines(path, longest=LARGEST_DOCUMENT), []
    for line in lines:
        start.append("" if re.fullmatch("sep=.", line) else line)  # Excel's hint
        if start[-1].strip():
            break
    else:
        raise InputError(f"{path}: is empty")
    lines = itertools.chain(start, lines)
    if _JSON_START.match(start[-1]):
        records = [each for place, entry in entries_of(path, lines) for each in _of_json(entry, place, skipped)]
    else:
        records = [_record(entry, place, skipped) for place, entry in _rows(lines, start[-1], path)]
    listed = _flickr_splits(path)
    named = {SPLITS[word] for word in re.findall("[a-z]+", path.name.lower()) if word in SPLITS}
    for record in records:
        record.split = record.split or listed.get(record.image) or (min(named) if len(named) == 1 else None)
    yield from records


def _plain(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object with a photo's name and its captions, not {str(value)[:40]}")
    whole = {name: int(each) for name, each in value.items() if isinstance(each, float) and each.is_integer()}
    return {_key(name): each for name, each in (value | whole).items()}  # pandas writes the id 7 as 7.0


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _listed(values: Any, place: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(values, list):
        raise InputError(f"{place}: expected a list")
    return ((f"{place} {number}", _plain(value, f"{place} {number}")) for number, value in enumerate(values, 1))


def _of_json(entry: dict[str, Any], place: str, skipped: Skipped) -> Iterator[Record]:
    if "ix_to_word" in entry:
        raise InputError(f"{place}: is a prepared talk file; give it as --input_json, with its label file")
    if "images" not in entry and "annotations" not in entry:
        yield _record(entry, place, skipped)
        return
    photos = [_record(each, where, skipped) for where, each in _listed(entry.get("images", []), f"{place}, image")]
    by_id = {str(each.image if each.id is None else each.id): each for each in photos}
    if entry.get("annotations") and len(by_id) < len(photos):
        raise InputError(f"{place}: two images have the same id, so their annotations cannot be told apart")
    annotated = set()
    for where, each in _listed(entry.get("annotations", []), f"{place}, annotation"):  # COCO
        record, key = _record({**each, "id": None}, where, skipped), str(each.get("image_id"))
        if photo := by_id.get(key):
            record.image, record.id, record.split = photo.image, photo.id, record.split or photo.split
            annotated.add(photo.image)
        yield record
    yield from (photo for photo in photos if photo.captions or photo.image not in annotated)


def _record(entry: dict[str, Any], place: str, skipped: Skipped) -> Record:
    image = next((entry[key] for key in IMAGE if entry.get(key) not in (None, "")), None)
    if not isinstance(image, str | int) or not str(image).strip():
        raise InputError(f"{place}: names no photo; expected one of the fields {', '.join(IMAGE[:5])}")
    image = _NUMBERED.sub("", str(image).strip())
    if entry.get("filepath") and "image_hash" not in entry:  # Karpathy
        image = f"{entry['filepath']}/{entry.get('filename', image)}"
    style = next((entry[key] for key in STYLE if entry.get(key) not in (None, "")), "")
    if not isinstance(style, str | int):
        raise InputError(f"{place}: a style must be a name, not {str(style)[:40]}")
    style = "Earnest (Enthusiastic)" if entry.get("personality") == "Earnest" else str(style).strip()
    record = Record(image, place, style=style or None, split=split_named(entry.get("split"), place))
    kind = next((each for each in CAPTIONS if any(map(each.fullmatch, entry))), CAPTIONS[0])
    for key, value in entry.items():
        if kind.fullmatch(key):
            record.captions += texts_of(value, place)
        elif DENSE.fullmatch(key):
            record.dense += texts_of(value, place)
        elif value and (key.endswith(("_caption", "_captions")) or any(each.fullmatch(key) for each in CAPTIONS)):
            skipped.note(f"value(s) of the field `{key[:40]}` were not taken as captions", place)
    for caption in [each for each in record.captions if any(mark in each for mark in FAILED_COMMENTS)]:
        record.captions.remove(caption)
        skipped.note("comment(s) marked as not given were skipped", place)
    if "image_hash" in entry:
        record.id = str(entry["image_hash"])
    elif entry.get("cocoid") is not None or "file_name" in entry or "imgid" in entry:
        record.id = next(
            (entry[key] for key in ("cocoid", "id", "imgid") if isinstance(entry.get(key), str | int)), None
        )
    return record


def _rows(lines: Iterable[str], first: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """A table with a header row, or without one: a photo and its caption."""
    delimiter = min(("\t", ",", ";", "|"), key=lambda each: first.find(each) if each in first else len(first))
    first_cell = first.split(delimiter)[0].strip()
    quoting: Any = csv.QUOTE_NONE if _NUMBERED.search(first_cell) and delimiter == "\t" else csv.QUOTE_MINIMAL
    ended = (f"{line}\n" for line in itertools.chain(lines, [_END]))
    reader = csv.reader(ended, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
    header: list[str] = []
    named, line = False, 1
    try:
        for row in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if row == [_END] or not any(map(str.strip, row)) or list(map(_key, row)) == header:  # as in joined files
                continue
            inner = (each for cell in row for text in cell.split("\n")[1:] for each in text.split(delimiter))
            if any(each == _END or _is_photo(each) for each in inner):
                raise InputError(f"{place}: a quotation mark is not closed, and takes in the lines below")
            if not header:
                header, named = _header(row, place)
                if named:
                    continue
            if any(map(str.strip, row[len(header) :])):
                raise InputError(f"{place}: has {len(row)} fields, not {len(header)}; quote text with a {delimiter!r}")
            yield place, dict(zip(header, map(_cell, row), strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not a valid table: {error}") from error


def _cell(text: str) -> Any:
    """pandas writes a list of captions as Python does."""
    if re.fullmatch(r"""\[\s*(['"].*['"])?\s*\]""", text, re.DOTALL):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(text)
    return text


def _is_photo(name: str) -> bool:
    return bool(set(Path(_NUMBERED.sub("", name.strip()).lower()).suffixes) & SUFFIXES)


def _header(row: list[str], place: str) -> tuple[list[str], bool]:
    """The names of the columns, and whether this row gives them."""
    keys = list(map(_key, row))
    if set(keys) & set(IMAGE):
        repeated = (
            key in keys[:index] and any(each.fullmatch(key) for each in (*CAPTIONS, DENSE))
            for index, key in enumerate(keys)
        )
        return [
            f"{key}{index}" if again else key for index, (key, again) in enumerate(zip(keys, repeated, strict=True))
        ], True
    if not _is_photo(row[0]) or any(map(str.strip, row[2:])):
        raise InputError(
            f"{place}: expected a header row such as `image,caption,style`, or just a photo and its caption"
        )
    return ["image", "caption"], False


def _flickr_splits(path: Path) -> dict[str, str]:
    """Flickr8k's three lists, if they lie beside the file."""
    return {
        name.strip(): split
        for word, split in (("train", "train"), ("dev", "val"), ("test", "test"))
        for listing in sorted(path.parent.glob(f"Flickr_8k.{word}Images.txt*"))
        for name in read_lines(listing)
    }


class _NamesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds {module}.{name}, not just a list of names")


def _flickr_style(path: Path, skipped: Skipped) -> Iterator[Record]:
    """Line i is about photo i of the pickled list beside it."""
    listing = path.with_name("train.p")
    try:
        names = _NamesOnly(io.BytesIO(listing.read_bytes().replace(b"\r\n", b"\n")), encoding="latin-1").load()
        names = [name.strip() for name in names]
    except Exception as error:  # a damaged pickle shows as almost any exception
        raise InputError(f"{listing}: FlickrStyle's list of photos cannot be read: {error}") from error
    lines = list(read_lines(path, errors="surrogateescape"))
    while lines and not lines[-1].strip():
        lines.pop()
    if len(lines) != len(names):
        raise InputError(f"{path}: has {len(lines):,} lines, but {listing} lists {len(names):,} photos")
    for number, (name, line) in enumerate(zip(names, lines, strict=True), 1):
        place = f"{path}, line {number}"
        text, bad = re.subn("[\0\ud800-\udfff]+", " ", line)  # the published file has such a line
        if bad:
            skipped.note("caption(s) had bytes that are not UTF-8, read as a blank", place)
        yield Record(name, place, texts_of(text, place), FLICKR_STYLES[path.name.lower()])
