"""Where parses differ from their gold graphs, under the MRP metric's correspondence of nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tasks.mrp import metric, notation
from tasks.mrp.correspondence import NONE
from tasks.mrp.graphs import Graph

Pair = tuple[Graph, Graph]  # gold, system


def _matched(gold: Graph, system: Graph) -> metric.Match:
    return metric.match(*metric.sides_of(gold, system), gold.framework, thorough=False)


def confusions(pairs: Sequence[Pair], count: int) -> dict[str, list[dict[str, Any]]]:
    """The commonest wrong labels of nodes and of edges. None is a node or an edge that one side lacks."""
    tallies: dict[str, Counter[tuple[str | None, str | None]]] = {"labels": Counter(), "edges": Counter()}
    for gold, system in pairs:
        match = _matched(gold, system)
        wrong: dict[Any, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))  # by kind and nodes
        for side, tuples in enumerate([match.gold - match.system, match.system - match.gold]):
            for *nodes, (kind, *values) in tuples:
                if kind in tallies:
                    wrong[kind, *nodes][side].append(values[0] or "")
        for (kind, *_), (missed, invented) in wrong.items():
            size = max(len(missed), len(invented))
            padded = [[*sorted(labels), *[None] * (size - len(labels))] for labels in (missed, invented)]
            tallies[kind].update(zip(padded[0], padded[1], strict=True))
    return {
        kind: [
            {"gold": gold_label, "system": system_label, "count": times}
            for (gold_label, system_label), times in sorted(tally.items(), key=lambda x: (-x[1], str(x[0])))[:count]
        ]
        for kind, tally in tallies.items()
    }


def worst(pairs: Sequence[Pair], counts: Sequence[Counter[str]], count: int) -> Iterator[str]:
    """Graphviz text for the pairs with the most wrong and missing tuples, which are marked."""
    faults = [sum(of[f"{kind}/g"] + of[f"{kind}/s"] - 2 * of[f"{kind}/c"] for kind in metric.KINDS) for of in counts]
    for index in sorted(range(len(pairs)), key=lambda index: -faults[index])[:count]:
        if faults[index]:
            yield _drawing(*pairs[index])


def _drawing(gold: Graph, system: Graph) -> str:
    match = _matched(gold, system)
    gold_names = [-2 - node if partner == NONE else partner for node, partner in enumerate(match.choice.tolist())]
    sides = {
        "gold": (gold, gold_names, match.gold - match.system),
        "system": (system, range(len(system.nodes)), match.system - match.gold),
    }
    lines = [notation.dot_header(gold)]
    for title, (graph, names, wrong) in sides.items():
        wrong_ends = {tuple(ends) for *ends, _ in wrong}
        nodes = {node for node, name in enumerate(names) if (name,) in wrong_ends}
        normal = [edge.normalized() for edge in graph.edges]
        edges = {at for at, edge in enumerate(normal) if (names[edge.source], names[edge.target]) in wrong_ends}
        lines += [f"subgraph cluster_{title} {{ label={title}", *notation.dot_body(graph, title, nodes, edges), "}"]
    return "\n".join([*lines, "}"])
