"""What the heads of one framework and language choose from, learned from its training graphs."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from common.cli.errors import InputError
from common.data.lines import read_lines
from tasks.mrp import lexicon, rules
from tasks.mrp.frameworks import FRAME, FRAMEWORKS, INNER, LEAF, PROPERTY, ROLE, Framework, Target, framework_of
from tasks.mrp.graphs import Graph
from tasks.mrp.rules import Rule, RuleSet
from tasks.mrp.tokens import whole_words

WHOLE_SHARE = 0.98


@dataclass
class Inventory:
    """Plain values only, since every checkpoint carries it."""

    pair: str
    rules: list[list[Any]]
    edge_labels: list[str]
    attributes: list[list[str]]  # (name, value)
    classes: dict[str, list[list[str]]]  # for each property its values; the first is none at all
    spellings: list[dict[str, str]]  # of labels with capitals; for nodes, and for flagged ones
    copies_case: list[bool]  # whether other labels are spelled as in the sentence; likewise
    frames: dict[str, dict[str, str]]  # lemma -> the predicted part of a valency frame -> the whole
    has_lemmas: bool
    counts: dict[str, Any] = field(default_factory=dict)  # in the training set, for the heads' first biases
    anchored: bool = True
    description: dict[str, Any] | None = None  # of a framework that is none of the seven
    format: str = "mrp"  # of the training files
    labels: list[str] = field(default_factory=list)  # these three are of `lexicon`; where empty, they allow anything
    edits: list[str] = field(default_factory=list)
    values: dict[str, list[str]] = field(default_factory=dict)
    has_whole_words: bool = False  # whether its anchors run from a space to a space

    @functools.cached_property
    def framework(self) -> Framework:
        if self.description:
            sequences: dict[str, Any] = {name: tuple(self.description[name]) for name in ("separators", "shared")}
            return Framework(**self.description | sequences)
        return framework_of(self.pair, self.anchored)

    @functools.cached_property
    def rule_set(self) -> RuleSet:
        return RuleSet([Rule(*fields) for fields in self.rules], self.framework.anchors is not None)

    @functools.cached_property
    def spelling(self) -> lexicon.Spelling:
        return lexicon.Spelling(self.labels, self.edits)

    @functools.cached_property
    def edge_ids(self) -> dict[str, int]:
        return {label.lower(): index for index, label in enumerate(self.edge_labels)}

    @functools.cached_property
    def edge_kinds(self) -> np.ndarray:
        return np.array(
            [next((kind for kind in (ROLE, PROPERTY) if label.startswith(kind)), "") for label in self.edge_labels]
        )

    def metadata(self) -> dict[str, Any]:
        return asdict(self)


def _usual_spellings(spellings: Iterable[str]) -> dict[str, str]:
    counts = Counter(spellings)
    return {
        spelling.lower(): spelling for spelling in sorted(counts, key=lambda spelling: (counts[spelling], spelling))
    }


def learn(
    pair: str, targets: Sequence[Target], graphs: Sequence[Graph], valency: Sequence[tuple[str, str]], min_overlap: int
) -> tuple[Inventory, bool]:
    """The inventory, and whether its rule set is proven minimal. A framework's languages share their edge labels."""
    pair_targets = [target for target in targets if target.pair == pair]
    pair_graphs = [graph for graph in graphs if graph.pair == pair]
    framework = pair_targets[0].framework
    kin = [target for target in targets if target.framework.name == framework.name]
    has_lemmas = any(token.lemma != token.form for target in pair_targets for token in target.tokens)
    kinds = ("form", "lemma") if has_lemmas else ("form",)
    thousands = "_" if framework.name == "ptg" else ""
    options = rules.Options(framework.anchors is not None, framework.separators, kinds, thousands, min_overlap)
    cases = [target.case(point) for target in pair_targets for point in target.points]
    cases += [rules.Case(label, ()) for label in (LEAF, INNER) if framework.name == "ucca"]
    chosen, proven = rules.minimal_set(cases, options)

    values: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    labels: list[list[str]] = [[], []]
    votes = [0, 0]  # for capitals that the sentence has, less those against
    for target in pair_targets:
        capitalised = {token.form.lower() for token in target.tokens[1:] if token.form != token.form.lower()}
        for point in target.points:
            labels[point.flagged].append(point.label)
            votes[point.flagged] += (point.label.lower() in capitalised) * (-1 if point.label.islower() else 1)
            for name, value in point.classes.items():
                values[name].add(value)
    frames: dict[str, dict[str, str]] = defaultdict(dict)
    seen = [
        (node.label or "", value)
        for graph in pair_graphs
        if framework.properties == "classes"
        for node in graph.nodes
        for name, value in node.properties
        if name == "frame"
    ]
    for lemma, frame in (*valency, *seen) if "frame" in values else ():
        if part := FRAME.fullmatch(frame):
            frames[lemma.lower()][part[1]] = frame
    edges = [edge for target in kin for edge in target.edges]
    formats = {graph.format for graph in pair_graphs}
    is_own = framework.name not in FRAMEWORKS
    constrained = pair_targets if is_own or framework.name == "amr" else []
    known_labels, edits = lexicon.learn_spelling(constrained, RuleSet(chosen, options.anchored))
    return Inventory(
        pair=pair,
        rules=list(map(list, chosen)),
        edge_labels=sorted(_usual_spellings(edge.label for edge in edges if edge.label is not None).values()) or [""],
        attributes=sorted(map(list, {attribute for edge in edges for attribute in edge.attributes})),
        classes={name: [[], *sorted(map(list, values[name]))] for name in sorted(values)},
        spellings=[
            {low: usual for low, usual in sorted(_usual_spellings(spellings).items()) if low != usual}
            for spellings in labels
        ],
        copies_case=[vote > 0 for vote in votes],
        frames=dict(frames),
        has_lemmas=has_lemmas,
        anchored=framework.anchors is not None,
        description=asdict(framework) if is_own else None,
        format=formats.pop() if len(formats) == 1 else "mrp",
        labels=known_labels,
        edits=edits,
        values=lexicon.learn_values(constrained),
        has_whole_words=is_own and _has_whole_words(pair_graphs),
    ), proven


def _has_whole_words(graphs: Sequence[Graph]) -> bool:
    """Some published offsets are a character out, so not all need to."""
    fits = [
        whole_words(graph.input or "", span) == span
        for graph in graphs
        for node in graph.nodes
        for span in node.anchors
    ]
    return sum(fits) > WHOLE_SHARE * len(fits)


def read_lexicon(path: str, encoding: str) -> list[tuple[str, str]]:
    """Lines of a lemma and its frames, apart by blanks."""
    entries = []
    for number, line in enumerate(read_lines(path, encoding), 1):
        lemma, *frames = line.split() or [""]
        if lemma and not (frames and all(map(FRAME.fullmatch, frames))):
            raise InputError(f"{path}, line {number}: expected a lemma and its frames, as in `be en-v#ev-w218f2`")
        entries += [(lemma, frame) for frame in frames]
    return entries
