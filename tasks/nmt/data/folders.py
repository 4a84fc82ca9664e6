"""The sets that lie in `--data_dir`, as `<set>.<language>` or as one table, `<set>.tsv`."""

import glob
import itertools
from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path

from common.cli.errors import InputError
from common.data.held_out import splits_named
from common.data.lines import COMPRESSED
from tasks.nmt import columns, text
from tasks.nmt.tags import for_each
from tasks.nmt.text import TextFile


def find_sets(args: Namespace, named: Collection[str]) -> dict[str, list[str]]:
    """The paths for the flags that are not `named`, one for each folder or target language.

    A dev set may be missing, unless `--dev_set` asks for it.
    """
    count = max(len(args.data_dir), len(args.tgt_lang))
    folders = for_each(args.data_dir, count, "data_dir", "target languages")
    target_languages = for_each(args.tgt_lang, count, "tgt_lang", "folders")
    paths: dict[str, list[str]] = {}
    for folder, target_language in zip(folders, target_languages, strict=True):
        if not Path(folder).is_dir():
            raise InputError(f"--data_dir {folder}: no such folder")
        for split in ("train", "dev"):
            if f"{split}_data" not in named:
                for flag, path in _find_set(args, folder, split, target_language, named).items():
                    paths.setdefault(flag, []).append(path)
    return paths


def _find_set(args: Namespace, folder: str, split: str, target_language: str, named: Collection[str]) -> dict[str, str]:
    stems = getattr(args, f"{split}_set")
    languages = {f"{split}_src": args.src_lang, f"{split}_tgt": target_language}
    named_sources = getattr(args, f"{split}_src") or ()
    if named_sources and all(text.source_file(path, args).is_table for path in named_sources):
        return {}
    found = {flag: _find_file(folder, stems, [name]) for flag, name in languages.items() if flag not in named}
    if len(found) == 2 and not any(found.values()):
        found = dict.fromkeys(found, _find_file(folder, stems, columns.EXTENSIONS))

    is_needed = split == "train" or "dev_set" in args.typed or any(found.values())
    for flag, path in found.items():
        if is_needed and not path:
            side = flag.removeprefix(f"{split}_")
            raise InputError(f"{folder}: holds no {stems[0]}.{languages[flag]} (--{split}_set, --{side}_lang)")
    return {flag: path for flag, path in found.items() if path}


def _find_file(folder: str, stems: Sequence[str], extensions: Sequence[str]) -> str | None:
    """`<stem>.<extension>`, else the only `<stem>.*.<extension>`, compressed or not, for the first stem with one."""
    for stem, infix, compression in itertools.product(stems, ("", ".*"), ("", *COMPRESSED)):
        patterns = [f"{glob.escape(stem)}{infix}.{glob.escape(extension)}{compression}" for extension in extensions]
        matches = sorted(path for pattern in patterns for path in Path(folder).glob(pattern))
        if len(matches) > 1:
            names = " and ".join(path.name for path in matches)
            raise InputError(f"{folder}: holds {names}; choose by a longer stem, or name the files themselves")
        if matches:
            return str(matches[0])
    return None


def held_out_paths(args: Namespace, corpora: Sequence[Sequence[TextFile]], with_targets: bool) -> list[str]:
    """The source files and tables whose name, or whose subfolder's, says test or dev; and perhaps the target files."""
    candidates: list[Path] = []
    for folder in dict.fromkeys(args.data_dir or ()):
        for path in Path(folder).iterdir():
            if _names_a_held_out_set(path.name):
                candidates += path.iterdir() if path.is_dir() else [path]

    training_paths = {Path(file.path) for files in corpora for file in files}
    languages = [args.src_lang, *args.tgt_lang] if with_targets else [args.src_lang]
    extensions = {language.rpartition(".")[2] for language in languages}
    for files in corpora:  # as for --train_src train.fr
        of_corpus = {columns.extension(file.path) for file in (files if with_targets else files[:1])}
        extensions |= {extension for extension in of_corpus if len(extension) == 2 or extension in columns.EXTENSIONS}

    def holds_sentences(path: Path) -> bool:
        extension = columns.extension(path)
        may_be_a_table = extension.lower() in columns.EXTENSIONS
        return extension in extensions or (may_be_a_table and has_its_column(text.source_file(str(path), args)))

    files_found = [path for path in sorted(candidates) if path.is_file() and path not in training_paths]
    return [str(path) for path in files_found if holds_sentences(path)]


def has_its_column(file: TextFile) -> bool:
    """Unlike a table of something else, such as scores."""
    try:
        return bool(file.column_name())
    except InputError:
        return False


def _names_a_held_out_set(name: str) -> bool:
    splits = splits_named(name)
    return bool(splits) and "train" not in splits and not name.startswith(".")
