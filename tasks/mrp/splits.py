"""Which graphs are trained on, validated on and tested on: finding the files, and keeping held-out sentences apart."""

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli.errors import InputError
from common.data import cache, held_out
from common.data.held_out import HeldOut
from common.data.skipped import Skipped
from common.logs import log
from common.storage import checkpoints, paths, stored
from tasks.mrp import demo, reading, tokens
from tasks.mrp.graphs import Graph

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
    folder, name = path.parent.name, path.name.split(".")[0]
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


def _content(sentence: str | None) -> str:
    """Two graphs are one example if the parser is given the same words, whatever their ids and frameworks."""
    return held_out.text_content("".join(token.form for token in tokens.tokenize(sentence or "")))


def _read_training_files(files: Files, args: Namespace, skipped: Skipped) -> list[Graph]:
    graphs = []
    wanted = reading.wanted_graphs(files.train_data, args.frameworks, skipped, files.encoding)
    for graph in map(reading.with_sentence, wanted):
        if not graph.fault:
            graphs.append(graph)
        elif args.skip_bad_graphs:
            skipped.note("bad training graph(s) were skipped", graph.fault)
        else:
            raise InputError(f"{graph.fault}. --skip_bad_graphs skips and counts such training graphs")
    if not graphs:
        raise InputError(f"{', '.join(files.train_data)}: no graph to train on; {skipped.summary() or 'it is empty'}")
    return graphs


def _read_gold_files(names: Sequence[str], args: Namespace, pairs: Sequence[str], skipped: Skipped) -> list[Graph]:
    """These are scored against, so a bad one is never skipped."""
    graphs = reading.wanted_graphs(names, args.frameworks, skipped, args.encoding, args.frameworks or pairs)
    return [reading.sound(reading.with_sentence(graph)) for graph in graphs]


def _dev_share(graphs: Sequence[Graph], dev: Sequence[Graph], share: float) -> set[str | None]:
    """The training sentences that stand in for the dev set of each pair that has none."""
    chosen: set[str | None] = set()
    if not share:
        return chosen
    without_dev = {graph.pair for graph in graphs} - {graph.pair for graph in dev}
    for pair in without_dev:
        sentences = {graph.input for graph in graphs if graph.pair == pair}
        size = min(len(sentences) - 1, max(1, round(share * len(sentences))))
        chosen.update(held_out.choose(sentences, cache.key_of, size))
    return chosen


def training_graphs(files: Files, args: Namespace, skipped: Skipped) -> tuple[list[Graph], list[str]]:
    """The graphs to train on, and the ids of those that only a test set took out."""
    graphs = _read_training_files(files, args, skipped)
    dev = _read_gold_files(files.dev_data, args, sorted({graph.pair for graph in graphs}), Skipped())
    dev_share = _dev_share(graphs, dev, args.dev_share)
    dev_sentences = [graph.input for graph in reading.entries(files.dev_data, files.encoding)]  # of any framework
    dev_contents = set(map(_content, [*dev_share, *dev_sentences]))

    held = HeldOut("graph(s)", skipped, enforced=files.first_format > 1)
    held.add(dev_contents, "the dev set")
    for path in files.test_data:
        sentences = reading.sentences([path], args.input_format, files.encoding)
        held.add((_content(graph.input) for graph in sentences), "the test set")
    for path in files.unused_held_out:
        held.add((_content(graph.input) for graph in reading.sentences([path], "auto", files.encoding)), path)

    admitted, in_test_set, seen = [], [], set()
    for graph in graphs:
        if graph.input in dev_share:
            continue
        content = _content(graph.input)
        if held.admits(content, graph.place):
            admitted.append(graph)
        elif content not in dev_contents:
            in_test_set.append(graph.id)
        if (key := (graph.pair, graph.id, graph.input)) in seen:
            skipped.note("training graph(s) occur twice", graph.place)
        seen.add(key)
    held.check_rest(", ".join(files.train_data))
    return admitted, in_test_set


def gold_graphs(names: Sequence[str], args: Namespace, pairs: Sequence[str], skipped: Skipped) -> list[Graph]:
    """All that `--frameworks` lets through, also those of other `pairs` than the model has, which it will fail."""
    graphs = _read_gold_files(names, args, pairs, skipped)
    if names and not any(graph.nodes and graph.pair in pairs for graph in graphs):
        present = ", ".join(sorted({graph.pair for graph in graphs if graph.nodes})) or "none"
        raise InputError(
            f"{', '.join(names)}: no gold graph of {', '.join(pairs)}; {skipped.summary() or f'it has {present}'}"
        )
    return graphs


def validation_graphs(
    files: Files, args: Namespace, pairs: Sequence[str], skipped: Skipped
) -> tuple[list[Graph], list[Graph]]:
    """The dev set, and the share of the training graphs that is held out for those of the model's `pairs` it lacks."""
    dev = gold_graphs(files.dev_data, args, pairs, skipped)
    if files.first_format == 1:  # its best score is that of these alone
        dev = [graph for graph in dev if graph.pair in pairs]
    wanted = {pair for pair in pairs if reading.is_wanted(pair, args.frameworks)}
    lacking = sorted(wanted - {graph.pair for graph in dev})
    if not lacking:
        return dev, []
    training = _read_training_files(files, args, Skipped())
    sentences = _dev_share(training, dev, args.dev_share)
    held = [graph for graph in training if graph.pair in lacking and graph.input in sentences]
    log.info("there is no dev set for %s, so %d training graphs are held out", ", ".join(lacking), len(held))
    return dev, held


def own_validation(
    content: dict[str, Any], args: Namespace, pairs: Sequence[str], skipped: Skipped
) -> tuple[list[Graph], Files]:
    """The graphs that a stored model's run validated on. `args` has its settings, under those that the user gave."""
    trained = content["config"]
    sources = [getattr(args, name) for name in ("data_dir", "train_data", "dev_data", "companion")]
    needed = args.dev_data or args.train_data or ([args.data_dir] if args.data_dir else [])
    if paths.has_hidden(sources) or not all(Path(path).exists() for path in needed):
        raise InputError("the validation data of this model's run is not to be found from here; name graphs as --input")
    stored.check_own_validation(content, args, ["dev_share", "demo_sentences", "skip_bad_graphs"], {})
    as_trained = Namespace(**vars(args) | {"frameworks": trained["frameworks"]})
    as_trained.encoding = trained.get("encoding", "utf-8")
    files = locate(as_trained, content["first_format"])

    def check(name: str) -> None:
        stored.check_own_validation(content, args, [], {name: files.digests([name], args.cache_dir).get(name)})

    check("dev_data")
    if "companion" not in args.given:
        check("companion")
    dev, dev_share = validation_graphs(files, as_trained, pairs, skipped)
    if dev_share:  # else the training files need not be there
        check("train_data")
    return [graph for graph in dev + dev_share if reading.is_wanted(graph.pair, args.frameworks)], files
