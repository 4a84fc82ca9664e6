"""Which graphs are trained on, validated on and tested on. Held-out sentences are kept apart."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from common.cli.errors import InputError
from common.data import cache, held_out
from common.data.held_out import HeldOut
from common.data.skipped import Skipped
from common.logs import log
from common.storage import paths, stored
from common.storage.stored import Checkpoint
from tasks.mrp import reading, tokens
from tasks.mrp.graphs import Graph
from tasks.mrp.locating import Files, locate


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

    admitted = []
    in_test_set = []
    seen = set()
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
    checkpoint: Checkpoint, args: Namespace, pairs: Sequence[str], skipped: Skipped
) -> tuple[list[Graph], Files]:
    """The graphs that a stored model's run validated on. `args` has its settings, under those that the user gave."""
    trained = checkpoint.settings
    sources = [getattr(args, name) for name in ("data_dir", "train_data", "dev_data", "companion")]
    needed = args.dev_data or args.train_data or ([args.data_dir] if args.data_dir else [])
    if paths.has_hidden(sources) or not all(Path(path).exists() for path in needed):
        raise InputError("the validation data of this model's run is not to be found from here; name graphs as --input")
    stored.check_own_validation(checkpoint, args, ["dev_share", "demo_sentences", "skip_bad_graphs"], {})
    as_trained = Namespace(**vars(args) | {"frameworks": trained["frameworks"]})
    as_trained.encoding = trained.get("encoding", "utf-8")
    files = locate(as_trained, checkpoint.content["first_format"])

    def check(name: str) -> None:
        stored.check_own_validation(checkpoint, args, [], {name: files.digests([name], args.cache_dir).get(name)})

    check("dev_data")
    if "companion" not in args.given:
        check("companion")
    dev, dev_share = validation_graphs(files, as_trained, pairs, skipped)
    if dev_share:  # else the training files need not be there
        check("train_data")
    return [graph for graph in dev + dev_share if reading.is_wanted(graph.pair, args.frameworks)], files
