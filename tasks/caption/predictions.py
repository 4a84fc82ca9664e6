"""Files of predictions, `[{image_id, caption}]`: writing them, and pairing them with their references."""

import json
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from common import files
from common.errors import InputError
from common.logs import log
from common.skipped import Skipped
from tasks.caption import layouts
from tasks.caption.layouts import Record


def write(path: str, details: Sequence[dict[str, Any]]) -> None:
    with files.open_output(path) as file:
        file.write("[\n" + ",\n".join(json.dumps(each, ensure_ascii=False) for each in details) + "\n]\n")


def _names(record: Record) -> Iterator[str]:
    """What a prediction may call this record's photo."""
    path = PurePosixPath(record.image.casefold())
    yield from dict.fromkeys(
        [*([] if record.id is None else [str(record.id).casefold()]), str(path), path.name, path.stem]
    )


def paired(
    paths: Sequence[str], references: Sequence[str], style: str | None, split: str | None
) -> tuple[list[str], list[Record]]:
    """Each predicted caption, with its record. `style` is that of the references to score against."""
    skipped = Skipped()
    records = [each for each in layouts.merged(layouts.read_records(references, skipped)) if each.captions]
    styles = sorted({record.style for record in records if record.style})
    if style and style.casefold() not in map(str.casefold, styles):
        raise InputError(f"unknown style {style!r}; the references have {', '.join(styles) or 'none'}")
    records = [each for each in records if split in (None, each.split)]
    by_id: dict[str, list[Record]] = {}
    by_name: dict[str, list[Record]] = {}
    for record in (each for each in records if not style or str(each.style).casefold() == style.casefold()):
        for rank, name in enumerate(_names(record)):
            for key in (name, f"{name}_{record.style.casefold()}") if record.style else (name,):
                (by_name if rank else by_id).setdefault(key, []).append(record)

    found: dict[int, tuple[str, Record, str]] = {}
    entries = [each for path in paths for each in layouts.entries_of(path)]
    of_style = [each for each in entries if style and str(each[1].get("style")).casefold() == style.casefold()]
    for place, entry in of_style or entries:
        if "error" in entry and "caption" not in entry:
            skipped.note("photo(s) had no prediction, for an error", place)
            continue
        names = [str(entry[key]).strip().casefold() for key in ("image_id", "image") if entry.get(key) is not None]
        if not names or not isinstance(entry.get("caption"), str):
            raise InputError(f"{place}: a prediction needs `image_id` and, as text, `caption`")
        caption = " ".join(layouts.texts_of(entry["caption"], place))
        names = ["/".join(parts[at:]) for parts in (x.split("/") for x in names) for at in range(len(parts))]
        own = next(filter(None, (by_id.get(name) or by_name.get(name) for name in names)), [])
        if entry.get("style") and not style:
            own = [each for each in own if not each.style or each.style.casefold() == str(entry["style"]).casefold()]
        if not own:
            skipped.note("prediction(s) have no reference", f"{place} ({names[0]})")
            continue
        if len(own) > 1:
            choices = ", ".join(f"{each.identity()['image_id']} ({each.split})" for each in own[:3])
            raise InputError(f"{place}: {names[0]} could be {choices}; use such an id, --style or --split")
        if id(own[0]) in found:
            raise InputError(f"{place}: a second prediction for {names[0]}; the first is at {found[id(own[0])][2]}")
        found[id(own[0])] = caption, own[0], place
    if not found:
        reasons = "; ".join(skipped.lines()) or "there are none"
        raise InputError(f"{', '.join(paths)}: no prediction has a reference: {reasons}")
    skipped.report()
    if len(found) < len(records):
        log.info("scoring %s of the %s reference records", f"{len(found):,}", f"{len(records):,}")
    return [each[0] for each in found.values()], [each[1] for each in found.values()]
