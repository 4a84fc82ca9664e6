"""Which files the flags name: to train on, to validate on, and to keep out of training."""

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli.errors import InputError
from common.data import cache, held_out
from common.logs import log
from common.storage import checkpoints, paths
from tasks.mrp import demo

FLAG_OF_SPLIT = {"train": "train_data", "val": "dev_data", "test": "test_data"}
PATHS = "data_dir", *FLAG_OF_SPLIT.values(), "companion", "valency_lexicon"
_NOT_DATA = re.compile(r"^\.|~$|\.(bak|old|orig|tmp|log|md|py|sh|yaml|zip)$|pred(ict\w*|s)?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Files:
    train_data: list[str]
    dev_data: list[str]
    test_data: list[str]
    companion: list[str]
    valency_lexicon: list[str]
    unused_held_out: list[str]  # validation and test files of `data_dir` that this run neither scores nor parses
    encoding: str
    first_format: int  # of the run; in format 1, dev and test sentences were not taken out of the training graphs

    def digests(self, names: Sequence[str], cache_dir: str) -> dict[str, str | None]:
        """One for each of these fields that has files."""
        return {
            name: cache.key_of([cache.digest(path, Path(cache_dir)) for path in getattr(self, name)])
            for name in names
            if getattr(self, name)
        }


def locate(args: Namespace, first_format: int = checkpoints.FORMAT_VERSION) -> Files:
    """The files that flags name; for a flag that names none, those of `data_dir`, or of the demo."""
    folder = args.data_dir and Path(args.data_dir)
    if not (folder or args.train_data):
        if not args.demo_sentences:
            raise InputError("name the graphs to train on: --train_data, or --data_dir")
        folder = demo.write(Path(args.cache_dir), args.demo_sentences)
        log.info("the data is synthetic: a small grammar of English, with AMR-like graphs")
    roles = _roles_in(folder, args.frameworks) if folder else {}
    chosen = {}
    for name in (*FLAG_OF_SPLIT.values(), "companion"):
        chosen[name] = getattr(args, name) or [path for path, role in roles.items() if role == name]
        if chosen[name] and args.data_dir and not getattr(args, name):
            log.info("%s: %s", name, ", ".join(chosen[name]))
    if not chosen["train_data"]:
        raise InputError(f"{folder}: has no file with `train` in its name, nor the shared task's 2020/cf/training")
    if first_format > 1:
        _check_no_test_set([Path(path) for path in chosen["train_data"]])
    used = {Path(path).resolve() for files in chosen.values() for path in files}
    unused = [
        path
        for path, role in roles.items()
        if role in ("test_data", "held_out") or (role == "dev_data" and Path(path).resolve() not in used)
        if path not in chosen["test_data"]
    ]
    lexicon = [args.valency_lexicon] if args.valency_lexicon else []
    return Files(
        **chosen, valency_lexicon=lexicon, unused_held_out=unused, encoding=args.encoding, first_format=first_format
    )


def _check_no_test_set(training: Sequence[Path]) -> None:
    """As after `--train_data bank/*` or `bank/*/*`. A name that all the files share tells nothing."""
    by_name = [path for path in training if held_out.splits_named(path.name) == {"test"}]
    by_folder = [path for path in training if held_out.SPLITS.get(path.parent.name.lower()) == "test"]
    for named in (by_name, by_folder):
        if 0 < len(named) < len(training):
            raise InputError(f"--train_data {named[0]}: is named as a test set; give it as --test_data, or rename it")


def _roles_in(folder: Path, frameworks: Sequence[str] | None) -> dict[str, str | None]:
    """For each file of the folder: the flag that it stands for, `held_out`, or None."""
    if not folder.is_dir():
        raise InputError(f"--data_dir {folder}: no such folder")
    shared_task = sorted(path for pattern in ("2020/c[fl]/*/*.mrp*", "c[fl]/*/*.mrp*") for path in folder.glob(pattern))
    in_split_folders = (path for path in folder.glob("*/*") if path.parent.name.lower() in held_out.SPLITS)
    roles = {}
    for path in shared_task or sorted([*folder.iterdir(), *in_split_folders]):
        if not path.is_file() or _NOT_DATA.search(path.name):
            continue
        roles[str(path)] = _role_in_shared_task(path, frameworks) if shared_task else _role_by_name(path, folder)
        if roles[str(path)]:
            paths.note_read(path, "--data_dir")
    return roles


def _role_by_name(path: Path, folder: Path) -> str | None:
    name = " ".join(path.relative_to(folder).parts)
    if "companion" in name.lower():
        return "companion"
    splits = held_out.splits_named(re.sub("evaluation", "test", name, flags=re.IGNORECASE))
    roles = [flag for split, flag in FLAG_OF_SPLIT.items() if split in splits]
    if len(roles) > 1:
        raise InputError(f"{path}: could be --{roles[0]} or --{roles[1]}; name the files with those flags instead")
    return roles[0] if roles else None


def _role_in_shared_task(path: Path, frameworks: Sequence[str] | None) -> str | None:
    """Its folders also have parser input beside gold graphs, alignments, and PERIN's splits of a training file."""
    folder = path.parent.name
    name = path.name.split(".")[0]
    if folder == "companion":
        return None if name in ("jamr", "isi", "boxer") else folder
    if (name, folder) == ("input", "evaluation"):
        return "test_data"
    if name == "input" or (frameworks and name not in {pair.partition(":")[0] for pair in frameworks}):
        return None
    if folder == "evaluation":
        return "held_out"
    if folder == "validation" or "_val.mrp" in path.name:
        return "dev_data"
    was_split = path.with_name(path.name.replace(".mrp", "_train.mrp")).exists()
    return "train_data" if folder == "training" and not was_split else None
