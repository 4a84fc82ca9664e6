"""The prepared label, style and dense-caption files of 3M and ImageCaptioning.pytorch, read back into records."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from common.cli.errors import InputError
from common.data.json_values import LARGEST_DOCUMENT, json_values
from common.data.lines import read_lines
from common.storage.paths import note_read
from tasks.caption import splits
from tasks.caption.records import Record, texts_of
from tasks.caption.text import text_of

PER_SPLIT = "input_json", "input_label_h5", "input_label_start_idx", "input_label_end_idx", "perss_onehot_h5"


def is_encoded(path: str | None) -> bool:
    """Whether --densecap_dir names arrays of ids, rather than text."""
    return path is not None and Path(path).suffix.lower() in (".h5", ".hdf5", ".npy")


def file_sets(args: Namespace) -> list[dict[str, str]]:
    """The files that the flags name, and those of a validation split that lie beside them."""
    names = [*PER_SPLIT, *["densecap_dir"] * is_encoded(args.densecap_dir)]
    named = {name: getattr(args, name) for name in names if getattr(args, name)}
    beside = {
        name: Path(path).with_name(Path(path).name.replace("training", "validation")) for name, path in named.items()
    }
    if not all(beside[name] != Path(path) for name, path in named.items()) or not beside["input_json"].exists():
        return [named]
    return [named, {name: str(path) for name, path in beside.items()}]


def read(args: Namespace) -> tuple[list[Record], list[str]]:
    """The records, and the words in the order of their ids."""
    if not args.input_label_h5:
        raise InputError("--input_json needs --input_label_h5; for a plain caption file, use --captions")
    records: list[Record] = []
    words: list[str] = []
    for paths, split in zip(file_sets(args), (None, "val"), strict=False):
        talk = _json(paths["input_json"], args.encoding)
        maps = (_json(args.metadata_json, args.encoding) if args.metadata_json else talk) or {}
        if not isinstance(maps, dict) or "ix_to_word" not in maps:
            raise InputError(f"{args.metadata_json or paths['input_json']}: has no ix_to_word; give --metadata_json")
        words = _numbered(maps["ix_to_word"], "ix_to_word", paths["input_json"])
        styles = _numbered(maps.get("pix_to_personality", {}), "pix_to_personality", paths["input_json"])
        images = talk.get("images") if isinstance(talk, dict) else talk
        records += _records(images, paths, words, styles, split, args.train_only)
    return records, words


def _records(
    entries: Any, paths: dict[str, str], words: list[str], styles: list[str], split: str | None, train_only: bool
) -> list[Record]:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "id" in entry for entry in entries):
        raise InputError(f"{paths['input_json']}: expected a list of images, each with an id")
    size = len(entries)
    label_path = paths["input_label_h5"]
    labels = _array(label_path, "labels", 2, most=len(words))
    starts, ends = (
        _array(paths.get(flag, label_path), key, 1, size, most=len(labels) + 1)
        for flag, key in (("input_label_start_idx", "label_start_ix"), ("input_label_end_idx", "label_end_ix"))
    )
    if size and starts.min() < 1:
        raise InputError(f"{paths.get('input_label_start_idx', label_path)}: label_start_ix must count from 1")
    onehot = _array(paths["perss_onehot_h5"], "perss_onehot", 2, size) if "perss_onehot_h5" in paths else None
    dense = _array(paths["densecap_dir"], "dense_cap", 3, size, len(words)) if "densecap_dir" in paths else None

    def spelled(rows: np.ndarray) -> list[list[str]]:
        return [[words[index - 1] for index in row if index] for row in rows.tolist() if any(row)]

    records = []
    for index, entry in enumerate(entries):
        place = f"{paths['input_json']}, image {index + 1}"
        labelled = spelled(labels[starts[index] - 1 : ends[index]])  # 1-based, both ends included
        record = Record(str(entry["id"]), place, id=entry["id"], words=labelled)
        record.split = split or splits.named(entry.get("split"), place, train_only)
        whole = entry.get("sentence")
        if (
            isinstance(whole, list)
            and len(labelled) == 1 < len(whole)
            and all(isinstance(token, str) for token in whole)
        ):
            whole = [whole]  # the tokens of one caption
        record.captions = texts_of(whole, place) or [text_of(caption, any_script=False) for caption in labelled]
        record.style = str(entry["personality"]) if entry.get("personality") else None
        if onehot is not None and (column := int(onehot[index].argmax())):
            record.style = styles[column - 1] if column <= len(styles) else record.style or f"style {column}"
        elif onehot is not None and not record.style:
            raise InputError(f"{paths['perss_onehot_h5']}, row {index + 1}: marks no style, and {place} names none")
        record.dense = [" ".join(dense_words) for dense_words in spelled(dense[index])] if dense is not None else []
        records.append(record)
    return records


def _json(path: str, encoding: str) -> Any:
    values = [value for _, value in json_values(read_lines(path, encoding, LARGEST_DOCUMENT), path)]
    return values[0] if len(values) == 1 else values


def _numbered(mapping: Any, name: str, path: str) -> list[str]:
    try:
        return [str(mapping[str(number)]) for number in range(1, len(mapping) + 1)]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: {name} must map the numbers from 1 up, without gaps, to names") from error


def _array(path: str, key: str, axes: int, rows: int | None = None, most: int | None = None) -> np.ndarray:
    note_read(path)
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path, "r", locking=False) as file:
                array = file[key][()]
        else:
            array = np.load(path, allow_pickle=False)
        array = array.astype(np.int32)
    except (OSError, KeyError, ValueError, EOFError, AttributeError) as error:
        raise InputError(f"{path}: cannot be read as an HDF5 file with `{key}` or as a .npy array: {error}") from error
    if array.ndim != axes or rows not in (None, len(array)):
        wanted = f"{axes} axes" + (f" and a row for each of the {rows:,} images" if rows is not None else "")
        raise InputError(f"{path}: as `{key}` it should have {wanted}, but has the shape {array.shape}")
    if most is not None and array.size and not 0 <= array.min() <= array.max() <= most:
        raise InputError(f"{path}: `{key}` has values outside 0..{most}; is it from another preparation?")
    return array
