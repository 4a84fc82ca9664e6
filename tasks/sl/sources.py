"""Which files the flags name: to train on, to validate on, and to keep out of training."""

import fnmatch
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.cli.errors import InputError
from common.data import cache
from common.data.held_out import splits_named
from common.logs import log
from tasks.sl import demo, metadata, reading

PATHS = "data_dir", "train_set_path", "val_set_path", "metadata_path", "value_dir", "cache_dir"


class Sources(NamedTuple):
    train: list[str]
    valid: list[str]
    test: list[str]  # also validation files that the run does not validate on


def locate(args: Namespace, first_format: int) -> Sources:
    """The paths in `args` become absolute, for `eval` to find."""
    for name in (name for name in PATHS if getattr(args, name)):
        value = getattr(args, name)
        setattr(args, name, os.path.abspath(value) if isinstance(value, str) else list(map(os.path.abspath, value)))
    valid = validation_files(args)
    train_paths = _training_paths(args)
    train = game_files(train_paths, args)

    split_of = _splits_by_name(train_paths, args)
    test = [path for path, split in split_of.items() if split == "test" and path not in valid]
    other_valid = [path for path, split in split_of.items() if split == "val" and path not in valid]
    if set(train) - {*valid, *test, *other_valid}:  # else the user asks to train on them
        test += other_valid
    if first_format == 1:  # such a run keeps its split
        return Sources(train, valid, test)
    held_out = {*valid, *test}
    if held_out.issuperset(train):
        raise InputError(
            f"{', '.join(train_paths)}: nothing is left to train on, as validation files, and files or folders that "
            "are named as a test set, are never trained on. Name other games, or rename these"
        )
    return Sources([path for path in train if path not in held_out], valid, test)


def validation_files(args: Namespace) -> list[str]:
    paths = args.val_set_path or (_matching(args, "val_set") if args.data_dir else [])
    return game_files(paths, args) if paths else []


def _training_paths(args: Namespace) -> list[str]:
    if args.train_set_path:
        return args.train_set_path
    if args.data_dir:
        return _matching(args, "train_set") or [args.data_dir]
    if not args.demo_games:
        raise InputError("no games to train on: give --data_dir or --train_set_path")
    log.info("the games are synthetic: a scripted bot played them")
    return [demo.write(Path(args.cache_dir), args.demo_games)]


def _matching(args: Namespace, flag: str) -> list[str]:
    if not os.path.isdir(args.data_dir):
        raise InputError(f"--data_dir {args.data_dir}: no such folder; name files with --train_set_path")
    patterns = getattr(args, flag)
    ignored = _not_games(args)
    names = [name for name in sorted(os.listdir(args.data_dir)) if os.path.join(args.data_dir, name) not in ignored]
    matches = [name for pattern in patterns for name in names if fnmatch.fnmatch(name.lower(), pattern.lower())]
    if not matches and flag in args.typed:
        raise InputError(f"{args.data_dir}: holds nothing named {' or '.join(patterns)} (--{flag})")
    return [os.path.join(args.data_dir, name) for name in matches]


def _not_games(args: Namespace) -> list[str]:
    return [path for path in (args.cache_dir, args.value_dir, args.metadata_path) if path]


def game_files(paths: Sequence[str], args: Namespace) -> list[str]:
    files, others = reading.list_files(paths, _not_games(args))
    if not files:
        raise InputError(f"{', '.join(paths)}: holds no .json, .jsonl, .ndjson or .txt file, plain or compressed")
    if others:
        log.info("passed over %d files that are not named as games, such as %s", len(others), others[0])
    return files


def _splits_by_name(train_paths: Sequence[str], args: Namespace) -> dict[str, str | None]:
    """Of the training files and all others in `data_dir`."""
    split_of = {}
    if args.data_dir:
        for path in reading.list_files([args.data_dir], _not_games(args))[0]:
            split_of[path] = _split_named(path, args.data_dir)
    if args.train_set_path:
        # The folders that all paths share tell no split from another, nor do those of the place where the user works.
        shared = os.path.commonpath([os.path.dirname(path) for path in train_paths])
        workplaces = os.getcwd(), os.path.abspath(os.path.expanduser("~")), "/dev/shm"
        for named in train_paths:
            root = max(shared, *(os.path.commonpath([named, place]) for place in workplaces), key=len)
            for path in reading.list_files([named], _not_games(args))[0]:
                split_of[path] = split_of.get(path) or _split_named(path, root)
    return split_of


def _split_named(path: str, root: str) -> str | None:
    """By the file's name and those of its folders below `root`. A name such as `train_without_test` means train."""
    named = [splits_named(part) for part in Path(path).relative_to(root).parts]
    splits = {split for words in named for split in ({"train"} if "train" in words else words)}
    return next((split for split in ("test", "val", "train") if split in splits), None)


def scored_files(paths: Sequence[str], args: Namespace) -> list[str]:
    """For `eval --input`: a folder of several splits has no one score."""
    for folder in filter(os.path.isdir, paths):
        files = reading.list_files([folder], _not_games(args))[0]
        example_of = {split: path for path in files if (split := _split_named(path, folder))}
        if len(example_of) > 1:
            raise InputError(
                f"--input {folder}: holds several splits ({', '.join(example_of.values())}); name the files to score"
            )
    return game_files(paths, args)


def digests(args: Namespace, sources: Sources, first_format: int) -> dict[str, str | None]:
    cache_dir = Path(args.cache_dir)
    named = {
        "train_set_path": sources.train,
        "val_set_path": sources.valid,
        "the test set": sources.test if first_format > 1 else [],
        "metadata_path": [args.metadata_path] if args.metadata_path else [],
    }
    digest_of: dict[str, str | None] = {
        name: cache.key_of([cache.digest(path, cache_dir) for path in files]) for name, files in named.items() if files
    }
    if args.value_dir:
        digest_of["value_dir"] = metadata.value_files(args.value_dir, cache_dir)[1]
    return digest_of
