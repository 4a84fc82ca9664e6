"""The description of a framework that is none of the seven, as its training graphs show it."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from common.cli.errors import InputError
from tasks.mrp.frameworks import Framework
from tasks.mrp.graphs import Graph, unjoined
from tasks.mrp.tokens import tokenize

CHOICES = {
    "anchors": ("none", "token", "span", "some", "any"),
    "tops": ("none", "one", "any"),
    "shape": ("tree", "connected", "any"),
    "properties": ("none", "classes", "nodes"),
    "labels": ("closed", "open"),
}
RARE = 0.002  # a share of exceptions that changes nothing
FROM_WORDS = 0.15  # a set of labels is open if a larger share of them is made from words
MOST_CLASSES = 500  # values of all properties
STEM = 4  # letters


def overrides(args: Namespace) -> dict[str, str]:
    """What the `--graph_*` flags say."""
    return {trait: value for trait in CHOICES if (value := getattr(args, f"graph_{trait}")) != "auto"}


def describe(name: str, graphs: Sequence[Graph], given: dict[str, str]) -> Framework:
    filled = [graph for graph in graphs if graph.nodes]
    if not filled:
        raise InputError(f"{graphs[0].place}: no graph of {name[:40]} has a node, so there is nothing to learn")
    traits: dict[str, Any] = {
        "anchors": _anchors(filled),
        "tops": _tops(filled),
        "shape": _shape(filled),
        "properties": _properties(filled),
        "labels": "open"
        if _from_words((graph, [node.label for node in graph.nodes]) for graph in filled)
        else "closed",
    }
    if traits["anchors"] == "none" and given.get("anchors", "none") != "none":
        raise InputError(f"--graph_anchors {given['anchors']}: the graphs of {name[:40]} have no anchors")
    traits = {trait: None if value == "none" else value for trait, value in (traits | given).items()}
    framework = Framework(name, **traits, separators=("", "_", "-"), shared=("edge",))
    return replace(framework, may_be_empty=len(filled) < len(graphs))


def as_flags(framework: Framework) -> str:
    return " ".join(f"--graph_{trait} {getattr(framework, trait) or 'none'}" for trait in CHOICES)


def _nearly_all(answers: Iterable[bool]) -> bool:
    listed = list(answers)
    return listed.count(False) <= RARE * len(listed)


def _anchors(graphs: Sequence[Graph]) -> str:
    anchored = [(graph.input or "", node.anchors) for graph in graphs for node in graph.nodes]
    if not any(spans for _, spans in anchored):
        return "none"
    if not _nearly_all(bool(spans) for _, spans in anchored):
        return "any"
    if not _nearly_all(len(spans) == 1 for _, spans in anchored):
        return "some"
    are_words = _nearly_all(len(text[start:end].split()) == 1 for text, spans in anchored for start, end in spans)
    are_apart = _nearly_all(len({tuple(node.anchors) for node in graph.nodes}) == len(graph.nodes) for graph in graphs)
    return "token" if are_words and are_apart else "span"


def _tops(graphs: Sequence[Graph]) -> str:
    if not any(graph.tops for graph in graphs):
        return "none"
    return "one" if _nearly_all(len(graph.tops) == 1 for graph in graphs) else "any"


def _shape(graphs: Sequence[Graph]) -> str:
    if not _nearly_all(map(_is_connected, graphs)):
        return "any"
    ends = [{(edge.source, edge.target) for edge in graph.edges} for graph in graphs]
    have_one_parent = (
        len(pairs) == len({target for _, target in pairs}) == len(graph.nodes) - 1
        for graph, pairs in zip(graphs, ends, strict=True)
    )
    return "tree" if _nearly_all(have_one_parent) else "connected"


def _is_connected(graph: Graph) -> bool:
    components = unjoined(len(graph.nodes))
    for edge in graph.edges:
        components.merge(edge.source, edge.target)
    return components.n_subsets == 1


def _properties(graphs: Sequence[Graph]) -> str:
    distinct = {pair for graph in graphs for node in graph.nodes for pair in node.properties}
    if not distinct:
        return "none"
    values = ((graph, [value for node in graph.nodes for _, value in node.properties]) for graph in graphs)
    return "nodes" if len(distinct) > MOST_CLASSES or _from_words(values) else "classes"


def _from_words(labels_by_graph: Iterable[tuple[Graph, Sequence[str | None]]]) -> bool:
    """Whether many labels are a word of their sentence, or hold the start of one."""
    answers = []
    for graph, labels in labels_by_graph:
        words = {token.form.lower() for token in tokenize(graph.input or "")}
        stems = {word[:STEM] for word in words if len(word) >= STEM}
        lowered = [label.lower() for label in labels if label]
        answers += [label in words or any(stem in label for stem in stems) for label in lowered]
    return sum(answers) > FROM_WORDS * len(answers)
