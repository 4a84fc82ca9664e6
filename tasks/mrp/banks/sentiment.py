"""Structured sentiment (Barnes et al. 2022) as anchored graphs.

Each opinion is a top node on its expression, labelled with its polarity. Edges lead to its `Source` and its `Target`,
whose nodes opinions share.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from common.cli.errors import InputError
from tasks.mrp.graphs import Edge, Graph, Node, Span

NAME = "sentiment"
ROLES = SOURCE, TARGET = "Source", "Target"
EXPRESSION, POLARITY, INTENSITY = "Polar_expression", "Polarity", "Intensity"
ID_KEY = re.compile(r'(?<!\\)"sent_id"\s*:')
MOST_OPINIONS = 100_000  # of one graph, whose nodes may have any number of sources and targets
_OFFSETS = re.compile(r"\s*(\d{1,9})\s*:\s*(\d{1,9})\s*")


class Opinion(NamedTuple):
    source: list[Span]
    target: list[Span]
    expression: list[Span]
    polarity: str | None
    intensity: str | None


def is_record(entry: Any) -> bool:
    return isinstance(entry, dict) and "nodes" not in entry and bool(entry.keys() & {"sent_id", "opinions"})


def from_json(record: dict[str, Any], place: str) -> Graph:
    """A record that cannot be read gives a graph with a `fault`."""
    has_id = record.get("sent_id") is not None
    name = str(record["sent_id"]) if has_id else ""
    place += f" (id {name[:60]})" if has_id else ""
    text = record["text"] if isinstance(record.get("text"), str) else None
    graph = Graph(name, text, NAME, place=place, has_id=has_id, format=NAME)
    try:
        if text is None:
            raise InputError(f"{place}: has no `text`")
        _fill(graph, record.get("opinions") or [])
        return graph.checked()
    except InputError as fault:
        return graph.spoiled(fault)


def _fill(graph: Graph, records: Any) -> None:
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InputError(f"{graph.place}: `opinions` must be a list of objects")
    found = []
    for record in records:
        if EXPRESSION not in record:
            raise InputError(f"{graph.place}: an opinion lacks its `{EXPRESSION}`")
        if not all(isinstance(record.get(key), str | None) for key in (POLARITY, INTENSITY)):
            raise InputError(f"{graph.place}: `{POLARITY}` and `{INTENSITY}` must be text")
        expression, source, target = (_spans(record, key, graph) for key in (EXPRESSION, *ROLES))
        found.append([Opinion(source, target, expression, record.get(POLARITY), record.get(INTENSITY))])
    _add(graph, found)


def _add(graph: Graph, groups: Iterable[Sequence[Opinion]]) -> None:
    """A top for each group of opinions, which differ in their targets alone."""
    shared: dict[tuple[str, tuple[Span, ...]], int] = {}
    for group in groups:
        first = group[0]
        top = len(graph.nodes)
        properties = [(INTENSITY, first.intensity)] if first.intensity else []
        graph.nodes.append(Node(first.polarity, properties, first.expression))
        graph.tops.append(top)
        for role, spans in [(SOURCE, first.source), *((TARGET, opinion.target) for opinion in group)]:
            if spans:
                node = shared.setdefault((role, tuple(spans)), len(graph.nodes))
                if node == len(graph.nodes):
                    graph.nodes.append(Node(role, [], spans))
                graph.edges.append(Edge(top, node, role))


def merged(graph: Graph) -> Graph:
    """As it is learned: one expression about several targets is one node, since nothing would tell its twins apart."""
    groups: dict[str, list[Opinion]] = defaultdict(list)
    for number, opinion in enumerate(opinions(graph)):
        groups[repr(opinion._replace(target=[])) if opinion.target else str(number)].append(opinion)
    return _of_groups(graph, groups.values())


def apart(graph: Graph) -> Graph:
    """As it is read: a top for each opinion, and no node that is in none."""
    return _of_groups(graph, ([opinion] for opinion in opinions(graph)))


def _of_groups(graph: Graph, groups: Iterable[Sequence[Opinion]]) -> Graph:
    rebuilt = replace(graph, nodes=[], edges=[], tops=[])
    _add(rebuilt, groups)
    return rebuilt


def _spans(record: dict[str, Any], key: str, graph: Graph) -> list[Span]:
    """Only the offsets count, as in the shared task's scorer."""
    match record.get(key) or [[], []]:
        case [list() as texts, list() as offsets] if offsets or not texts:
            matches = [_OFFSETS.fullmatch(str(offset)) for offset in offsets]
            if all(matches):
                spans = [(int(match[1]), int(match[2])) for match in matches if match]
                _check_offsets(spans, texts, graph)
                return sorted(spans)
    raise InputError(f'{graph.place}: `{key}` must be as in [["food"], ["6:10"]], not {str(record[key])[:60]}')


def _check_offsets(spans: list[Span], texts: list[Any], graph: Graph) -> None:
    """The published banks have some that disagree with their words, so those are only counted."""
    sentence = graph.input or ""
    for (start, end), text in zip(spans, texts, strict=False):
        if sentence[start:end] == text:
            continue
        if sentence.encode()[start:end].decode(errors="replace") == text and sentence[start:end].strip() != text:
            raise InputError(f"{graph.place}: {start}:{end} counts bytes; offsets must count characters")
        graph.notes.append("span(s) have other words than their offsets give; the offsets count")


def opinions(graph: Graph) -> list[Opinion]:
    """Also of graphs in the node-centric and the labelled-edge encoding of Samuel et al. 2022."""
    arguments: dict[tuple[int, str], list[list[Span]]] = defaultdict(list)
    polarities = {index: node.label for index, node in enumerate(graph.nodes) if _role(node.label) is None}
    for edge in graph.edges:
        source, target = graph.nodes[edge.source], graph.nodes[edge.target]
        if role := _role(edge.label) or _role(target.label):
            arguments[edge.source, role].append(target.anchors)
            if target.label is None:
                polarities.pop(edge.target, None)
        elif source.label is None and not source.anchors:  # a root, whose edges carry the polarities
            polarities[edge.target] = edge.label

    found = []
    for index, polarity in sorted(polarities.items()):
        node = graph.nodes[index]
        if node.anchors or node.label is not None:
            intensity = {name.lower(): value for name, value in node.properties}.get(INTENSITY.lower())
            for source_spans, target_spans in itertools.product(*(arguments[index, role] or [[]] for role in ROLES)):
                found.append(Opinion(source_spans, target_spans, node.anchors, polarity, intensity))
                if len(found) > MOST_OPINIONS:
                    raise InputError(f"{graph.place}: stands for over {MOST_OPINIONS:,} opinions")
    return found


def _role(label: str | None) -> str | None:
    return label.capitalize() if label and label.capitalize() in ROLES else None


def to_json(graph: Graph) -> dict[str, Any]:
    text = graph.input or ""

    def pieces(spans: list[Span]) -> list[list[str]]:
        return [[text[start:end] for start, end in spans], [f"{start}:{end}" for start, end in spans]]

    records = [
        {
            "Source": pieces(opinion.source),
            "Target": pieces(opinion.target),
            EXPRESSION: pieces(opinion.expression),
            POLARITY: opinion.polarity,
            INTENSITY: opinion.intensity,
        }
        for opinion in opinions(graph)
    ]
    return {"sent_id": graph.id, "text": text, "opinions": records}
