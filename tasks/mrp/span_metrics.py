"""The metrics that compare by the words that nodes stand for, and so need no search."""

import re
import statistics
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from tasks.mrp import metric
from tasks.mrp.banks import sentiment
from tasks.mrp.graphs import Graph, Span

PUNCTUATION = "u"  # UCCA's edge label
NO_ONE = frozenset([-1])  # stands for an empty holder or target, and overlaps another


class Opinion(NamedTuple):
    spans: tuple[frozenset[int], ...]  # the tokens of its holder, target and expression
    polarity: str


def _opinions(graph: Graph, text: str) -> list[Opinion]:
    words = [word.span() for word in re.finditer(r"[^ ]+", text)]
    starting_at = {start: index for index, (start, _) in enumerate(words)}
    ending_at = {end: index for index, (_, end) in enumerate(words)}

    def tokens(spans: list[Span]) -> frozenset[int]:
        """As in the shared task: none if the start is inside a token, and all the rest if the end is."""
        ranges = [
            range(starting_at.get(start, len(words)), ending_at.get(end, len(words) - 1) + 1) for start, end in spans
        ]
        return frozenset().union(*ranges)

    return [
        Opinion((tokens(source) or NO_ONE, tokens(target) or NO_ONE, tokens(expression)), (polarity or "").lower())
        for source, target, expression, polarity, _ in sentiment.opinions(graph)
    ]


def _credit(opinion: Opinion, others: list[Opinion]) -> float:
    """If one that overlaps has its polarity: the best mean share of its own tokens that any of those covers."""
    overlapping = [other for other in others if all(map(frozenset.intersection, opinion.spans, other.spans))]
    if all(other.polarity != opinion.polarity for other in overlapping):
        return 0.0
    return max(
        statistics.fmean(len(own & theirs) / len(own) for own, theirs in zip(opinion.spans, other.spans, strict=True))
        for other in overlapping
    )


def sf1(gold: Graph, system: Graph, thorough: bool) -> Counter[str]:
    """Sentiment graph F1 (Barnes et al. 2022). Precision and recall each have their own partial credit."""
    golds = _opinions(gold, gold.input or "")
    systems = _opinions(system, system.input or gold.input or "")
    counts: dict[str, Any] = {
        "g": len(golds),
        "s": len(systems),
        "c": sum(_credit(opinion, golds) for opinion in systems),
        "recalled": sum(_credit(opinion, systems) for opinion in golds),
    }
    return Counter(counts)


def _words(graph: Graph, text: str) -> list[tuple[Span, ...]]:
    return [metric.positions(node.anchors, graph.input or text) or tuple(node.anchors) for node in graph.nodes]


def sdp(gold: Graph, system: Graph, thorough: bool) -> Counter[str]:
    """Labelled F1 (Oepen et al. 2015), in which a top counts as one more edge."""
    sides = []
    for graph in (gold, system):
        words = _words(graph, gold.input or "")
        edges = {(words[edge.source], words[edge.target], (edge.label or "").lower()) for edge in graph.edges}
        sides.append(edges | {(words[top],) for top in graph.tops})
    return metric.overlap(sides[0], sides[1])


def _labels_by_yield(graph: Graph, text: str) -> dict[tuple[str, tuple[Span, ...]], set[str]]:
    """For `primary` or `remote`, and the words below an edge less punctuation: the labels of all such edges."""
    below = metric.Tuples(graph, text).below()
    punctuation = {edge.target for edge in graph.edges if (edge.label or "").lower() == PUNCTUATION}
    anchors = [[] if index in punctuation else node.anchors for index, node in enumerate(graph.nodes)]
    labels = defaultdict(set)
    for edge in graph.edges:
        units = [edge.target, *below[edge.target].nonzero()[0]]
        if spans := [span for unit in units for span in anchors[unit]]:
            kind = "remote" if "remote" in dict(edge.marked()) else "primary"
            labels[kind, metric.positions(spans, text) or tuple(spans)].add((edge.label or "").lower())
    return labels


def ucca(gold: Graph, system: Graph, thorough: bool) -> Counter[str]:
    """Labelled F1 (Hershcovich et al. 2019). Edges over the same words are one, which is right if any label is."""
    golds, systems = (_labels_by_yield(graph, graph.input or gold.input or "") for graph in (gold, system))
    correct = [key for key, labels in golds.items() if labels & systems.get(key, set())]
    counts: Counter[str] = Counter()
    for letter, keys in zip("gsc", (golds, systems, correct), strict=True):
        counts[letter] = len(keys)
        counts.update(f"{kind}/{letter}" for kind, _ in keys)
    return counts
