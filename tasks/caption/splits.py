"""Which split a record is in, where it does not say so itself; and which records a score is of."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from common.cli.errors import InputError
from common.data import cache, held_out
from common.data.held_out import SPLITS
from common.logs import log
from tasks.caption.records import Record

ALL = "all"  # as --split
REPLACED = "val, replaced by --val_captions"
HELD_OUT = {"val": "the validation set", REPLACED: "the validation set", "test": "the test set"}
_FOLDER = re.compile(r"([a-z]+?)[-_ ]?(set|data|split|images|photos|\d*)")


def named(word: object, place: str, train_only: bool = False) -> str | None:
    """The split that a record's own field means. With `train_only`, Karpathy's `restval` is a split of its own."""
    word = "" if word is None else str(word).strip().lower()
    if word and word not in SPLITS:
        raise InputError(
            f"{place}: the split {word[:40]!r} is none of train, val, test and their usual other names; "
            "--split_column names the column that holds the split, or is `off`"
        )
    return word if train_only and word == "restval" else SPLITS.get(word)


def of_folder(name: str) -> str | None:
    """The split that is the whole of a folder's name, as in `test`, `val2014` or `train_images`."""
    match = _FOLDER.fullmatch(name.lower())
    return SPLITS.get(match[1]) if match else None


def of_file(path: Path, others: Sequence[Path] = ()) -> str | None:
    """By its name, else by its folder's. Any work may lie in `~/dev`, so a folder needs others to differ from."""
    if len(in_name := held_out.splits_named(path.name)) == 1:
        return in_name.pop()
    folders = Path(os.path.abspath(path)).parents
    if any(Path(os.path.abspath(other)).parent != folders[0] for other in others) and of_folder(folders[0].name):
        return of_folder(folders[0].name)
    for folder in folders[:2]:
        if split := of_folder(folder.name):
            with contextlib.suppress(OSError):
                if {of_folder(other.name) for other in folder.parent.iterdir() if other.is_dir()} - {None, split}:
                    return split
    return None


def of_file_in_format_1(path: Path) -> str | None:
    """A stored run keeps its split, which knew fewer words and no folders."""
    words = set(re.findall("[a-z]+", path.name.lower())) - {"development", "tst", "devtest", "newstest", "heldout"}
    in_name = {SPLITS[word] for word in words if word in SPLITS}
    return in_name.pop() if len(in_name) == 1 else None


def set_by_photo_folders(records: Sequence[Record], folders_of: dict[str, Sequence[str]]) -> None:
    """Photos that no record gives a split take their folder's, if they lie in a training folder and in another."""
    placed = {record.image for record in records if record.split}
    split_of = {
        image: next(filter(None, map(of_folder, reversed(folders))), None)
        for image, folders in folders_of.items()
        if image not in placed
    }
    if "train" in split_of.values() and not HELD_OUT.keys().isdisjoint(split_of.values()):
        log.info("the captions of %s photos name no split, so their folders give it", f"{len(split_of):,}")
        for record in records:
            record.split = record.split or split_of.get(record.image)


def hold_out(records: Sequence[Record], share: float) -> int:
    """If nothing is for validation, make it so for some photos, chosen by name alone. Says for how many."""
    names = {record.image for record in records if record.split == "train"}
    if not share or len(names) < 2 or any(record.split == "val" for record in records):
        return 0
    count = min(len(names) - 1, max(2, round(share * len(names))))
    chosen = set(held_out.choose(names, cache.key_of, count))
    for record in records:
        if record.split == "train" and record.image in chosen:
            record.split = "val"
    return count


def chosen(records: Sequence[Record], split: str | None) -> list[Record]:
    return [record for record in records if split in (None, ALL, record.split)]


def check_one(records: Sequence[Record], origin: str) -> None:
    """A score over training and test photos together means nothing."""
    splits = sorted({str(record.split) for record in records})
    if len(splits) > 1:
        raise InputError(
            f"{origin}: has photos of the splits {', '.join(splits)}; choose one with --split, or give --split {ALL}"
        )
