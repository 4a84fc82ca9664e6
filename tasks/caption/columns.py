"""Which field of a caption file is the photo, the caption, the style and the split."""

import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

from common.cli.errors import InputError
from common.data.held_out import SPLITS
from common.data.skipped import Skipped
from tasks.caption import splits
from tasks.caption.entries import Entry, key_of, photo_name
from tasks.caption.records import Record, texts_of

# The usual names of each field, the preferred first.
IMAGE = ("image", "file_name", "filename", "image_hash", "image_name", "image_path", "file_path", "photo", "file",
         "path", "img", "image_id", "id")  # fmt: skip
CAPTIONS = [
    re.compile(rf"({names})_?\d*")
    for names in ("captions?|references?", "comments?|additional_comments", "sentences?", "text", "description")
]
STYLE = "style", "personality"
DENSE = re.compile(r"dense(_?captions?)?_?\d*")
FAILED_COMMENTS = "[DISCONNECT]", "[TIMEOUT]", "[RETURNED]"  # PERSONALITY-CAPTIONS' marks
FLAGS = "image_column", "caption_column", "style_column", "split_column"
OFF = "off"  # as the style's or the split's column


class Options(NamedTuple):
    """How to read caption files. A file that lacks a named column is read by the usual names."""

    encoding: str = "utf-8"
    image_column: Sequence[str] = ()
    caption_column: Sequence[str] = ()
    style_column: Sequence[str] = ()
    split_column: Sequence[str] = ()
    required: Sequence[str] = ()  # those of the four flags whose columns some file must have
    train_only: bool = False
    format_1: bool = False  # a run that began in it keeps its split, which only `split` and a file's name gave

    @classmethod
    def of(cls, args: Namespace, format_1: bool = False) -> "Options":
        names = {}
        for flag in FLAGS:
            value = getattr(args, flag) or []
            names[flag] = [key_of(name) for name in ([value] if isinstance(value, str) else value)]
        required = [flag for flag in FLAGS if flag in args.given]
        return cls(args.encoding, **names, required=required, train_only=args.train_only, format_1=format_1)

    @property
    def image_keys(self) -> list[str]:
        return [*self.image_column, *IMAGE]

    def check_found(self, keys: set[str], origin: str) -> None:
        for flag in self.required:
            if lacking := sorted(set(getattr(self, flag)) - keys - {OFF}):
                raise InputError(f"--{flag} {lacking[0]}: {origin} has only the columns {', '.join(sorted(keys))}")


class Columns:
    """Turns the entries of one file into records, and notes in `roles` how each field was taken."""

    def __init__(self, entries: Sequence[Entry], options: Options, skipped: Skipped) -> None:
        self.options = options
        self.skipped = skipped
        self.roles: dict[str, str | None] = dict.fromkeys(key for _, entry in entries for key in entry)
        self.style_keys = self._named(options.style_column) or STYLE
        self.split_key = min(self._named(options.split_column), default=None) or self._split_key(entries)

    def _named(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key in self.roles or key == OFF]

    def _split_key(self, entries: Sequence[Entry]) -> str:
        """`split`, or else the field most of whose values are words for splits."""
        if "split" in self.roles or self.options.format_1:
            return "split"
        votes: dict[str, int] = {}
        for _, entry in entries:
            for key, value in entry.items():
                if isinstance(value, str) and value.strip():
                    votes[key] = votes.get(key, 0) + (1 if value.strip().lower() in SPLITS else -1)
        taken = {*self.options.image_keys, *self.caption_keys(self.roles), *self.style_keys}
        keys = [key for key in votes if votes[key] > 0 and key not in taken]
        if len(keys) > 1:
            raise InputError(f"{entries[0][0]}: `{keys[0]}` or `{keys[1]}` could be the split; give --split_column")
        return keys[0] if keys else "split"

    def caption_keys(self, entry: dict[str, Any]) -> list[str]:
        if named := [key for key in self.options.caption_column if key in entry]:
            return named
        return next(filter(None, (list(filter(names.fullmatch, entry)) for names in CAPTIONS)), [])

    def _first(self, entry: dict[str, Any], keys: Sequence[str], role: str) -> Any:
        for key in keys:
            if entry.get(key) not in (None, ""):
                self.roles[key] = role
                return entry[key]
        return None

    def photo(self, entry: dict[str, Any], place: str) -> str:
        named = [key for key in self.options.image_column if key in entry]
        image = self._first(entry, named or IMAGE, "photo")
        if not isinstance(image, str | int) or not str(image).strip():
            raise InputError(f"{place}: names no photo; expected one of {', '.join(IMAGE[:5])}, or --image_column")
        image = photo_name(str(image))
        if not named and "image_hash" not in entry and (folder := self._first(entry, ["filepath"], "folder")):
            return f"{folder}/{entry.get('filename', image)}"  # Karpathy
        return image

    def record(self, entry: dict[str, Any], place: str) -> Record:
        record = Record(self.photo(entry, place), place)
        style = self._first(entry, self.style_keys, "style")
        if not isinstance(style, str | int | None):
            raise InputError(f"{place}: a style must be a name, not {str(style)[:40]}")
        if style == entry.get("personality") == "Earnest":
            style = "Earnest (Enthusiastic)"
        record.style = None if style is None else str(style).strip() or None
        record.split = splits.named(self._first(entry, [self.split_key], "split"), place, self.options.train_only)
        for key in self.caption_keys(entry):
            self.roles[key] = "caption"
            for caption in texts_of(entry[key], place):
                if any(mark in caption for mark in FAILED_COMMENTS):
                    self.skipped.note("comment(s) marked as not given were skipped", place)
                else:
                    record.captions.append(caption)
        for key in filter(DENSE.fullmatch, entry):
            self.roles[key] = "dense caption"
            record.dense += texts_of(entry[key], place)
        if "image_hash" in entry:
            record.id = str(entry["image_hash"])
        elif entry.get("cocoid") is not None or "file_name" in entry or "imgid" in entry:
            ids = (entry[key] for key in ("cocoid", "id", "imgid") if isinstance(entry.get(key), str | int))
            record.id = next(ids, None)
        return record

    @property
    def unused(self) -> list[str]:
        return [key[:40] for key, role in self.roles.items() if key and not role]

    def describe(self) -> str:
        taken = ", ".join(f"`{key[:40]}` as the {role}" for key, role in self.roles.items() if role)
        if not self.unused:
            return taken
        flags = "--image_column, --caption_column, --style_column and --split_column"
        return f"{taken}; not used: {', '.join(self.unused[:12])} (see {flags})"
