"""Graphs in PENMAN notation, through the `penman` library, and as Graphviz text.

What PENMAN has no syntax for goes into metadata (`::framework`, `::language`, `::anchors`) or into a role
(`:A@remote`), and is read back from there.
"""

import json
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from common.errors import InputError, require
from common.logs import log
from tasks.mrp.graphs import DEFAULT_LANGUAGE, LONGEST_INPUT, Edge, Graph, Node

EMPTY, SEVERAL = "amr-empty", "multi-sentence"
DEEPEST = 200
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"|[()]')
_METADATA = re.compile(r"(?:^|(?<=\s))::(\S+)[ \t]*(.*?)(?=\s::\S|$)")
_ALIGNMENT = re.compile(r"~(?:[a-z]\.?)?\d+(?:,\d+)*$")
_SYMBOL = re.compile(r'[^\s"()/:~#\\][^\s"()/:~\\]*')
_BARE_VALUE = re.compile(r"[-+]|-?\d+(\.\d+)?|imperative|expressive|interrogative")
_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def read(lines: Iterable[str], path: str) -> Iterator[Graph]:
    metadata: dict[str, str] = {}
    block: list[str] = []
    depth = first = graphs = 0
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("#") or not line.strip():
            comment = line.lstrip().lstrip("#").lstrip()
            if block and comment.startswith(("::id ", "::snt ")):
                break
            if comment.startswith("::id ") and "id" in metadata:
                raise InputError(f"{path}, line {number}: the entry before it, {metadata['id']}, has no graph")
            if not block and (sentence := re.search(r"(?:^|\s)::snt(?: |$)(.*?)(?= ::id \S+$|$)", comment)):
                metadata["snt"], comment = sentence[1].rstrip(), comment.replace(sentence[0], "")  # it may hold `::`
            if not block:
                metadata |= {key: value.strip() for key, value in _METADATA.findall(comment)}
            continue
        if not block and not line.lstrip().startswith("("):
            raise InputError(f"{path}, line {number}: expected a PENMAN graph, which starts with `(`")
        first = first if block else number
        block.append(line)
        for mark in _STRING_OR_BRACKET.finditer(line):
            depth += (mark[0] == "(") - (mark[0] == ")")
            if depth == 0 and (rest := line[mark.end() :].strip()) and not rest.startswith(("#", ")")):
                raise InputError(f"{path}, line {number}: the graph is closed before {rest[:40]!r}")
            if not 0 <= depth <= DEEPEST or len(block) > LONGEST_INPUT:
                cause = "has a `)` too many" if depth < 0 else f"is nested over {DEEPEST} deep, or is never closed"
                raise InputError(f"{path}, line {number}: the graph {cause}")
        if depth == 0:
            graphs += 1
            yield _graph("\n".join(block), {"id": str(graphs)} | metadata, f"{path}, line {first}")
            metadata, block = {}, []
    if block:
        raise InputError(f"{path}, line {first}: the graph that starts here lacks {depth} `)`")
    if "snt" in metadata:
        raise InputError(f"{path}: its last entry has no graph")


def _graph(text: str, metadata: dict[str, str], place: str) -> Graph:
    penman, name = require("penman", "mrp"), (metadata["id"].split() or [""])[0]
    logging.getLogger("penman").setLevel(logging.ERROR)
    place = f"{place} (id {name[:60]})"
    try:
        tree = penman.parse(text)
    except penman.DecodeError as error:
        raise InputError(
            f"{place}: not valid PENMAN: {error.message}, at {(error.text or '').strip()[:60]!r}"
        ) from error
    framework, language = metadata.get("framework", "amr").lower(), metadata.get("language", "").lower() or None
    graph = Graph(name, metadata.get("snt", metadata.get("tok")), framework, language, place=place)
    nodes = tree.nodes()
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
            elif label != "wiki":  # as in MRP
                node.properties.append((label, _unquoted(target)))
                if re.fullmatch(r"[a-z]\d+", target):
                    log.warning("%s: %s is no variable of this graph, so it is read as a constant", place, target)
    if len(nodes) == 1 and graph.nodes[0] == Node(EMPTY):
        graph.nodes = []
    graph.tops = [0] if graph.nodes else []
    for variable, spans in re.findall(r"(\S+)=(\d{1,9}:\d{1,9}(?:,\d{1,9}:\d{1,9})*)", metadata.get("anchors", "")):
        if variable in places and framework not in ("amr", "drg"):
            graph.nodes[places[variable]].anchors = [(int(a), int(b)) for a, b in re.findall(r"(\d+):(\d+)", spans)]
    return graph.checked()


def _unquoted(symbol: str) -> str:
    if not symbol.startswith('"'):
        return symbol
    try:
        return json.loads(symbol, strict=False).encode(errors="replace").decode()
    except ValueError:
        return symbol[1:-1]


def _quoted(text: str) -> str:
    return _BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text, ensure_ascii=False))


def _role(label: str | None, marks: Iterable[str] = ()) -> str:
    return ":" + re.sub(r'[\s"()/:~]', "_", "@".join([label or "", *marks]))


def _inverse(label: str | None) -> str:
    turned = Edge(0, 1, label).normalized()
    return str(turned.label) if turned.source else "mod" if label == "domain" else f"{label or ''}-of"


def write(graph: Graph) -> str:
    """PENMAN needs one connected graph with one top. Separate parts go under a `multi-sentence` node."""
    initials = (re.sub("[^a-z]", "", (node.label or "").lower())[:1] or "n" for node in graph.nodes)
    names = [f"{initial}{index}" for index, initial in enumerate(initials)]
    branches: list[list[tuple[str, Any]]] = [
        [] if node.label is None else [("/", node.label if _SYMBOL.fullmatch(node.label) else _quoted(node.label))]
        for node in graph.nodes
    ]
    edges_at: list[list[int]] = [[] for _ in names]
    for index, edge in enumerate(graph.edges):
        edges_at[edge.source].append(index)
        edges_at[edge.target].append(index)
    placed, written, roots = set[int](), set[int](), []
    for root in (each for each in [*graph.tops, *range(len(names))] if each not in placed):
        roots.append((names[root], branches[root]))
        placed.add(root)
        # An edge is written backwards only if no forward one is left to follow.
        forward, backward = deque([root]), deque([root])
        while forward or backward:
            forwards, here = bool(forward), (forward or backward).popleft()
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
            (_role(name), value if _BARE_VALUE.fullmatch(value) else _quoted(value)) for name, value in node.properties
        ]
    parts = [(f":snt{number}", root) for number, root in enumerate(roots, 1)]
    top = roots[0] if len(roots) == 1 else ("m", [("/", SEVERAL if roots else EMPTY), *parts])
    anchors = (
        f"{x}={','.join(f'{a}:{b}' for a, b in node.anchors)}"
        for x, node in zip(names, graph.nodes, strict=True)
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
    return "\n".join([*lines, f"# ::snt {_BREAKS.sub(' ', graph.input or '')}", tree, ""])


def dot(graph: Graph) -> str:
    def label(*lines: str | None) -> str:
        escaped = (re.sub(r'["\\]', r"\\\g<0>", each.replace("&", "&amp;")) for each in lines if each)
        return '"' + "\\n".join(re.sub("[\0-\x1f]", " ", each) for each in escaped) + '"'

    sentence = re.findall(r".{1,100}(?:\s|$)|.{100}", graph.input or "", re.DOTALL)[:10]
    lines = [f"digraph {{\n  labelloc=t label={label(graph.id, *sentence)}\n  node [shape=box style=rounded]"]
    for index, node in enumerate(graph.nodes):
        words = " ".join((graph.input or "")[start:end] for start, end in node.anchors)
        shown = words and f"\u2039{words if len(words) < 40 else f'{words[:18]} ... {words[-18:]}'}\u203a"
        text = label(node.label, *(f"{name}: {value}" for name, value in node.properties), shown)
        lines.append(f"  {index} [label={text}{' penwidth=3' * (index in graph.tops)}]")
    for edge in graph.edges:
        marks = [name for name, _ in edge.marked()]
        lines.append(
            f"  {edge.source} -> {edge.target} [label={label(edge.label, *marks)}{' style=dashed' * bool(marks)}]"
        )
    return "\n".join([*lines, "}"])
