"""Files of predictions, as JSON or as a table: writing them, and pairing them with their references."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from common.cli.errors import InputError
from common.data import tables
from common.data.lines import COMPRESSED
from common.data.skipped import Skipped
from common.storage import files
from tasks.caption import entries, layouts, splits
from tasks.caption.columns import Columns, Options
from tasks.caption.records import Record, merged, texts_of

SEPARATORS = {".csv": ",", ".tsv": "\t"}


class Prediction(NamedTuple):
    place: str
    names: list[str]  # of its photo
    style: str | None
    caption: str | None  # None if captioning failed


class Paired(NamedTuple):
    captions: list[str]
    records: list[Record]  # one for each caption
    training: list[Record]  # the references' training records, of other photos


def separator_of(path: str) -> str | None:
    """None unless the name is that of a table."""
    name = Path(path.lower())
    return SEPARATORS.get(Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix)


def as_lines(results: Iterable[dict[str, Any]], path: str) -> Iterator[str]:
    """A table if the file is named as one, and else JSON lines."""
    if separator := separator_of(path):
        yield from _table(list(results), separator)
    else:
        yield from map(json.dumps, results)


def _table(results: Sequence[dict[str, Any]], separator: str) -> list[str]:
    keys = list(dict.fromkeys(["image_id", "image", "style", "caption", *(key for row in results for key in row)]))
    lines = [tables.as_line(keys, separator)]
    for result in results:
        values = (result.get(key) for key in keys)
        cells = [json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value for value in values]
        lines.append(tables.as_line(cells, separator).encode(errors="replace").decode())  # a name may hold any bytes
    if not all(map(str.isascii, lines)):
        lines[0] = f"\ufeff{lines[0]}"  # which tells Excel, and `score` under any --encoding, that this is UTF-8
    return lines


def write(path: str, details: Sequence[dict[str, Any]]) -> None:
    """A table if the file is named as one, and else a JSON list."""
    with files.open_output(path) as file:
        if separator_of(path):
            file.writelines(f"{line}\n" for line in as_lines(details, path))
        else:
            file.write("[\n" + ",\n".join(json.dumps(detail, ensure_ascii=False) for detail in details) + "\n]\n")


def read(path: str, options: Options, skipped: Skipped) -> Iterator[Prediction]:
    encoding = options.encoding if separator_of(path) else "utf-8"  # which `predict` writes
    rows = list(entries.read(path, encoding, options.image_keys, skipped))
    columns = Columns([], options, skipped)
    for place, entry in rows:
        names = [str(entry[key]) for key in ("image_id", "image") if entry.get(key) not in (None, "")]
        names = [name.strip().casefold() for name in names or [columns.photo(entry, place)]]
        style = next((str(entry[key]).casefold() for key in (*options.style_column, "style") if entry.get(key)), None)
        captions = [entry[key] for key in columns.caption_keys(entry)]
        if "error" in entry and not any(captions):
            yield Prediction(place, names, style, None)
        elif len(captions) == 1 and isinstance(captions[0], str):
            yield Prediction(place, names, style, " ".join(texts_of(captions[0], place)))
        else:
            raise InputError(f"{place}: a prediction needs one `caption`, as text; --caption_column names another")


class _Index:
    """Reference records, by whatever a prediction may call them."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.by_id: dict[str, list[Record]] = {}
        self.by_name: dict[str, list[Record]] = {}
        for record in records:
            path = PurePosixPath(record.image.casefold())
            for rank, name in enumerate(dict.fromkeys([record.feature_id.casefold(), str(path), path.name, path.stem])):
                for key in (name, f"{name}_{record.style.casefold()}") if record.style else (name,):
                    (self.by_name if rank else self.by_id).setdefault(key, []).append(record)

    def find(self, names: Sequence[str]) -> list[Record]:
        """By the longest end of a name that fits. `test/0.png` is not `train/0.png`."""
        for name in names:
            parts = name.split("/")
            split = _folder_split(name)
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                records = self.by_id.get(ending) or self.by_name.get(ending, [])
                if fitting := [
                    record for record in records if not split or _folder_split(record.image) in (None, split)
                ]:
                    return fitting
        return []


def _folder_split(name: str) -> str | None:
    return splits.of_folder(PurePosixPath(name).parent.name)


def paired(
    paths: Sequence[str],
    references: Sequence[str],
    options: Options,
    style: str | None = None,
    split: str | None = None,
    partial: bool = False,
) -> Paired:
    """`style` and `split` are those of the references to score against."""
    skipped = Skipped()
    origin = ", ".join(paths)
    reader = layouts.Reader(options, skipped)
    everything = merged(reader.read(references))
    reader.check_columns(references)
    records = [record for record in splits.chosen(everything, split) if record.captions]
    predictions = [prediction for path in paths for prediction in read(path, options, skipped)]
    if style:
        styles = sorted({record.style for record in everything if record.style})
        if (style := style.casefold()) not in map(str.casefold, styles):
            raise InputError(f"unknown style {style!r}; the references have {', '.join(styles) or 'none'}")
        records = [record for record in records if str(record.style).casefold() == style]
        # Captions in another style may be scored against these references, to see how much the style matters.
        of_style = [prediction for prediction in predictions if prediction.style == style]
        predictions = [prediction._replace(style=None) for prediction in of_style or predictions]

    index = _Index(records)
    known = _Index(everything)
    pairs: dict[int, tuple[Prediction, Record]] = {}
    for prediction in predictions:
        place = prediction.place
        name = prediction.names[0]
        if record := _record_of(prediction, index):
            first, _ = pairs.setdefault(id(record), (prediction, record))
            if first is not prediction:
                raise InputError(f"{place}: a second prediction for {name}; the first is at {first.place}")
            if prediction.caption is None:
                skipped.note("prediction(s) failed, and score as empty", place)
        elif partial or known.find(prediction.names):
            skipped.note("prediction(s) have no reference in this style and split", f"{place} ({name})")
        else:
            raise InputError(f"{place}: {name} is not among the references; --partial scores the others alone")
    if not pairs:
        raise InputError(f"{origin}: no prediction has a reference: {skipped.summary() or 'there are none'}")
    answered = [record for _, record in pairs.values()]
    if not split:
        splits.check_one(answered, origin)
        records = splits.chosen(records, answered[0].split)
    if len(answered) < len(records) and not partial:
        lacking = next(record for record in records if id(record) not in pairs)
        raise InputError(
            f"{origin}: answers {len(answered):,} of the {len(records):,} references, and not "
            f"{lacking.identity()['image_id']} ({lacking.place}). Choose with --split or --style, "
            "or give --partial to score those alone"
        )
    skipped.report()
    scored_photos = {record.image for record in answered}
    training = [record for record in splits.chosen(everything, "train") if record.image not in scored_photos]
    return Paired([prediction.caption or "" for prediction, _ in pairs.values()], answered, training)


def _record_of(prediction: Prediction, index: _Index) -> Record | None:
    records = index.find(prediction.names)
    if prediction.style:
        records = [record for record in records if not record.style or record.style.casefold() == prediction.style]
    if len(records) > 1:
        choices = ", ".join(f"{record.identity()['image_id']} ({record.split})" for record in records[:3])
        raise InputError(
            f"{prediction.place}: {prediction.names[0]} could be {choices}; use such an id, --style or --split"
        )
    return records[0] if records else None
