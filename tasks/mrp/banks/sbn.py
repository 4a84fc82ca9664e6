"""SBN (Bos 2023), the sequence notation of the Parallel Meaning Bank, as graphs without anchors.

A box is a node with a `member` edge to each of its concepts. A role is an edge, or a property if it has a constant.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from common.cli.errors import InputError
from tasks.mrp.graphs import LINE_BREAKS, LONGEST_INPUT, Edge, Graph, Node

NAME = "sbn"
BOX, MEMBER = "box", "member"
UNLINKED = "CONTINUATION <0"
INVERTED = "AttributeOf", "ColourOf", "ContentOf", "InstanceOf", "PartOf", "SubOf"
_TOKEN = re.compile(r'"[^"]*"(?!\S)|%(?!\S).*|\S+')  # a comment goes to the end of its line
_CONCEPT = re.compile(r'[^\s"%]\S*\.[nvarx]\.\d\d')
_ROLE = re.compile(r"[A-Z][A-Za-z0-9-]*")
_TO_CONCEPT = re.compile(r"[-+]\d{1,9}")
_TO_BOX = re.compile(r"[<>]\d{1,9}")
_START = re.compile(rf"\s*({_CONCEPT.pattern}|[A-Z]+ +<\d+)(\s|$)")
_BARE = re.compile(r"now|speaker|hearer|[-+?]|[\d'][\w.:,'/]*")

Line = tuple[int, str]


class _Pointer(NamedTuple):
    """A role, whose argument may come later."""

    concept: int
    role: str
    argument: str
    among: list[int]  # the nodes of the boxes, or of the concepts
    position: int


def holds(lines: Sequence[str]) -> bool:
    """Whether these are the first lines of such a file."""
    return any(_START.match(line.rstrip().rpartition("\t")[2]) for line in lines)


def read(lines: Iterable[str], path: str, start: Sequence[str]) -> Iterator[Graph]:
    """Lines of `text<TAB>sbn`; or blocks of an id, a text and the SBN; or a parser's lines of SBN alone."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if not line.startswith("%%%"))
    filled = [line for line in start if line.strip() and not line.startswith("%%%")]
    alone = [bool(_START.match(line)) for line in filled]
    if holds([line for line in filled if not _START.match(line)]):
        yield from _of_columns(numbered, path)
    elif alone[:2] == [False, False] or alone[:3] == [False, True, False] or alone == [False, True]:
        yield from _of_blocks(numbered, path)
    else:
        yield from _of_lines(numbered, path)


def _of_columns(lines: Iterable[Line], path: str) -> Iterator[Graph]:
    for number, line in lines:
        if line.strip():
            text, _, meaning = line.rstrip().rpartition("\t") if "\t" in line.rstrip() else (line.rstrip(), "", "")
            yield _graph(None, text, meaning, f"{path}, line {number}")


def _of_blocks(lines: Iterable[Line], path: str) -> Iterator[Graph]:
    for is_filled, group in itertools.groupby(lines, key=lambda line: bool(line[1].strip())):
        if is_filled:
            numbers, texts = zip(*group, strict=True)
            has_id = len(texts) > 2 and not _START.match(texts[1])
            name = texts[0].strip() if has_id else None
            text, *meaning = texts[has_id:]
            yield _graph(name, text, "\n".join(meaning), f"{path}, line {numbers[0]}")


def _of_lines(lines: Iterable[Line], path: str) -> Iterator[Graph]:
    """A blank line between others is a parse that failed."""
    waiting = []
    for number, line in lines:
        waiting.append(_graph(None, None, line, f"{path}, line {number}"))
        if line.strip():
            yield from waiting
            waiting = []


def _graph(name: str | None, text: str | None, meaning: str, place: str) -> Graph:
    place += f" (id {name[:60]})" if name else ""
    graph = Graph(name or "", text, NAME, place=place, has_id=bool(name), format=NAME)
    try:
        if len(meaning) > LONGEST_INPUT:
            raise InputError(f"{place}: is beyond the limit of {LONGEST_INPUT:,} characters for one meaning")
        _fill(graph, [token for token in _TOKEN.findall(meaning) if token.split()[0] != "%"])
        return graph.checked()
    except InputError as fault:
        return graph.spoiled(fault)


def _fill(graph: Graph, tokens: list[str]) -> None:
    if not tokens:
        raise InputError(f"{graph.place}: has no SBN")
    graph.nodes = [Node(BOX)]
    graph.tops = [0]
    boxes = [0]
    concepts: list[int] = []
    pointers: list[_Pointer] = []
    unread = iter(tokens)
    for token in unread:
        if _CONCEPT.fullmatch(token):
            concepts.append(len(graph.nodes))
            graph.nodes.append(Node(token))
            graph.edges.append(Edge(boxes[-1], concepts[-1], MEMBER))
            continue
        argument = next(unread, "")
        if not _ROLE.fullmatch(token) or not argument or _CONCEPT.fullmatch(argument):
            raise InputError(f"{graph.place}: {token[:40]!r} is neither a concept nor a role with its argument")
        if _is_relation(token) and _TO_BOX.fullmatch(argument):
            box = len(graph.nodes)
            if argument[0] == "<" and _offset(argument):  # the bank has links from before the first box
                graph.edges.append(Edge(boxes[max(0, len(boxes) + _offset(argument))], box, token))
            elif _offset(argument):
                raise InputError(f"{graph.place}: `{token[:40]} {argument}` must point back, with <")
            boxes.append(box)
            graph.nodes.append(Node(BOX))
        elif not concepts:
            raise InputError(f"{graph.place}: the role {token[:40]} comes before any concept")
        elif _TO_BOX.fullmatch(argument):
            pointers.append(_Pointer(concepts[-1], token, argument, boxes, len(boxes) - 1 + _offset(argument)))
        elif _TO_CONCEPT.fullmatch(argument):
            pointers.append(_Pointer(concepts[-1], token, argument, concepts, len(concepts) - 1 + int(argument)))
        elif argument.count('"') % 2:
            raise InputError(f"{graph.place}: a quotation mark is not closed, at {argument[:40]}")
        else:
            graph.nodes[concepts[-1]].properties.append((token, argument.strip('"')))

    for concept, role, argument, among, position in pointers:
        if not 0 <= position < len(among):
            raise InputError(f"{graph.place}: `{role[:40]} {argument}` points beyond the meaning")
        graph.edges.append(Edge(concept, among[position], f"{role[:-2]}-of" if role in INVERTED else role))


def _is_relation(role: str) -> bool:
    """One between boxes. Operators are in capitals too, but have three letters."""
    return role.isupper() and len(role) > 3


def _offset(argument: str) -> int:
    return int(argument[1:]) * (1 if argument[0] == ">" else -1)


def well_formed(graph: Graph) -> Graph:
    """Of a parse, whose likeliest edges come first. The PMB's tools refuse a cycle, and an operator on a box."""
    boxes = [index for index, node in enumerate(graph.nodes) if node.label == BOX]
    first_box = next((top for top in graph.tops if top in boxes), boxes[0]) if boxes else None
    is_box = set(boxes)
    of_boxes = [
        edge
        for edge in graph.edges
        if edge.source in is_box and edge.target != first_box
        if edge.target not in is_box or _is_relation(edge.label or "")
    ]
    if first_box is not None:  # these come last, and so place only the concepts that no box has
        of_boxes += [Edge(first_box, index, MEMBER) for index in range(len(graph.nodes)) if index not in is_box]

    kept = []
    below = [{index} for index in range(len(graph.nodes))]

    def keep_unless_cycle(edge: Edge) -> bool:
        if edge.source in below[edge.target]:
            return False
        kept.append(edge)
        if edge.target not in below[edge.source]:
            for reached in below:
                if edge.source in reached:
                    reached |= below[edge.target]
        return True

    placed = set()
    for edge in of_boxes:
        if edge.target not in placed and keep_unless_cycle(edge):
            placed.add(edge.target)
    for edge in graph.edges:
        if edge.source not in is_box and not (edge.target in is_box and (edge.label or "").isupper()):
            keep_unless_cycle(edge)
    return replace(graph, edges=kept, tops=graph.tops if first_box is None else [first_box])


def as_written(graph: Graph) -> Graph:
    """What a reader of its SBN gets, so that a parse scores the same before it is written as after."""
    written = replace(graph, nodes=[], edges=[], tops=[])
    _fill(written, _TOKEN.findall(meaning_of(graph)))
    return written


def meaning_of(graph: Graph) -> str:
    """Always readable: what SBN cannot say, such as a second box for one concept, is left out."""
    nodes = graph.nodes
    boxes = [index for index, node in enumerate(nodes) if node.label == BOX]
    is_box = set(boxes)
    box_of: dict[int, int] = {}
    links: dict[int, Edge] = {}  # to each box
    roles: dict[int, list[Edge]] = defaultdict(list)
    for edge in graph.edges:
        label = edge.label or ""
        if edge.source not in is_box:
            roles[edge.source].append(edge)
        elif edge.target not in is_box:
            box_of.setdefault(edge.target, edge.source)
        elif _is_relation(label) and _ROLE.fullmatch(label) and edge.source != edge.target:
            links.setdefault(edge.target, edge)
    boxes = _in_order(boxes, graph.tops, links) or [-1]
    box_place = {box: place for place, box in enumerate(boxes)}
    members = defaultdict(list)
    for index in range(len(nodes)):
        if index not in is_box:
            members[box_of.get(index, boxes[0])].append(index)
    concept_place = {concept: place for place, concept in enumerate(itertools.chain(*(members[box] for box in boxes)))}

    tokens = []
    for place, box in enumerate(boxes):
        if place and box in links and box_place[links[box].source] < place:
            tokens.append(f"{links[box].label} <{place - box_place[links[box].source]}")
        elif place:
            tokens.append(UNLINKED)
        for concept in members[box]:
            tokens.append(_as_concept(nodes[concept].label))
            for name, value in nodes[concept].properties:
                tokens += [name, _as_constant(name, value)] if _ROLE.fullmatch(name) else []
            for edge in roles[concept]:
                role = re.sub("-of$", "Of", edge.label or "")
                if not _ROLE.fullmatch(role):
                    continue
                if edge.target not in is_box:
                    tokens += [role, f"{concept_place[edge.target] - concept_place[concept]:+}"]
                elif not _is_relation(role):
                    offset = box_place[edge.target] - place
                    tokens += [role, f">{offset}" if offset > 0 else f"<{-offset}"]
    return " ".join(tokens) or _as_concept(None)


def _in_order(boxes: list[int], tops: list[int], links: dict[int, Edge]) -> list[int]:
    """The top first, and each box after the one that links to it; otherwise as they are."""
    placed: dict[int, None] = {}
    for box in sorted(boxes, key=lambda box: box not in tops or box in links):
        above: dict[int, None] = {}
        while box not in placed and box not in above:
            above[box] = None
            box = links[box].source if box in links else box
        placed |= dict.fromkeys(reversed(above))
    return list(placed)


def _as_concept(label: str | None) -> str:
    name = re.sub(r"\s", "_", label or "").lstrip('"%') or "entity"
    return name if _CONCEPT.fullmatch(name) else f"{name}.n.01"


def _as_constant(role: str, value: str) -> str:
    is_bare = value == "?" or (role != "Name" and _BARE.fullmatch(value) and not _CONCEPT.fullmatch(value))
    return value if is_bare else '"' + re.sub(r"\s", " ", value.replace('"', "'")) + '"'


def write(graph: Graph) -> str:
    text = LINE_BREAKS.sub(" ", graph.input or "").replace("\t", " ")
    return f"{text}\t{meaning_of(graph)}"
