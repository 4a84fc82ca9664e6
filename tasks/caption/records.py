"""A record: the captions of one photo in one style."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.cli.errors import InputError

LONGEST_CAPTION = 10_000  # characters
PLAIN_STYLE = "factual"  # of captions without a style, among others that have one


@dataclass
class Record:
    image: str
    place: str  # where it was read, for messages
    captions: list[str] = field(default_factory=list)
    style: str | None = None
    split: str | None = None
    dense: list[str] = field(default_factory=list)
    id: str | int | None = None  # the layout's own, if it has one beside the photo's name
    words: list[list[str]] | None = None  # the captions as tokens; a prepared label file brings its own
    folder: Path | None = None  # of its caption file

    @property
    def feature_id(self) -> str:
        """Its name among features that were extracted elsewhere."""
        return str(self.image if self.id is None else self.id)

    def identity(self) -> dict[str, Any]:
        name = self.image if self.id is None else self.id
        return {"image_id": f"{name}_{self.style}" if self.style else name, "image": self.image, "style": self.style}


def merged(records: Iterable[Record]) -> list[Record]:
    """One record for each photo, style and split. One that names no split goes with its photo, else into training."""
    records = list(records)
    styled = any(record.style for record in records)
    split_of = {record.image: record.split for record in reversed(records) if record.split}
    spellings: dict[str, str] = {}
    firsts: dict[tuple[str, str | None, str], Record] = {}
    for record in records:
        style = unicodedata.normalize("NFKC", record.style or PLAIN_STYLE)
        record.style = spellings.setdefault(style.casefold(), style) if styled else None
        record.split = record.split or split_of.get(record.image, "train")
        first = firsts.setdefault((record.image, record.style, record.split), record)
        if first is not record:
            first.captions += record.captions
            first.dense = first.dense or record.dense
            first.words = None if first.words is None or record.words is None else first.words + record.words
    return list(firsts.values())


def texts_of(value: Any, place: str) -> list[str]:
    """A caption or a list of them; each is text, a list of tokens, or an object with `raw` or `tokens`."""
    texts = []
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, dict):
            text = next((text[key] for key in ("raw", "caption", "tokens") if key in text), text)
        if isinstance(text, list) and all(isinstance(token, str) for token in text):
            text = " ".join(text)
        if text is not None and not isinstance(text, str):
            raise InputError(f"{place}: a caption must be text, not {str(text)[:40]}")
        if text and len(text) > LONGEST_CAPTION:
            raise InputError(f"{place}: a caption is longer than the limit of {LONGEST_CAPTION:,} characters")
        if text and text.strip():
            texts.append(" ".join(text.split()))
    return texts
