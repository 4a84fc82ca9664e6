"""A graph, and its MRP form: one JSON object."""

import json
import re
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, NamedTuple

from common.cli.errors import InputError, require

MOST_NODES = 5_000
LONGEST_INPUT = 200_000  # characters
FLAVORS = {"dm": 0, "psd": 0, "pas": 0, "ccd": 0, "ud": 0, "eds": 1, "ptg": 1, "ucca": 1, "amr": 2, "drg": 2}
DEFAULT_LANGUAGE = "eng"
_FALSE_BY_DEFAULT = "remote", "effective", "member"
LINE_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
Span = tuple[int, int]


@dataclass
class Node:
    label: str | None = None
    properties: list[tuple[str, str]] = field(default_factory=list)
    anchors: list[Span] = field(default_factory=list)
    wiki: str | None = field(default=None, compare=False)  # from PENMAN; only Smatch counts it


class Word(NamedTuple):
    start: int
    end: int
    lemma: str
    pos: str


@dataclass
class Edge:
    source: int  # a place in the graph's nodes, whatever ids the file had
    target: int
    label: str | None = None
    normal: str | None = None  # the label of the reversed edge, if this one is written backwards
    attributes: list[tuple[str, str]] = field(default_factory=list)

    def normalized(self) -> "Edge":
        """Pointing the way that the metric reads it."""
        label = self.label or ""
        normal = self.normal
        if normal is None and label == "mod":
            normal = "domain"
        elif normal is None and label.endswith("-of") and (label.endswith("-of-of") or not label.startswith("prep-")):
            normal = label[:-3]
        return Edge(self.target, self.source, normal, None, self.attributes) if normal else replace(self, normal=None)

    def marked(self) -> list[tuple[str, str]]:
        """Its attributes in lower case, less those that only state the default."""
        pairs = ((name.lower(), value.lower()) for name, value in self.attributes)
        return [(name, value) for name, value in pairs if value != "false" or name not in _FALSE_BY_DEFAULT]


@dataclass
class Graph:
    id: str
    input: str | None = None
    framework: str | None = None
    language: str | None = None
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    tops: list[int] = field(default_factory=list)
    targets: list[str] | None = None  # of parser input: the frameworks wanted
    place: str = field(default="", compare=False)  # where it was read, for messages
    has_id: bool = field(default=True, compare=False)  # else `id` is only its number
    fault: str = field(default="", compare=False)  # why it could not be read; then it has at most its id and sentence
    format: str = field(default="mrp", compare=False)  # of its file; PENMAN counts as MRP
    words: list[Word] | None = field(default=None, compare=False)  # of a format that comes with its tokens
    notes: list[str] = field(default_factory=list, compare=False)  # what reading mended, to be counted

    @property
    def pair(self) -> str:
        return f"{self.framework}:{self.language or DEFAULT_LANGUAGE}"

    def checked(self) -> "Graph":
        if len(self.nodes) > MOST_NODES or len(self.edges) > 10 * MOST_NODES or len(self.input or "") > LONGEST_INPUT:
            limits = f"{MOST_NODES:,} nodes, {10 * MOST_NODES:,} edges and {LONGEST_INPUT:,} characters"
            raise InputError(f"{self.place}: is beyond the limits of {limits} for one graph")
        length = LONGEST_INPUT if self.input is None else len(self.input)
        if self.framework and self.framework not in FLAVORS:
            self._cut_anchors(length)
        for start, end in (span for node in self.nodes for span in node.anchors):
            if not 0 <= start <= end <= length:
                raise InputError(f"{self.place}: the anchor {start}:{end} leaves its input of {length} characters")
        return self

    def _cut_anchors(self, length: int) -> None:
        """The published sentiment banks have a few that run on past their text, and are scored up to its end."""
        for node in self.nodes:
            if any(end > length for _, end in node.anchors):
                node.anchors = [(min(start, length), min(end, length)) for start, end in node.anchors]
                self.notes.append("anchor(s) run past their text, and were cut at its end")

    def spoiled(self, fault: InputError) -> "Graph":
        """What stands in for a graph that was only partly read."""
        sentence = self.input if len(self.input or "") <= LONGEST_INPUT else None
        return replace(self, input=sentence, nodes=[], edges=[], tops=[], fault=str(fault))


def unjoined(size: int) -> Any:
    """A disjoint set of nodes, each still on its own."""
    return require("scipy.cluster.hierarchy", "mrp", "scipy").DisjointSet(range(size))


def from_json(entry: Any, place: str) -> Graph:
    if not isinstance(entry, dict) or not entry.keys() & {"id", "input", "nodes"}:
        raise InputError(f"{place}: expected an MRP graph, an object with an `id`, `input` or `nodes`")
    has_id = entry.get("id") is not None
    place += f" (id {str(entry['id'])[:60]})" if has_id else ""
    try:
        places = {node["id"]: index for index, node in enumerate(_list(entry, "nodes"))}
        if len(places) < len(_list(entry, "nodes")):
            raise InputError(f"{place}: two nodes have the same id")

        def node_at(name: Any) -> int:
            if name not in places:
                raise InputError(f"{place}: an edge or top names the node {str(name)[:40]}, which it does not have")
            return places[name]

        nodes = [
            Node(_text(node.get("label")), _pairs(node, "properties"), list(map(_span, _list(node, "anchors"))))
            for node in _list(entry, "nodes")
        ]
        edges = [
            Edge(
                node_at(edge["source"]),
                node_at(edge["target"]),
                _text(edge.get("label")),
                _text(edge.get("normal")),
                _pairs(edge, "attributes"),
            )
            for edge in _list(entry, "edges")
        ]
        framework, language = (
            (_text(entry.get(key)) or "").strip().lower() or None for key in ("framework", "language")
        )
        tops = list(dict.fromkeys(map(node_at, _list(entry, "tops"))))
        targets = [str(target).lower() for target in _list(entry, "targets")] if "targets" in entry else None
        name = _text(entry.get("id")) or ""
        text = _text(entry.get("input"))
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{place}: a node, edge or anchor lacks its {error}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{place}: is no well-formed MRP graph: {error}") from error
    return Graph(name, text, framework, language, nodes, edges, tops, targets, place, has_id).checked()


def broken(entry: Any, place: str, fault: InputError) -> Graph:
    """What stands in for an entry that `from_json` refused."""
    fields = entry if isinstance(entry, dict) else {}
    graph = Graph(str(fields.get("id")), place=place, has_id=isinstance(fields.get("id"), str | int), fault=str(fault))
    if isinstance(fields.get("input"), str) and len(fields["input"]) <= LONGEST_INPUT:
        graph.input = fields["input"]
    for key in ("framework", "language"):
        if isinstance(fields.get(key), str):
            setattr(graph, key, fields[key].strip().lower() or None)
    return graph


def _list(entry: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(value := entry.get(key) or [], list):
        raise TypeError(f"`{key}` must be a list")
    return value


def _text(value: Any) -> str | None:
    if isinstance(value, dict | list):
        raise TypeError(f"{str(value)[:40]} stands where text should")
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _pairs(entry: dict[str, Any], key: str) -> list[tuple[str, str]]:
    names = _list(entry, key)
    values = _list(entry, "values")
    if len(names) != len(values):
        raise ValueError(f"{len(names)} `{key}` have {len(values)} `values`")
    return [(str(_text(name)), str(_text(value))) for name, value in zip(names, values, strict=True)]


def _span(anchor: dict[str, Any]) -> Span:
    if not all(isinstance(anchor[key], int | float) and anchor[key] % 1 == 0 for key in ("from", "to")):
        raise TypeError("an anchor's `from` and `to` must be whole numbers")
    return int(anchor["from"]), int(anchor["to"])


def to_json(graph: Graph) -> dict[str, Any]:
    """With today's date as `time`, without which mtool skips a line."""

    def present(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if value not in (None, [])}

    def parallel(key: str, pairs: list[tuple[str, str]]) -> dict[str, Any]:
        return {key: [name for name, _ in pairs], "values": [value for _, value in pairs]}

    nodes = [
        {"id": index, "label": node.label}
        | parallel("properties", node.properties)
        | {"anchors": [{"from": start, "to": end} for start, end in node.anchors]}
        for index, node in enumerate(graph.nodes)
    ]
    edges = [
        {"source": edge.source, "target": edge.target, "label": edge.label, "normal": edge.normal}
        | parallel("attributes", edge.attributes)
        for edge in graph.edges
    ]
    header = {
        "id": graph.id,
        "flavor": FLAVORS.get(graph.framework or ""),
        "framework": graph.framework,
        "language": graph.language,
        "version": 1.1,
        "time": date.today().isoformat(),
        "input": graph.input,
    }
    return present(header) | {
        "tops": graph.tops,
        "nodes": list(map(present, nodes)),
        "edges": list(map(present, edges)),
    }


def json_line(value: Any) -> str:
    """Text in any script stays readable, but nothing in it ends the line."""
    return LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))
