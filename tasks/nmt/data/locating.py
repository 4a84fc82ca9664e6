"""Which files the data flags name: themselves, in `--data_dir`, in Neutron's folders, or as the demo's."""

import glob
import itertools
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from common.cli.errors import InputError
from common.data.held_out import splits_named
from common.data.lines import COMPRESSED
from common.logs import log
from tasks.nmt import demo, text
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.neutron import flags as neutron_flags

# A set is two text files, or one of Neutron's. These are the flags' names, and the keys of a run's digests.
TRAIN_FILES = "train_src", "train_tgt", "train_data"
DEV_FILES = "dev_src", "dev_tgt", "dev_data"
DATA_FILES = *TRAIN_FILES, *DEV_FILES
LANGUAGE_CODE = re.compile("[a-z]{2}")
NEEDS_VOCABULARIES = "holds ids, so it needs the --src_vocab and --tgt_vocab that it was made with"


def locate(args: Namespace) -> dict[str, str]:
    """The path for each of DATA_FILES that is in use. Paths in `args` become absolute, for `eval` to find later."""
    for name in ("data_dir", "cache_dir", *DATA_FILES):
        if getattr(args, name):
            setattr(args, name, str(Path(getattr(args, name)).absolute()))
    files = {name: getattr(args, name) for name in DATA_FILES if getattr(args, name)}

    if args.data_dir:
        files |= _find_in_data_dir(args, files)
    elif args.data_id and not (args.train_src or args.demo_pairs):
        files.setdefault("train_data", str(neutron_flags.data_path(args, "train")))
        if not args.dev_src:
            files.setdefault("dev_data", str(neutron_flags.data_path(args, "dev")))
    elif args.demo_pairs and files.keys().isdisjoint(TRAIN_FILES):
        log.info("the training data is synthetic: simple English into a made-up language")
        files["train_src"], files["train_tgt"] = demo.write(Path(args.cache_dir), args.demo_pairs)
    if not args.data_dir:
        _infer_languages(args, files)
    _check_complete(args, files)
    return {name: files[name] for name in DATA_FILES if name in files}


def has_dev_set(files: dict[str, str]) -> bool:
    return "dev_src" in files or "dev_data" in files


def test_files(args: Namespace, files: dict[str, str]) -> list[str]:
    """`--test_data`, and the sources of all test and dev sets that lie in the data folder, used or not."""
    paths = []
    if args.test_data:
        if neutron_files.is_h5(args.test_data) and not _ids_have_a_vocabulary(args, files):
            raise InputError(f"--test_data {NEEDS_VOCABULARIES}")
        paths.append(args.test_data)
    if args.data_id and "train_data" in files and neutron_flags.data_path(args, "test").exists():
        paths.append(str(neutron_flags.data_path(args, "test")))
    if args.data_dir:
        paths += _held_out_in_data_dir(args, files)
    return paths


def _check_complete(args: Namespace, files: dict[str, str]) -> None:
    for split in ("train", "dev"):
        text_flags = f"--{split}_src and --{split}_tgt"
        has_text = f"{split}_src" in files
        h5_path = files.get(f"{split}_data")
        if has_text != (f"{split}_tgt" in files):
            raise InputError(f"give both {text_flags}: {text.TWO_FILES}")
        if has_text and h5_path:
            raise InputError(f"give {text_flags}, or Neutron's --{split}_data, but not both")
        if h5_path and Path(h5_path).exists() and not neutron_files.is_h5(h5_path):
            raise InputError(
                f"--{split}_data {h5_path}: is not Neutron's .h5 data. Give {text_flags}: {text.TWO_FILES}"
            )
    if files.keys().isdisjoint(TRAIN_FILES):
        raise InputError("no training data: give --data_dir, or --train_src and --train_tgt, or Neutron's --train_data")
    if "train_data" in files and not has_dev_set(files):
        raise InputError("--train_data needs --dev_data, or --dev_src and --dev_tgt")
    if "dev_data" in files and not _ids_have_a_vocabulary(args, files):
        raise InputError(f"--dev_data {NEEDS_VOCABULARIES}")


def _ids_have_a_vocabulary(args: Namespace, files: dict[str, str]) -> bool:
    """The ids in Neutron's data mean nothing under a vocabulary that is learned now."""
    return bool("train_data" in files or args.src_vocab or args.init_from)


def _infer_languages(args: Namespace, files: dict[str, str]) -> None:
    """From names such as `train.de.gz`, for the rules by which sentences are split."""
    for side in ("src", "tgt"):
        extension = _extension(Path(files.get(f"train_{side}", "")))
        if f"{side}_lang" not in args.given and LANGUAGE_CODE.fullmatch(extension):
            setattr(args, f"{side}_lang", extension)


def _extension(path: Path) -> str:
    """`de`, of `train.de` and of `train.de.gz`."""
    if path.suffix in COMPRESSED:
        path = path.with_suffix("")
    return path.suffix.removeprefix(".")


def _find_in_data_dir(args: Namespace, named: dict[str, str]) -> dict[str, str]:
    """The text files that no flag has `named`. A dev set may be missing, unless `--dev_set` asks for it."""
    if not Path(args.data_dir).is_dir():
        raise InputError(f"--data_dir {args.data_dir}: no such folder")
    files = {}
    for split, side in itertools.product(("train", "dev"), ("src", "tgt")):
        if f"{split}_{side}" in named or f"{split}_data" in named:
            continue
        stems = getattr(args, f"{split}_set")
        language = getattr(args, f"{side}_lang")
        path = _find_file(args.data_dir, stems, language)
        if path:
            files[f"{split}_{side}"] = path
        elif split == "train" or "dev_set" in args.typed:
            raise InputError(f"{args.data_dir}: holds no {stems[0]}.{language} (--{split}_set, --{side}_lang)")
    return files


def _find_file(folder: str, stems: Sequence[str], language: str) -> str | None:
    """`<stem>.<language>`, else the only `<stem>.*.<language>`, compressed or not, for the first stem that has one."""
    for stem, infix, compression in itertools.product(stems, ("", ".*"), ("", *COMPRESSED)):
        matches = sorted(Path(folder).glob(f"{glob.escape(stem)}{infix}.{glob.escape(language)}{compression}"))
        if len(matches) > 1:
            names = " and ".join(path.name for path in matches)
            raise InputError(f"{folder}: holds {names}; choose by a longer stem, or name the files themselves")
        if matches:
            return str(matches[0])
    return None


def _held_out_in_data_dir(args: Namespace, files: dict[str, str]) -> list[str]:
    """The source files whose name, or whose subfolder's, says test or dev."""
    candidates: list[Path] = []
    for path in Path(args.data_dir).iterdir():
        if _names_a_held_out_set(path.name):
            candidates += path.iterdir() if path.is_dir() else [path]

    train_file = Path(files.get("train_src") or files["train_data"])
    source_extensions = {args.src_lang.rpartition(".")[2]}
    if "train_data" in files or LANGUAGE_CODE.fullmatch(_extension(train_file)):  # as for --train_src train.fr
        source_extensions.add(_extension(train_file))
    sources = [path for path in sorted(candidates) if _extension(path) in source_extensions]
    return [str(path) for path in sources if path.is_file() and path != train_file]


def _names_a_held_out_set(name: str) -> bool:
    splits = splits_named(name)
    return bool(splits) and "train" not in splits and not name.startswith(".")
