"""The training examples and what is learned from them before training, both kept in the cache."""

import functools
import json
import re
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from common.batches import chunks, keyed_rng
from common.cli.errors import InputError
from common.data import cache, limits
from common.data.skipped import Skipped
from common.logs import log, progress
from common.storage.stored import Checkpoint
from tasks.mrp import describing, encoders, examples, inventory, matching, reading, splits, tokens
from tasks.mrp.examples import Example
from tasks.mrp.frameworks import FRAMEWORKS, Framework, Target, framework_of, target_of
from tasks.mrp.graphs import Graph
from tasks.mrp.locating import Files
from tasks.mrp.spec import DataSpec

INPUTS = "train_data", "dev_data", "test_data", "unused_held_out", "companion"
PUBLISHED_MAX_TOKENS, PUBLISHED_QUERY_LENGTH = 80, 4  # the data may raise these, but not lower them
MOST_DROPPED = 0.05  # share of the graphs that a limit may drop, unless it was typed
FEW_OUTLIERS = 2  # so many it may drop from the smallest bank
MOST_UNKNOWN = 0.5  # share of subwords, or of labels, that may be beyond a pretrained encoder or model
FRAMEWORK_NAME = re.compile(r"[\w.-]{1,50}:[\w-]{1,20}")
POOL = 40  # batches whose sentences are sorted by length together


class Dataset:
    """The training examples, read from the cache one at a time. A `known` spec is kept; else one is learned.

    It settles `max_tokens` and `query_length` in `args`, from the data or as the `saved` run had them.
    """

    def __init__(
        self,
        args: Namespace,
        files: Files,
        encoder: dict[str, Any] | None = None,
        known: DataSpec | None = None,
        saved: Checkpoint | None = None,
    ) -> None:
        self.args = args
        self._files = files
        self._encoder = encoder
        self._known = known
        self._skipped = Skipped()
        self._encoded: list[Example | None] = []
        self._source = [files.digests(INPUTS, args.cache_dir), files.first_format > 1]
        limits.settle(args, saved, "max_tokens", lambda: self._survey["max_tokens"])
        limits.settle(args, saved, "query_length", lambda: self._survey["query_length"])
        self.spec = known or DataSpec.of(self._survey["spec"])

        # Without the counts, which come from the examples: so a run that resumes finds the file that it began with.
        uncounted = replace(self.spec, inventories=[replace(known, counts={}) for known in self.spec.inventories])
        with cache.cached(args, "mrp", [self._source, uncounted.metadata()], self._write_examples) as file:
            self.ends = file["ends"][:]
            self.lengths = file["lengths"][:]
            stored = file["examples"]
            self.flat = np.memmap(file.filename, stored.dtype, "r", stored.id.get_offset(), stored.shape)
            summary = json.loads(file["summary"][()])
            skipped = Skipped.from_json(file["skipped"][()])
        self.test_overlap: str | None = summary["test_overlap"]  # a digest of the graphs that the test sets took out
        if not saved:
            self._check_learnable(summary)
        skipped.report()
        for pair_inventory, counts in zip(self.spec.inventories, summary["counts"], strict=True):
            pair_inventory.counts = pair_inventory.counts or counts
            if counts:
                sizes = f"{counts['sentences']:,} graphs, {counts['nodes']:,} nodes"
                classes = f"{len(pair_inventory.rules):,} label rules, {len(pair_inventory.edge_labels)} edge labels"
                log.info("%s: %s; %s", pair_inventory.pair, sizes, classes)
            if counts and pair_inventory.description:
                log.info("%s is taken as: %s", pair_inventory.pair, describing.as_flags(pair_inventory.framework))
        for name in ("_split", "_targets", "_encoded"):  # only the cache's builder has them, and is done with them
            vars(self).pop(name, None)

    def __getitem__(self, index: int) -> Example:
        return Example.unpacked(np.asarray(self.flat[self.ends[index] : self.ends[index + 1]]))

    def plan(self, epoch: int) -> list[np.ndarray]:
        """An epoch's updates: each is `accumulation_steps` batches of sentences of about one length."""
        rng = keyed_rng(self.args.seed, "order", epoch)
        size = self.args.batch_size
        pools = np.array_split(rng.permutation(len(self.lengths)), range(POOL * size, len(self.lengths), POOL * size))
        order = np.concatenate([pool[self.lengths[pool].argsort(kind="stable")] for pool in pools])
        batches = np.array_split(order, range(size, len(order), size))
        shuffled = (batches[index] for index in rng.permutation(len(batches)))
        return [np.concatenate(update) for update in chunks(shuffled, self.args.accumulation_steps)]

    @functools.cached_property
    def _split(self) -> tuple[list[Graph], list[str]]:
        return splits.training_graphs(self._files, self.args, self._skipped)

    @functools.cached_property
    def _targets(self) -> list[Target]:
        graphs = self._split[0]
        known = self._known
        self._check_frameworks(graphs)
        if known:
            frameworks = {pair_inventory.pair: pair_inventory.framework for pair_inventory in known.inventories}
        else:
            frameworks = self._describe(graphs)
        companion = tokens.Companion(self._files.companion, self._files.encoding)
        targets = []
        for graph in progress(graphs, "reading", "graphs"):
            lemmas = companion.lemmas(graph)
            if lemmas is None and self._files.companion:
                self._skipped.note("training sentence(s) have no companion; forms serve as lemmas", graph.place)
            words = tokens.tokenize(graph.input or "", lemmas, known.tokenization if known else tokens.VERSION)
            targets.append(target_of(graph, words, frameworks[graph.pair], self.args.normalize))
        return targets

    def _describe(self, graphs: Sequence[Graph]) -> dict[str, Framework]:
        """For each pair. The languages of a framework share heads, and so a description."""
        given = describing.overrides(self.args)
        own_names = sorted({str(graph.framework) for graph in graphs} - FRAMEWORKS.keys())
        if given and not own_names:
            raise InputError(f"--graph_{min(given)} is for other frameworks than {', '.join(FRAMEWORKS)}")
        own = {
            name: describing.describe(name, [graph for graph in graphs if graph.framework == name], given)
            for name in own_names
        }
        anchored = {graph.pair for graph in graphs if any(node.anchors for node in graph.nodes)}
        names = {graph.pair: str(graph.framework) for graph in graphs}
        return {pair: own.get(name) or framework_of(pair, pair in anchored) for pair, name in names.items()}

    def _check_frameworks(self, graphs: Sequence[Graph]) -> None:
        pairs = sorted({graph.pair for graph in graphs})
        for graph in graphs:
            if not FRAMEWORK_NAME.fullmatch(graph.pair):  # it goes into the names of files
                raise InputError(f"{graph.place}: {graph.pair[:40]!r} is no name of letters, digits, dots and dashes")
            if self._known and graph.pair not in self._known.pairs:
                learnable = [pair for pair in pairs if pair in self._known.pairs]
                way_on = f"; to train on the other graphs, give --frameworks {' '.join(learnable)}" if learnable else ""
                cause = f"the starting model has only {', '.join(self._known.pairs)}"
                raise InputError(f"{graph.place}: is {graph.pair[:40]}, but {cause}{way_on}")
        for wanted in self.args.frameworks or ():
            if not self._known and not any(reading.is_wanted(pair, [wanted]) for pair in pairs):
                raise InputError(f"--frameworks names {wanted}, of which no graph is left to train on")

    @functools.cached_property
    def _survey(self) -> dict[str, Any]:
        """The spec and the limits that these graphs call for."""
        args = self.args
        start = self._known.metadata() if self._known else self._encoder
        lexicon = self._files.digests(["valency_lexicon"], args.cache_dir)
        with cache.cached(args, "mrp-rules", [self._source, lexicon, start], self._write_survey) as file:
            return json.loads(file["survey"][()])

    def _write_survey(self, file: cache.Draft) -> None:
        lengths = Counter(len(target.tokens) for target in self._targets)
        max_tokens = self.args.max_tokens or limits.length_limit(lengths, PUBLISHED_MAX_TOKENS)
        spec = self._known or self._learn(max_tokens)
        query_length = self.args.query_length
        if query_length is None:
            encoded = filter(None, self._encode(spec, max_tokens))
            query_length = limits.length_limit(Counter(map(matching.queries_needed, encoded)), PUBLISHED_QUERY_LENGTH)
        survey = {"spec": spec.metadata(), "max_tokens": max_tokens, "query_length": query_length}
        file["survey"] = json.dumps(survey)

    def _learn(self, max_tokens: int) -> DataSpec:
        args = self.args
        files = self._files
        inventories = []
        lexicon = [entry for path in files.valency_lexicon for entry in inventory.read_lexicon(path, files.encoding)]
        short = [target for target in self._targets if len(target.tokens) <= max_tokens]
        for pair in sorted({target.pair for target in self._targets}):
            if not any(target.pair == pair for target in short):
                raise InputError(
                    f"no {pair} graph is left to train on: all have over {max_tokens} tokens (--max_tokens)"
                )
            began = time.monotonic()
            learned, proven = inventory.learn(pair, short, self._split[0], lexicon, args.rule_min_overlap)
            quality = "the fewest possible" if proven else "perhaps not the fewest"
            log.info("%s: found %d rules, %s, in %.1f s", pair, len(learned.rules), quality, time.monotonic() - began)
            inventories.append(learned)
        if lexicon and not any(learned.frames for learned in inventories):
            log.warning("--valency_lexicon has no effect: no training graph has a `frame` property")
        sentences = [target.tokens for target in self._targets]
        characters = examples.learn_characters(sentences) if args.char_embedding else None
        return DataSpec(self._encoder or encoders.from_scratch(sentences), characters, inventories, tokens.VERSION)

    def _encode(self, spec: DataSpec, max_tokens: int) -> list[Example | None]:
        """An example for each target, or None where there can be none."""
        for target in () if self._encoded else progress(self._targets, "encoding", "graphs"):
            example = spec.learnable(target, max_tokens)
            if isinstance(example, str):
                self._skipped.note(f"training graph(s) were skipped, which {example}", target.place)
            self._encoded.append(None if isinstance(example, str) else example)
        return self._encoded

    def _write_examples(self, file: cache.Draft) -> None:
        args = self.args
        spec = self.spec
        skipped = self._skipped
        kept: list[Example] = []
        dropped_by: Counter[str] = Counter()
        unmade_labels = 0
        for target, example in zip(self._targets, self._encode(spec, args.max_tokens), strict=True):
            if example is None:
                dropped_by["max_tokens"] += bool(target.tokens and (target.points or target.framework.may_be_empty))
                continue
            if not matching.fits(example, args.query_length):
                cause = f"have more nodes than {args.query_length} queries a token can hold (--query_length)"
                skipped.note(f"training graph(s) were skipped, which {cause}", target.place)
                dropped_by["query_length"] += 1
                continue
            kept.append(example)
            if unmade := len(example.nodes) - len(np.unique(example.rules[:, 0])):
                skipped.note("training graph(s) have a label that the model's rules cannot make", target.place)
                unmade_labels += unmade
            edge_ids = spec.inventories[example.pair].edge_ids
            if any(edge.label is not None and edge.label.lower() not in edge_ids for edge in target.edges):
                skipped.note("training graph(s) have an edge label that the model lacks", target.place)
            if any(edge.source == edge.target for edge in target.edges):
                skipped.note("training graph(s) lost an edge from a node to itself", target.place)
        counts = []
        for index, pair_inventory in enumerate(spec.inventories):
            of_pair = [example for example in kept if example.pair == index]
            if not (of_pair or (self._known and kept)):
                raise InputError(f"no {pair_inventory.pair} graph is left to train on: {skipped.summary()}")
            counts.append(examples.count(of_pair, pair_inventory) if of_pair else {})
        subword_ids = np.concatenate([example.subwords[example.subwords[:, 1] >= 0, 0] for example in kept])
        in_test_set = self._split[1]
        summary = {
            "counts": counts,
            "graphs": len(self._targets),
            "dropped": dropped_by,
            "unknown_subwords": np.isin(subword_ids, list(spec.subwords.unknown_ids)).sum() / max(1, len(subword_ids)),
            "unmade_labels": unmade_labels / max(1, sum(len(example.nodes) for example in kept)),
            "test_overlap": cache.key_of(in_test_set) if in_test_set else None,
        }
        packed = [example.packed() for example in kept]
        file["examples"] = np.concatenate(packed)
        file["ends"] = np.cumsum([0, *map(len, packed)])
        file["lengths"] = np.array([example.length for example in kept])
        file["summary"] = json.dumps(summary)
        file["skipped"] = skipped.to_json()

    def _check_learnable(self, summary: dict[str, Any]) -> None:
        """Refuse a run that would lose much of its data, or could not read or write it."""
        args = self.args
        longest = self.spec.subwords.longest
        more_queries = "Train without --init_from" if self._known else "Give --query_length none, which fits the data"
        causes = {
            "max_tokens": f"are over --max_tokens, or the {longest} subwords that the encoder reads. Split them up",
            "query_length": f"have more nodes than their queries can hold. {more_queries}",
        }
        for flag, dropped in summary["dropped"].items():
            if dropped > max(FEW_OUTLIERS, MOST_DROPPED * summary["graphs"]) and flag not in args.typed:
                raise InputError(
                    f"{dropped:,} of the {summary['graphs']:,} training graphs {causes[flag]}; "
                    f"or leave them out, by adding --{flag} {getattr(args, flag)} to the command"
                )
        learns_characters = self.spec.characters is not None and not self._known
        if (unknown := summary["unknown_subwords"]) > MOST_UNKNOWN and not learns_characters:
            way_on = "train without --init_from" if self._known else "give one for this language, or --encoder scratch"
            raise InputError(f"--encoder {args.encoder} does not know {unknown:.0%} of the training text; {way_on}")
        if (unmade := summary["unmade_labels"]) > MOST_UNKNOWN:
            raise InputError(
                f"--init_from {args.init_from}: its rules cannot make {unmade:.0%} of the training graphs' labels; "
                "train without it"
            )
