"""Graphs in PENMAN notation, through the `penman` library, and as Graphviz text.

What PENMAN has no syntax for goes into metadata (`::framework`, `::language`, `::anchors`) or into a role
(`:A@remote`), and is read back from there.
"""

import json
import logging
import re
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from common.cli.errors import InputError, require
from common.logs import log
from tasks.mrp.graphs import DEFAULT_LANGUAGE, LINE_BREAKS, LONGEST_INPUT, Edge, Graph, Node, json_line

EMPTY, SEVERAL = "amr-empty", "multi-sentence"
LONGEST_GRAPH = 10 * LONGEST_INPUT  # characters, without indentation
Nodes = list[tuple[str, list[tuple[str, Any]]]]  # the variable and the branches of each
_KEY = re.compile(r"(?<!\S)::(\S+)")
_KEYS_OF_BANKS = frozenset({"id", "tok", "date", "annotator", "preferred", "save-date", "file", "alignments"})
_AWAITS_VALUE = re.compile(r':[^\s"()/:]*$')
_ALIGNMENT = re.compile(r"~(?:[a-z]\.?)?\d+(?:,\d+)*$")
_SYMBOL = re.compile(r'[^\s"()/:~#\\][^\s"()/:~\\]*')
_BARE_VALUE = re.compile(r"[-+]|-?\d+(\.\d+)?|imperative|expressive|interrogative")


@dataclass
class _Entry:
    metadata: dict[str, str]
    start: int  # the line of its graph, or else of its comments
    lines: list[tuple[int, str]] = field(default_factory=list)  # of the graph, with their numbers
    length: int = 0


def read(lines: Iterable[str], path: str) -> Iterator[Graph]:
    """An entry that cannot be read gives a graph with a `fault`, and those after it are read as usual."""
    for entry in _entries(lines):
        metadata = entry.metadata
        name = (metadata.get("id", "").split() or [""])[0]
        place = f"{path}, line {entry.start}" + (f" (id {name[:60]})" if name else "")
        framework = metadata.get("framework", "amr").lower()
        language = metadata.get("language", "").lower() or None
        sentence = metadata.get("snt", metadata.get("tok"))
        graph = Graph(name, sentence, framework, language, place=place, has_id=bool(name))
        try:
            _fill(graph, _parsed(entry, path, place), metadata.get("anchors", ""))
        except InputError as fault:
            graph = graph.spoiled(fault)
        yield graph


def _entries(lines: Iterable[str]) -> Iterator[_Entry]:
    """Told apart by their layout and not by brackets, so that a bracket that is missing spoils only one."""
    entry: _Entry | None = None  # the one whose graph is being read
    comments = _Entry({}, 0)  # those since
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith("#"):
            metadata = _metadata(line.lstrip("#").lstrip())
            names = metadata.keys() & {"id", "snt"}
            if names and entry:
                yield entry
                entry = None
            if names & comments.metadata.keys():  # the entry before has no graph
                yield comments
                comments = _Entry({}, 0)
            comments.metadata |= metadata
            comments.start = comments.start or (number if names else 0)
        elif line:
            if entry and line.startswith("(") and not _AWAITS_VALUE.search(entry.lines[-1][1]):
                yield entry
                entry = None
            entry = entry or _Entry(comments.metadata, number)
            entry.length += len(line)
            if entry.length <= LONGEST_GRAPH or not entry.lines:
                entry.lines.append((number, line))
            comments = _Entry({}, 0)
    if entry or comments.start:
        yield entry or comments


def _metadata(comment: str) -> dict[str, str]:
    """The `::key value` fields. A sentence that has a line of its own may hold `::`, at which `penman` would cut it."""
    keys = list(_KEY.finditer(comment))
    if keys and keys[0][1] == "snt":
        cut = next((index for index, key in enumerate(keys) if key[1] in _KEYS_OF_BANKS), len(keys))
        keys = keys[:1] + keys[cut:]
    ends = [key.start() for key in keys[1:]] + [len(comment)]
    values = {key[1]: comment[key.end() + 1 : end].rstrip() for key, end in zip(keys, ends, strict=False)}
    # Anchors count from the sentence's first character, also if that is a blank.
    return {name: value if name == "snt" else value.lstrip() for name, value in values.items()}


def _parsed(entry: _Entry, path: str, place: str) -> Nodes:
    if not entry.lines:
        raise InputError(f"{place}: has no graph")
    if entry.length > LONGEST_GRAPH:
        raise InputError(f"{place}: is beyond the limit of {LONGEST_GRAPH:,} characters for one graph")
    penman = require("penman", "mrp")
    logging.getLogger("penman").setLevel(logging.ERROR)
    # `iterparse` stops in silence at what starts no graph. An empty graph at the end shows whether it got there.
    unread = deque([*(line for _, line in entry.lines), "()"])
    try:
        trees = list(penman.iterparse(unread.popleft() for _ in range(len(unread))))
        nodes = trees[0].nodes() if trees else []
    except RecursionError:
        raise InputError(f"{place}: the graph is nested too deeply") from None
    except penman.DecodeError as error:
        if not 0 < error.lineno <= len(entry.lines):
            raise InputError(f"{place}: the graph that starts here lacks a `)`") from error
        number, line = entry.lines[error.lineno - 1]
        cause = f"{error.message}, at {line[error.offset :][:60]!r}"
        raise InputError(f"{path}, line {number}: not valid PENMAN: {cause}") from error
    if not nodes:
        raise InputError(f"{place}: expected a PENMAN graph, which starts with `(` and a variable")
    if unread or len(trees) != 2:
        number, _ = entry.lines[min(len(entry.lines) - len(unread), len(entry.lines) - 1)]
        raise InputError(f"{path}, line {number}: more follows the end of the graph; is there a `)` too many?")
    return nodes


def _fill(graph: Graph, nodes: Nodes, anchors: str) -> None:
    place = graph.place
    if len(places := {variable: index for index, (variable, _) in enumerate(nodes)}) < len(nodes):
        raise InputError(f"{place}: a variable is defined twice")
    for index, (_, branches) in enumerate(nodes):
        graph.nodes.append(node := Node())
        for role, target in branches:
            target = target[0] if isinstance(target, tuple) else target and _ALIGNMENT.sub("", target)
            label, *marks = _ALIGNMENT.sub("", role)[1:].split("@")
            if role == "/":
                node.label = target and _unquoted(target)
            elif target is None:
                raise InputError(f"{place}: {role} has no value")
            elif target in places:
                ends = (places[target], index, None) if label == "-of" else (index, places[target], label or None)
                graph.edges.append(Edge(*ends, attributes=[(mark, "true") for mark in marks]))
            elif label == "wiki":  # no property, as in MRP
                node.wiki = _unquoted(target)
            else:
                node.properties.append((label, _unquoted(target)))
                if re.fullmatch(r"[a-z]\d+", target):
                    log.warning("%s: %s is no variable of this graph, so it is read as a constant", place, target)
    if len(nodes) == 1 and graph.nodes[0] == Node(EMPTY):
        graph.nodes = []
    graph.tops = [0] if graph.nodes else []
    for variable, spans in re.findall(r"(?<!\S)(\S+)=(\d{1,9}:\d{1,9}(?:,\d{1,9}:\d{1,9})*)", anchors):
        if variable in places and graph.nodes and graph.framework not in ("amr", "drg"):
            graph.nodes[places[variable]].anchors = [(int(a), int(b)) for a, b in re.findall(r"(\d+):(\d+)", spans)]
    graph.checked()


def _unquoted(symbol: str) -> str:
    if not symbol.startswith('"'):
        return symbol
    try:
        return json.loads(symbol, strict=False).encode(errors="replace").decode()
    except ValueError:
        return symbol[1:-1]


def _role(label: str | None, marks: Iterable[str] = ()) -> str:
    return ":" + re.sub(r'[\s"()/:~]', "_", "@".join([label or "", *marks]))


def _inverse(label: str | None) -> str:
    turned = Edge(0, 1, label).normalized()
    return str(turned.label) if turned.source else "mod" if label == "domain" else f"{label or ''}-of"


def write(graph: Graph) -> str:
    """PENMAN needs one connected graph with one top. Separate parts go under a `multi-sentence` node."""
    initials = (re.sub("[^a-z]", "", (node.label or "").lower())[:1] or "n" for node in graph.nodes)
    names = [f"{initial}{index}" for index, initial in enumerate(initials)]
    branches: list[list[tuple[str, Any]]] = [[] for _ in names]
    for branch, node in zip(branches, graph.nodes, strict=True):
        if node.label is not None:
            branch.append(("/", node.label if _SYMBOL.fullmatch(node.label) else json_line(node.label)))
    edges_at: list[list[int]] = [[] for _ in names]
    for index, edge in enumerate(graph.edges):
        edges_at[edge.source].append(index)
        edges_at[edge.target].append(index)
    placed = set[int]()
    written = set[int]()
    roots = []
    for root in (index for index in [*graph.tops, *range(len(names))] if index not in placed):
        roots.append((names[root], branches[root]))
        placed.add(root)
        # An edge is written backwards only if no forward one is left to follow.
        forward = deque([root])
        backward = deque([root])
        while forward or backward:
            forwards = bool(forward)
            here = (forward or backward).popleft()
            for index in edges_at[here]:
                edge = graph.edges[index]
                there = edge.target if forwards else edge.source
                if index in written or (edge.source != here if forwards else there in placed):
                    continue
                role = _role(edge.label if forwards else _inverse(edge.label), [name for name, _ in edge.marked()])
                branches[here].append((role, names[there] if there in placed else (names[there], branches[there])))
                written.add(index)
                if there not in placed:
                    placed.add(there)
                    forward.append(there)
                    backward.append(there)
    for own, node in zip(branches, graph.nodes, strict=True):
        own += [
            (_role(name), value if _BARE_VALUE.fullmatch(value) else json_line(value))
            for name, value in node.properties
        ]
    parts = [(f":snt{number}", root) for number, root in enumerate(roots, 1)]
    top = roots[0] if len(roots) == 1 else ("m", [("/", SEVERAL if roots else EMPTY), *parts])
    anchors = (
        f"{name}={','.join(f'{a}:{b}' for a, b in node.anchors)}"
        for name, node in zip(names, graph.nodes, strict=True)
        if node.anchors
    )
    metadata = {
        "id": re.sub(r"\s", "_", graph.id),
        "framework": graph.framework != "amr" and graph.framework,
        "language": graph.language != DEFAULT_LANGUAGE and graph.language,
        "anchors": " ".join(anchors),
    }
    lines = [f"# ::{key} {value}" for key, value in metadata.items() if value]
    tree = require("penman", "mrp").format(top, indent=4)
    return "\n".join([*lines, f"# ::snt {LINE_BREAKS.sub(' ', graph.input or '')}", tree, ""])


def dot(graph: Graph) -> str:
    return "\n".join([dot_header(graph), *dot_body(graph), "}"])


def _dot_label(*lines: str | None) -> str:
    escaped = (re.sub(r'["\\]', r"\\\g<0>", line.replace("&", "&amp;")) for line in lines if line)
    return '"' + "\\n".join(re.sub("[\0-\x1f]", " ", line) for line in escaped) + '"'


def dot_header(graph: Graph) -> str:
    sentence = re.findall(r".{1,100}(?:\s|$)|.{100}", graph.input or "", re.DOTALL)[:10]
    return f"digraph {{\n  labelloc=t label={_dot_label(graph.id, *sentence)}\n  node [shape=box style=rounded]"


def dot_body(
    graph: Graph, prefix: str = "", red_nodes: Container[int] = (), red_edges: Container[int] = ()
) -> Iterator[str]:
    red = " color=red fontcolor=red"
    for index, node in enumerate(graph.nodes):
        words = " ".join((graph.input or "")[start:end] for start, end in node.anchors)
        shown = words and f"\u2039{words if len(words) < 40 else f'{words[:18]} ... {words[-18:]}'}\u203a"
        text = _dot_label(node.label, *(f"{name}: {value}" for name, value in node.properties), shown)
        style = " penwidth=3" * (index in graph.tops) + red * (index in red_nodes)
        yield f"  {prefix}{index} [label={text}{style}]"
    for index, edge in enumerate(graph.edges):
        marks = [name for name, _ in edge.marked()]
        style = " style=dashed" * bool(marks) + red * (index in red_edges)
        yield f"  {prefix}{edge.source} -> {prefix}{edge.target} [label={_dot_label(edge.label, *marks)}{style}]"
