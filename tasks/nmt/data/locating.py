"""Which files the data flags name: themselves, in `--data_dir`, in Neutron's folders, or as the demo's."""

import re
from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from common.cli.errors import InputError
from common.logs import log
from tasks.nmt import columns, demo, tags, text
from tasks.nmt.data import folders
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.neutron import flags as neutron_flags
from tasks.nmt.tags import for_each
from tasks.nmt.text import TextFile

# A set is two text files, or one of Neutron's. These are the flags' names, and the keys of a run's digests.
TRAIN_FILES = "train_src", "train_tgt", "train_data"
DEV_FILES = "dev_src", "dev_tgt", "dev_data"
DATA_FILES = *TRAIN_FILES, *DEV_FILES
LANGUAGE_CODE = re.compile("[a-z]{2,3}")
NO_LANGUAGES = {"src", "tgt", "trg", "txt", "tok", "bpe", "spm", "raw", "out", "hyp", "ref", "bt", "h5", "tsv", "csv"}
NEEDS_VOCABULARIES = "holds ids, so it needs the --src_vocab and --tgt_vocab that it was made with"

Paths = dict[str, list[str]]  # by flag


class TextSet(NamedTuple):
    """A training corpus or a dev set."""

    files: list[TextFile]  # the source and the target, or one file of Neutron's
    tag: str | None


class Located(NamedTuple):
    corpora: list[TextSet]
    dev_sets: list[TextSet]  # none, if they are to be held out of the corpora

    @property
    def is_neutron(self) -> bool:
        return len(self.corpora[0].files) == 1

    def by_flag(self) -> dict[str, list[TextFile]]:
        """The files of each of DATA_FILES that is in use."""
        files: dict[str, list[TextFile]] = {}
        for (*text_flags, neutron_flag), sets in [(TRAIN_FILES, self.corpora), (DEV_FILES, self.dev_sets)]:
            for text_set in sets:
                flags = text_flags if len(text_set.files) == 2 else [neutron_flag]
                for flag, file in zip(flags, text_set.files, strict=True):
                    files.setdefault(flag, []).append(file)
        return files


def locate(args: Namespace, known_tags: Collection[str] = ()) -> Located:
    """Paths in `args` become absolute, for `eval` to find later, and languages and tags are filled in.

    `known_tags` are those of the model that training starts from.
    """
    paths = _named_paths(args)
    if args.data_dir:
        paths |= folders.find_sets(args, paths)
    elif args.data_id and not (args.train_src or args.demo_pairs):
        paths.setdefault("train_data", [str(neutron_flags.data_path(args, "train"))])
        if not args.dev_src:
            paths.setdefault("dev_data", [str(neutron_flags.data_path(args, "dev"))])
    elif args.demo_pairs and paths.keys().isdisjoint(TRAIN_FILES):
        log.info("the training data is synthetic: simple English into a made-up language")
        source, target = demo.write(Path(args.cache_dir), args.demo_pairs)
        paths |= {"train_src": [source], "train_tgt": [target]}
    if not args.data_dir:
        _infer_languages(args, paths)
    _check_complete(args, paths)

    corpora = _corpora(args, paths, known_tags)
    return Located(corpora, dev_sets(args, paths, [corpus.tag for corpus in corpora]))


def dev_sets(args: Namespace, paths: Paths, corpus_tags: Sequence[str | None]) -> list[TextSet]:
    if "dev_data" in paths:
        (tag,) = for_each(args.dev_tags or [tags.usual(corpus_tags, "dev_tags")], 1, "dev_tags", "dev set")
        return [TextSet([TextFile(paths["dev_data"][0])], tag)]
    if "dev_src" not in paths:
        if args.dev_tags:
            raise InputError("--dev_tags needs --dev_src; pairs that are held out keep the tag of their corpus")
        return []

    sources = paths["dev_src"]
    targets = paths.get("dev_tgt") or _tables(sources, "dev", args)
    count = max(len(sources), len(targets), len(args.dev_tags or ()))
    if count == 1 and sources == targets and len(set(args.tgt_lang)) > 1:  # one table of all the languages
        count = len(args.tgt_lang)
    sources = for_each(sources, count, "dev_src", "dev sets")
    targets = for_each(targets, count, "dev_tgt", "dev sets")
    languages = args.tgt_lang if len(args.tgt_lang) == count else [None] * count
    dev_tags = for_each(args.dev_tags or _usual_dev_tags(targets, corpus_tags), count, "dev_tags", "dev sets")
    sets = [_text_set(args, *parts) for parts in zip(sources, targets, languages, dev_tags, strict=True)]
    return [text_set for index, text_set in enumerate(sets) if text_set not in sets[:index]]


def test_files(args: Namespace, located: Located) -> list[TextFile]:
    """`--test_data`, and the test and dev sets in the data folders, used or not.

    These are their sources; and with several corpora, their references too.
    """
    with_targets = len(located.corpora) > 1
    paths = list(args.test_data or ())
    if any(map(neutron_files.is_h5, paths)) and not _ids_have_a_vocabulary(args, located.is_neutron):
        raise InputError(f"--test_data {NEEDS_VOCABULARIES}")
    if args.data_id and located.is_neutron and neutron_flags.data_path(args, "test").exists():
        paths.append(str(neutron_flags.data_path(args, "test")))
    paths += folders.held_out_paths(args, [corpus.files for corpus in located.corpora], with_targets)

    files = [text.source_file(path, args) for path in paths]
    if with_targets:
        tables = [file.path for file in files if not neutron_files.is_h5(file.path) and file.is_table]
        targets = [TextFile(path, args.encoding, part.files[1].column) for path in tables for part in located.corpora]
        files += filter(folders.has_its_column, targets)
    return files


def _named_paths(args: Namespace) -> Paths:
    for name in ("data_dir", "cache_dir", *DATA_FILES):
        value = getattr(args, name)
        if isinstance(value, list):
            setattr(args, name, [str(Path(path).absolute()) for path in value])
        elif value:
            setattr(args, name, str(Path(value).absolute()))
    return paths_of(args, DATA_FILES)


def paths_of(args: Namespace, flags: Sequence[str]) -> Paths:
    values = {name: getattr(args, name) for name in flags}
    return {name: value if isinstance(value, list) else [value] for name, value in values.items() if value}


def _corpora(args: Namespace, paths: Paths, known_tags: Collection[str]) -> list[TextSet]:
    if "train_data" in paths:
        (tag,) = for_each(args.corpus_tags or [None], 1, "corpus_tags", "corpus")
        return [TextSet([TextFile(paths["train_data"][0])], tag)]

    sources = paths["train_src"]
    targets = paths.get("train_tgt") or _tables(sources, "train", args)
    count = max(len(sources), len(targets), len(args.tgt_lang))
    sources = for_each(sources, count, "train_src", "corpora")
    targets = for_each(targets, count, "train_tgt", "corpora")
    languages = for_each(args.tgt_lang, count, "tgt_lang", "corpora")
    if not args.corpus_tags and (len(set(languages)) > 1 or languages[0] in known_tags):
        args.corpus_tags = languages  # else nothing would tell the model which language to write
    corpus_tags = for_each(args.corpus_tags or [None], count, "corpus_tags", "corpora")
    return [_text_set(args, *parts) for parts in zip(sources, targets, languages, corpus_tags, strict=True)]


def _text_set(args: Namespace, source: str, target: str, language: str | None, tag: str | None) -> TextSet:
    return TextSet([text.source_file(source, args), text.target_file(target, args, tag, language)], tag)


def _tables(paths: list[str], split: str, args: Namespace) -> list[str]:
    """Sources that were given no targets, and so must hold them too."""
    for path in paths:
        if Path(path).exists() and not text.source_file(path, args).is_table:
            raise InputError(f"{path}: needs its translation as --{split}_tgt; {text.TWO_FILES}")
    return paths


def _usual_dev_tags(targets: Sequence[str], corpus_tags: Sequence[str | None]) -> list[str | None]:
    """By the targets' names, as `dev.de` has the tag `de`; else as their corpora's, or as `predict` would choose."""
    extensions: list[str | None] = [columns.extension(path) for path in targets]
    if set(extensions) <= set(corpus_tags):
        return extensions
    if len(targets) == len(corpus_tags) and None not in corpus_tags:
        return list(corpus_tags)
    return [tags.usual(corpus_tags, "dev_tags")]


def _check_complete(args: Namespace, paths: Paths) -> None:
    for split in ("train", "dev"):
        text_flags = f"--{split}_src and --{split}_tgt"
        has_text = f"{split}_src" in paths
        if f"{split}_tgt" in paths and not has_text:
            raise InputError(f"give both {text_flags}: {text.TWO_FILES}")
        for path in paths.get(f"{split}_data", ()):
            if has_text:
                raise InputError(f"give {text_flags}, or Neutron's --{split}_data, but not both")
            if Path(path).exists() and not neutron_files.is_h5(path):
                raise InputError(f"--{split}_data {path}: is not Neutron's .h5 data; text or a table is --{split}_src")
    if paths.keys().isdisjoint(TRAIN_FILES):
        raise InputError("no training data: give --data_dir, or --train_src and --train_tgt, or Neutron's --train_data")
    if "train_data" in paths and paths.keys().isdisjoint(DEV_FILES):
        raise InputError("--train_data needs --dev_data, or --dev_src and --dev_tgt")
    if "dev_data" in paths and not _ids_have_a_vocabulary(args, "train_data" in paths):
        raise InputError(f"--dev_data {NEEDS_VOCABULARIES}")


def _ids_have_a_vocabulary(args: Namespace, trains_on_ids: bool) -> bool:
    """The ids in Neutron's data mean nothing under a vocabulary that is learned now."""
    return bool(trains_on_ids or args.src_vocab or args.init_from)


def _infer_languages(args: Namespace, paths: Paths) -> None:
    """From names such as `train.de.gz`: the source's for its rules of sentences, and the targets' for their tags."""
    if "src_lang" not in args.given and (languages := _languages_of(paths.get("train_src", [])[:1])):
        args.src_lang = languages[0]
    if "tgt_lang" not in args.given and (languages := _languages_of(paths.get("train_tgt", []))):
        args.tgt_lang = languages


def _languages_of(paths: Sequence[str]) -> list[str]:
    """Empty unless every name ends in a language's code."""
    extensions = [columns.extension(path) for path in paths]
    are_codes = all(map(LANGUAGE_CODE.fullmatch, extensions)) and NO_LANGUAGES.isdisjoint(extensions)
    return extensions if are_codes else []
