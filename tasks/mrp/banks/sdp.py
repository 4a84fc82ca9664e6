"""SDP 2015 (Oepen et al. 2015): a table for each sentence, with a row for each token and a column for each predicate.

As in MRP, a token is a node only if it is a top or has an edge. Its label is its lemma.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from common.cli.errors import InputError
from tasks.mrp.graphs import MOST_NODES, Edge, Graph, Node, Word

NAME = "sdp"
HEADER = "#SDP 2015"
COLUMNS = "id", "form", "lemma", "pos", "top", "pred", "frame"
NOTHING = "_"
_FRAMEWORK_IN_NAME = re.compile(r"(?<![a-z])(dm|pas|psd)(?![a-z])")
_FIRST_ROW = re.compile(r"1(\t[^\t]+){3}\t[-+]\t[-+]\t")

Line = tuple[int, str]


def holds(lines: Sequence[str]) -> bool:
    """Whether these are the first lines of such a file."""
    return any(line.strip().upper() == HEADER or _FIRST_ROW.match(line) for line in lines)


def read(lines: Iterable[str], path: str) -> Iterator[Graph]:
    """The framework is that in the file's name, if there is one."""
    named = _FRAMEWORK_IN_NAME.search(Path(path).name.lower())
    for name, rows in _tables(lines):
        place = f"{path}, line {rows[0][0]}" + (f" (id {name[:60]})" if name else "")
        graph = Graph(name, None, named[1] if named else None, place=place, has_id=bool(name), format=NAME)
        try:
            _fill(graph, rows, path)
            yield graph.checked()
        except InputError as fault:
            yield graph.spoiled(fault)


def _tables(lines: Iterable[str]) -> Iterator[tuple[str, list[Line]]]:
    """Each starts at an id or at token 1, so that blank lines do not matter."""
    name = ""
    rows: list[Line] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if rows and line.startswith(("#", "1\t")):
            yield name, rows
            name = ""
            rows = []
        if line.startswith("#"):
            name = "" if line.upper() == HEADER else line[1:].strip()
        elif line and len(rows) <= MOST_NODES:
            rows.append((number, line))
    if rows:
        yield name, rows


def _fill(graph: Graph, lines: list[Line], path: str) -> None:
    """A parser's input has only the first four columns."""
    if len(lines) > MOST_NODES:
        raise InputError(f"{graph.place}: is beyond the limit of {MOST_NODES:,} tokens for one graph")
    rows = [line.split("\t") for _, line in lines]
    is_input = all(len(row) == 4 for row in rows)
    predicates = [index for index, row in enumerate(rows) if row[5:6] == ["+"]]
    for index, ((number, _), row) in enumerate(zip(lines, rows, strict=True)):
        if not is_input and len(row) != len(COLUMNS) + len(predicates):
            expected = f"{', '.join(COLUMNS)} and one for each of its {len(predicates)} predicate(s)"
            raise InputError(f"{path}, line {number}: has {len(row)} columns between tabs, not {expected}")
        if row[0] != str(index + 1) or not set(row[4:6]) <= {"+", "-"} or not row[1]:
            raise InputError(f"{path}, line {number}: expected token {index + 1}, with + or - as its top and pred")

    graph.input = " ".join(row[1] for row in rows)
    starts = itertools.accumulate((len(row[1]) + 1 for row in rows), initial=0)
    graph.words = [Word(start, start + len(row[1]), row[2], row[3]) for start, row in zip(starts, rows, strict=False)]
    tops = [index for index, row in enumerate(rows) if row[4:5] == ["+"]]
    edges = [
        (predicate, index, label)
        for index, row in enumerate(rows)
        for predicate, label in zip(predicates, row[len(COLUMNS) :], strict=True)
        if label != NOTHING
    ]
    in_graph = sorted({*tops, *(token for *ends, _ in edges for token in ends)})
    node_of = {token: node for node, token in enumerate(in_graph)}
    for token in in_graph:
        word = graph.words[token]
        properties = [(name, value) for name, value in [("pos", word.pos), ("frame", rows[token][6])] if value != "_"]
        graph.nodes.append(Node(word.lemma, properties, [(word.start, word.end)]))
    graph.edges = [Edge(node_of[source], node_of[target], label) for source, target, label in edges]
    graph.tops = [node_of[token] for token in tops]


def words_of(graph: Graph) -> list[Word]:
    """Those that were read; else each node's anchor, and the rest of the text split at spaces."""
    if graph.words:
        return graph.words
    text = graph.input or ""
    spans = []
    done = 0
    anchors = sorted(node.anchors[0] for node in graph.nodes if node.anchors)
    for start, end in [*anchors, (len(text), len(text))]:
        if start >= done:
            spans += [(done + word.start(), done + word.end()) for word in re.finditer(r"\S+", text[done:start])]
            spans += [(start, end)] if text[start:end].strip() else []
            done = end
    return [Word(start, end, text[start:end], NOTHING) for start, end in spans]


def write(graph: Graph) -> str:
    """A node stands at the word in which its anchor starts. Of several edges between two words, the first stays."""
    words = words_of(graph)
    token_of = {}
    for index, node in enumerate(graph.nodes):
        if not node.anchors:
            raise InputError(f"a graph of {graph.framework} has nodes without anchors, which SDP cannot hold")
        token_of[index] = next((at for at, word in enumerate(words) if node.anchors[0][0] < word.end), len(words) - 1)
    node_at = {token: graph.nodes[index] for index, token in reversed(token_of.items())}
    labels = {(token_of[edge.source], token_of[edge.target]): edge.label for edge in reversed(graph.edges)}
    predicates = sorted({source for source, _ in labels})
    tops = {token_of[top] for top in graph.tops}

    lines = [f"#{_cell(graph.id)}"]
    for token, word in enumerate(words):
        node = node_at.get(token, Node())
        properties = dict(node.properties)
        cells = [
            str(token + 1),
            (graph.input or "")[word.start : word.end],
            node.label or word.lemma,
            properties.get("pos", word.pos),
            "+" if token in tops else "-",
            "+" if token in predicates else "-",
            properties.get("frame"),
            *(labels.get((predicate, token)) for predicate in predicates),
        ]
        lines.append("\t".join(map(_cell, cells)))
    return "\n".join([*lines, ""])


def _cell(text: str | None) -> str:
    return " ".join((text or "").split()) or NOTHING
