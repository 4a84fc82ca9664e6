"""From flags to data sets: finding the files, the cache of training examples, and sentences to be parsed."""

import functools
import json
import re
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from common import cache
from common.batches import keyed_rng
from common.errors import InputError
from common.lines import windows
from common.logs import log, progress
from common.skipped import Skipped
from tasks.mrp import demo, encoders, examples, inventory, matching, reading
from tasks.mrp.examples import Example
from tasks.mrp.frameworks import Target, framework_of, target_of
from tasks.mrp.graphs import Graph
from tasks.mrp.inventory import Inventory
from tasks.mrp.tokens import Companion, Token

VERSION = 1
SPLITS = {"train_data": "train|training", "dev_data": "dev|val|valid|validation", "test_data": "test|evaluation"}
PATHS = "data_dir", *SPLITS, "companion", "valency_lexicon"
PREPARING = "frameworks", "normalize", "max_tokens", "query_length", "char_embedding", "rule_min_overlap", "dev_share"
POOL = 40  # batches whose sentences are sorted by length together
_NOT_DATA = re.compile(r"^\.|~$|\.(bak|old|orig|tmp|log|md|yaml|zip)$|pred(ict\w*|s)?(?![a-z])", re.IGNORECASE)
_SENTENCE_ENDS = frozenset(".!?;\u3002")


@dataclass
class Setting:
    """What a model is built on, and every .pth carries."""

    encoder: dict[str, Any]
    characters: str | None
    inventories: list[Inventory]

    def carried(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder,
            "characters": self.characters,
            "inventories": [x.carried() for x in self.inventories],
        }

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Setting":
        return cls(content["encoder"], content["characters"], [Inventory(**each) for each in content["inventories"]])

    @property
    def pairs(self) -> list[str]:
        return [each.pair for each in self.inventories]

    @functools.cached_property
    def subwords(self) -> encoders.Subwords:
        return encoders.Subwords(self.encoder)

    @functools.cached_property
    def _character_ids(self) -> dict[str, int]:
        return {each: index for index, each in enumerate(self.characters or "", examples.UNKNOWN_CHARACTER + 1)}

    def example(self, pair: str, tokens: Sequence[Token]) -> Example:
        characters = examples.character_ids([] if self.characters is None else tokens, self._character_ids)
        return Example(np.array([[self.pairs.index(pair), len(tokens)]]), self.subwords(tokens), characters)

    def learnable(self, target: Target, args: Namespace, training: bool) -> Example | str:
        """The example with its target, or why there can be none."""
        if not target.tokens or not target.points:
            return "have no token or no node"
        if len(target.tokens) > (args.max_tokens if training else args.window_tokens):
            return f"have more than {args.max_tokens} tokens (--max_tokens)"
        example = self.example(target.pair, target.tokens)
        if len(example.subwords) > self.subwords.longest:
            return "have more subwords than the encoder reads"
        example = examples.with_target(example, target, self.inventories[example.pair])
        if not matching.fits(example, args.query_length):
            return f"have more nodes than {args.query_length} queries a token can hold (--query_length)"
        return example


def locate(args: Namespace) -> Namespace:
    """A copy of the settings with the files of `data_dir`, or of the demo, filled in."""
    found, folder = Namespace(**vars(args)), args.data_dir and Path(args.data_dir)
    if not (folder or args.train_data):
        if not args.demo_sentences:
            raise InputError("name the graphs to train on: --train_data, or --data_dir")
        folder = demo.write(Path(args.cache_dir), args.demo_sentences)
        log.info("the data is synthetic: a small grammar of English, with AMR-like graphs")
    if not folder:
        return found
    if not folder.is_dir():
        raise InputError(f"--data_dir {folder}: no such folder")
    shared_task = sorted(each for pattern in ("2020/c[fl]/*/*.mrp*", "c[fl]/*/*.mrp*") for each in folder.glob(pattern))
    paths = [x for x in shared_task or sorted(folder.iterdir()) if x.is_file() and not _NOT_DATA.search(x.name)]
    roles = {path: _role_in_shared_task(path, args) if shared_task else _role_by_name(path) for path in paths}
    for name in (name for name in (*SPLITS, "companion") if not getattr(args, name)):
        setattr(found, name, [str(path) for path in paths if roles[path] == name] or None)
        if getattr(found, name) and args.data_dir:
            log.info("%s: %s", name, ", ".join(getattr(found, name)))
    if not found.train_data:
        raise InputError(f"{folder}: has no file with `train` in its name, nor the shared task's 2020/cf/training")
    return found


def _role_by_name(path: Path) -> str | None:
    if "companion" in path.name.lower():
        return "companion"
    roles = [name for name, words in SPLITS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", path.name.lower())]
    if len(roles) > 1:
        raise InputError(f"{path}: could be --{roles[0]} or --{roles[1]}; name the files with those flags instead")
    return roles[0] if roles else None


def _role_in_shared_task(path: Path, args: Namespace) -> str | None:
    """Its folders also have parser input beside gold graphs, alignments, and PERIN's splits of a training file."""
    folder, name = path.parent.name, path.name.split(".")[0]
    if folder == "companion":
        return None if name in ("jamr", "isi", "boxer") else folder
    if name == "input" or folder == "evaluation":
        return "test_data" if (name, folder) == ("input", "evaluation") else None
    if args.frameworks and name not in {each.partition(":")[0] for each in args.frameworks}:
        return None
    if folder == "validation" or "_val.mrp" in path.name:
        return "dev_data"
    was_split = path.with_name(path.name.replace(".mrp", "_train.mrp")).exists()
    return "train_data" if folder == "training" and not was_split else None


def digests(args: Namespace) -> dict[str, str | None]:
    """Of the files that shape the experiment, which the test set does not."""
    paths = {name: getattr(args, name) for name in ("train_data", "dev_data", "companion")}
    paths["valency_lexicon"] = args.valency_lexicon and [args.valency_lexicon]
    return {
        name: cache.key_of([cache.digest(x, Path(args.cache_dir)) for x in own]) for name, own in paths.items() if own
    }


def _training_graphs(args: Namespace, dev: Sequence[Graph], skipped: Skipped) -> tuple[list[Graph], list[Graph]]:
    """Those to train on, and those held out for pairs without dev graphs. A held sentence is so in all frameworks."""
    graphs = reading.gold_graphs(args.train_data, args.frameworks, skipped)
    if not graphs:
        raise InputError(
            f"{', '.join(args.train_data)}: no graph to train on; {'; '.join(skipped.lines()) or 'it is empty'}"
        )
    held: set[str | None] = set()
    for pair in {graph.pair for graph in graphs} - {graph.pair for graph in dev} if args.dev_share else ():
        texts = sorted({graph.input for graph in graphs if graph.pair == pair}, key=cache.key_of)
        held.update(texts[: min(len(texts) - 1, max(1, round(args.dev_share * len(texts))))])
    in_dev, seen = {(graph.pair, graph.id, graph.input) for graph in dev}, set()
    for graph in graphs:
        if (key := (graph.pair, graph.id, graph.input)) in in_dev or key in seen:
            skipped.note(
                f"training graph(s) {'are in the dev set too' if key in in_dev else 'occur twice'}", graph.place
            )
        seen.add(key)
    return [each for each in graphs if each.input not in held], [each for each in graphs if each.input in held]


class Dataset:
    """The training examples, read from the cache one at a time. A `known` setting is kept; else one is learned."""

    def __init__(self, args: Namespace, encoder: dict[str, Any] | None, known: Setting | None) -> None:
        self.args = args
        key = [VERSION, digests(args), [getattr(args, name) for name in PREPARING]]
        key += [known.carried() if known else encoder]
        with cache.cached(Path(args.cache_dir), "mrp", key, lambda file: self._build(file, encoder, known)) as file:
            self.setting = Setting.of(json.loads(file["setting"][()]))
            self.ends, self.lengths, stored = file["ends"][:], file["lengths"][:], file["examples"]
            self.flat = np.memmap(file.filename, stored.dtype, "r", stored.id.get_offset(), stored.shape)
            for line in json.loads(file["skipped"][()]):
                log.warning("%s", line)
        for each in self.setting.inventories:
            sizes = f"{len(each.rules):,} label rules, {len(each.edge_labels)} edge labels"
            log.info(
                "%s: %s graphs, %s nodes; %s",
                each.pair,
                *(f"{each.counts[x]:,}" for x in ("sentences", "nodes")),
                sizes,
            )

    def _build(self, file: h5py.File, encoder: dict[str, Any] | None, known: Setting | None) -> None:
        args, skipped = self.args, Skipped()
        dev = reading.gold_graphs(args.dev_data or [], args.frameworks, Skipped())
        graphs, companion = _training_graphs(args, dev, skipped)[0], Companion(args.companion, skipped)
        for graph in graphs:
            try:
                framework_of(graph.pair)
            except InputError as error:
                raise InputError(f"{graph.place}: {error}; choose with --frameworks") from error
            if known and graph.pair not in known.pairs:
                raise InputError(f"{graph.place}: is {graph.pair}, but the model has only {', '.join(known.pairs)}")
        targets = [target_of(x, companion.tokens(x), args.normalize) for x in progress(graphs, "reading", "graphs")]
        for wanted in (x for x in args.frameworks or () if not any(reading.is_wanted(y.pair, [x]) for y in graphs)):
            if not known:
                raise InputError(f"--frameworks names {wanted}, of which there is no training graph")
        setting, kept = known or self._learn(graphs, targets, encoder), list[Example]()
        for target in progress(targets, "encoding", "graphs"):
            if isinstance(example := setting.learnable(target, args, training=True), str):
                skipped.note(f"training graph(s) were skipped, which {example}", target.place)
                continue
            kept.append(example)
            if len(np.unique(example.rules[:, 0])) < len(example.nodes):
                skipped.note("training graph(s) have a label that the model's rules cannot make", target.place)
            if any(edge.source == edge.target for edge in target.edges):
                skipped.note("training graph(s) lost an edge from a node to itself", target.place)
        for index, own in enumerate(setting.inventories):
            of_pair = [each for each in kept if each.pair == index]
            if not (of_pair or (known and kept)):
                raise InputError(f"no {own.pair} graph is left to train on: {'; '.join(skipped.lines())}")
            own.counts = own.counts or examples.count(of_pair, own)
        packed = [each.packed() for each in kept]
        file["examples"], file["ends"] = np.concatenate(packed), np.cumsum([0, *map(len, packed)])
        file["lengths"] = np.array([each.length for each in kept])
        file["setting"], file["skipped"] = json.dumps(setting.carried()), json.dumps(skipped.lines())

    def _learn(self, graphs: Sequence[Graph], targets: Sequence[Target], encoder: dict[str, Any] | None) -> Setting:
        args, inventories, lexicon = self.args, [], inventory.read_lexicon(self.args.valency_lexicon)
        short = [target for target in targets if len(target.tokens) <= args.max_tokens]
        for pair in sorted({target.pair for target in targets}):
            began = time.monotonic()
            own, proven = inventory.learn(pair, short, graphs, lexicon, args.rule_min_overlap)
            quality = "the fewest possible" if proven else "perhaps not the fewest"
            log.info("%s: found %d rules, %s, in %.1f s", pair, len(own.rules), quality, time.monotonic() - began)
            inventories.append(own)
        if lexicon and not any(own.frames for own in inventories):
            log.warning("--valency_lexicon has no effect: no training graph has a `frame` property")
        sentences = [target.tokens for target in targets]
        characters = examples.learn_characters(sentences) if args.char_embedding else None
        return Setting(encoder or encoders.from_scratch(sentences), characters, inventories)

    def __getitem__(self, index: int) -> Example:
        return Example.unpacked(np.asarray(self.flat[self.ends[index] : self.ends[index + 1]]))

    def plan(self, epoch: int) -> list[np.ndarray]:
        """An epoch's updates: each is `accumulation_steps` batches of sentences of about one length."""
        rng, size = keyed_rng(self.args.seed, "order", epoch), self.args.batch_size
        pools = np.array_split(rng.permutation(len(self.lengths)), range(POOL * size, len(self.lengths), POOL * size))
        order = np.concatenate([pool[self.lengths[pool].argsort(kind="stable")] for pool in pools])
        batches = np.array_split(order, range(size, len(order), size))
        shuffled = (batches[each] for each in rng.permutation(len(batches)))
        return [np.concatenate(some) for some in windows(shuffled, self.args.accumulation_steps)]


class Piece(NamedTuple):
    """A sentence to be parsed, or one window of an over-long one."""

    number: int  # of its sentence
    request: Graph  # without nodes
    tokens: Sequence[Token]
    example: Example


def pieces_of(graphs: Sequence[Graph], setting: Setting, args: Namespace, companion: Companion) -> list[Piece]:
    """A gold graph's piece has its target too, if it can be learned. A sentence without tokens has no piece."""
    pieces = []
    for number, graph in enumerate(graphs):
        tokens, request = (
            companion.tokens(graph),
            Graph(graph.id, graph.input, graph.framework, graph.pair.split(":")[1]),
        )
        if graph.nodes:
            example = setting.learnable(target_of(graph, tokens, args.normalize), args, training=False)
            if not isinstance(example, str):
                pieces.append(Piece(number, request, tokens, example))
                continue
            companion.skipped.note("gold graph(s) too large for a loss count in the scores alone", graph.place)
        before = len(pieces)
        while tokens:
            size = min(len(tokens), args.window_tokens)
            while True:
                ends = [at + 1 for at in range(size // 4, size) if tokens[at].form in _SENTENCE_ENDS]
                size = ends[-1] if ends and size < len(tokens) else size
                example = setting.example(graph.pair, tokens[:size])
                if len(example.subwords) <= setting.subwords.longest or size == 1:
                    break
                size //= 2
            pieces.append(Piece(number, request, tokens[:size], example))
            tokens = tokens[size:]
        if len(pieces) > before + 1:
            companion.skipped.note(
                "long sentence(s) were parsed in windows (--window_tokens), then joined", graph.place
            )
    return pieces


def chosen_pairs(setting: Setting, wanted: Sequence[str] | None) -> list[str]:
    for name in (x for x in wanted or () if not any(reading.is_wanted(pair, [x]) for pair in setting.pairs)):
        raise InputError(f"--frameworks {name}: the model has only {', '.join(setting.pairs)}")
    return [pair for pair in setting.pairs if reading.is_wanted(pair, wanted)]


def evaluation_graphs(args: Namespace, setting: Setting, paths: Sequence[str] | None, skipped: Skipped) -> list[Graph]:
    """Those of these files; else the dev set, with what training holds out."""
    pairs, named = chosen_pairs(setting, args.frameworks), paths or args.dev_data or []
    graphs = reading.gold_graphs(named, pairs, skipped)
    if named and not any(graph.nodes for graph in graphs):
        raise InputError(f"{', '.join(named)}: no gold graph of {', '.join(pairs)}; {'; '.join(skipped.lines())}")
    if not paths and (lacking := sorted(set(pairs) - {graph.pair for graph in graphs})):
        held = [graph for graph in _training_graphs(args, graphs, Skipped())[1] if graph.pair in lacking]
        log.info("there is no dev set for %s, so %d training graphs are held out", ", ".join(lacking), len(held))
        graphs += held
    return graphs
