"""What differs between frameworks, and a graph in the one form that the parser predicts for all of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tasks.mrp import rules
from tasks.mrp.banks import sentiment
from tasks.mrp.graphs import Edge, Graph
from tasks.mrp.tokens import Token, overlapping

UNLABELLED, LEAF, INNER = "<none>", "<leaf>", "<inner>"  # node labels; a DRG box and the PTG root are unlabelled
ROLE, PROPERTY = "<role>", "<property>"  # start the label of a DRG role, and of the edge to a property's node
IN = "in"
FRAME = re.compile(r".*w\d+(f.*)")  # of a valency frame such as ev-w218f2, the part that the lemma does not fix


@dataclass(frozen=True)
class Framework:
    """A description. Those of other frameworks than these seven are read off their graphs, in `describing`."""

    name: str
    anchors: str | None  # what a node has: one `span`, `some` tokens, `any` number of them, one `token`; or nothing
    properties: str | None  # predicted as `nodes` of their own, or as `classes`
    tops: str | None  # `one` or `any` number are predicted; else the top follows from the graph
    separators: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()  # heads that its languages have in common
    shape: str = "connected"  # or a `tree`, or `any`
    labels: str = "open"  # made from words by rules, or a `closed` set
    may_be_empty: bool = False

    @property
    def has_flags(self) -> bool:
        """Whether a node is marked as a property's value, or as a DRG constant."""
        return self.properties == "nodes" or self.name == "drg"


FRAMEWORKS = {
    framework.name: framework
    for framework in (
        Framework("amr", None, "nodes", "one", ("", "-"), ("edge", "top", "flag")),
        Framework("drg", None, None, "one", ("", "~"), ("edge", "top", "flag")),
        Framework("eds", "span", "nodes", "one", ("", "+", "-")),
        Framework("ptg", "any", "classes", None, ("", "_"), ("edge", "anchor")),
        Framework("ucca", "some", None, None, (), ("label", "edge", "anchor"), shape="tree", labels="closed"),
        Framework("dm", "token", "classes", "any", ("", "+", "_"), shape="any"),
        Framework("psd", "token", "classes", "any", ("", "+", "_"), shape="any"),
    )
}


def framework_of(pair: str, anchored: bool = True) -> Framework:
    """One of the seven. `anchored` is whether its training graphs have anchors, which Chinese AMR may or may not."""
    name = pair.partition(":")[0]
    if pair == "amr:zho" and anchored:
        return replace(FRAMEWORKS[name], anchors="any", separators=("", "+", "-"))
    return FRAMEWORKS[name]


@dataclass
class Point:
    """A node as the parser predicts it."""

    label: str
    tokens: tuple[int, ...] = ()
    flagged: bool = False
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # a name may have several values
    is_top: bool = False


@dataclass
class Target:
    pair: str
    framework: Framework
    tokens: list[Token]
    points: list[Point]
    edges: list[Edge]  # a label of None is not learned
    place: str

    def case(self, point: Point) -> rules.Case:
        framework = self.framework
        label = point.label.lower()
        is_closed = framework.labels == "closed" and not point.flagged
        if is_closed or label in (UNLABELLED, LEAF, INNER) or label.startswith(ROLE):
            return rules.Case(label, ())
        words = [self.tokens[index] for index in point.tokens] if framework.anchors else self.tokens
        return rules.Case(label, words_of(words, framework))


def words_of(tokens: Sequence[Token], framework: Framework) -> rules.Words:
    """What a rule reads. A span of several tokens loses a punctuation mark at each end, but not a leading minus."""
    if framework.anchors in ("span", "token"):
        if len(tokens) > 1 and not tokens[-1].form[0].isalnum():
            tokens = tokens[:-1]
        if len(tokens) > 1 and not tokens[0].form[0].isalnum() and tokens[0].form != "-":
            tokens = tokens[1:]
    return tuple((token.form.lower(), token.lemma.lower()) for token in tokens)


def target_of(graph: Graph, tokens: list[Token], framework: Framework, normalize: bool) -> Target:
    if graph.format == sentiment.NAME:
        graph = sentiment.merged(graph)
    edges = [edge.normalized() if normalize and framework.name in ("amr", "eds") else edge for edge in graph.edges]
    edges = [Edge(edge.source, edge.target, edge.label or "", None, edge.marked()) for edge in edges]
    points = [
        Point(node.label or UNLABELLED, overlapping(tokens, node.anchors) if framework.anchors else ())
        for node in graph.nodes
    ]
    for top in graph.tops[: None if framework.tops == "any" else 1]:
        points[top].is_top = True
    for index, node in enumerate(graph.nodes):
        if framework.name == "ptg":
            points[index].label = points[index].label.replace("\\/", "/")
        for name, value in node.properties:
            if framework.properties == "nodes":
                edges.append(Edge(index, len(points), PROPERTY + name))
                points.append(Point(value or UNLABELLED, points[index].tokens, flagged=True))
            elif framework.properties == "classes":
                frame = FRAME.fullmatch(value) if name == "frame" else None
                points[index].classes[name] = (*points[index].classes.get(name, ()), frame[1] if frame else value)
    if framework.name == "drg":
        points, edges = _without_roles(points, edges)
    elif framework.name == "ucca":
        _anchor_units(points, edges)
    return _in_canonical_order(Target(graph.pair, framework, tokens, points, edges, graph.place))


def _without_roles(points: list[Point], edges: list[Edge]) -> tuple[list[Point], list[Edge]]:
    """A role between two entities becomes one edge. One that is more, such as a member of a box, stays a node."""
    entering = defaultdict(list)
    leaving = defaultdict(list)
    for edge in edges:
        entering[edge.target].append(edge)
        leaving[edge.source].append(edge)
    is_role = [point.label[0].isupper() for point in points]
    collapsed = set()
    for index, point in enumerate(points):
        if len(point.label) > 2 and point.label[0] == point.label[-1] == '"':
            point.label = point.label[1:-1]
            point.flagged = True
        elif is_role[index]:
            point.label = ROLE + point.label
            touching = entering[index] + leaving[index]
            if len(entering[index]) == len(leaving[index]) == 1 and not any(edge.label for edge in touching):
                ends = touching[0].source, touching[1].target
                if ends[0] != ends[1] and not any(is_role[end] or points[end].label == UNLABELLED for end in ends):
                    collapsed.add(index)
                    edges = [*edges, Edge(*ends, point.label)]
    kept = [index for index in range(len(points)) if index not in collapsed]
    place = {old: new for new, old in enumerate(kept)}
    return [points[index] for index in kept], [
        Edge(place[edge.source], place[edge.target], None if edge.label in ("", IN) else edge.label)
        for edge in edges
        if edge.source in place and edge.target in place
    ]


def _anchor_units(points: list[Point], edges: list[Edge]) -> None:
    """An inner unit is anchored to all that is below it, by primary edges."""
    parents = defaultdict(list)
    sources = {edge.source for edge in edges}
    for edge in (edge for edge in edges if "remote" not in dict(edge.attributes)):
        parents[edge.target].append(edge.source)
    below = [set(point.tokens) for point in points]
    for index, point in enumerate(points):
        waiting = list(parents[index])
        while waiting:
            if not below[above := waiting.pop()].issuperset(point.tokens):
                below[above].update(point.tokens)
                waiting += parents[above]
    for index, point in enumerate(points):
        point.label = INNER if index in sources else LEAF
        point.tokens = tuple(sorted(below[index]))


def _in_canonical_order(target: Target) -> Target:
    """Nodes sorted by what they are and what surrounds them, so that no tie depends on their order in a file."""

    def ranks(keys: list[str]) -> list[int]:
        rank = {key: index for index, key in enumerate(sorted(set(keys)))}
        return [rank[key] for key in keys]

    colours = ranks(
        [
            repr((point.tokens, point.label, point.flagged, point.is_top, sorted(point.classes.items())))
            for point in target.points
        ]
    )
    while len(set(colours)) < len(colours):
        around: list[list[str]] = [[] for _ in colours]
        for edge in target.edges:
            around[edge.source].append(f">{edge.label}{edge.attributes}{colours[edge.target]}")
            around[edge.target].append(f"<{edge.label}{edge.attributes}{colours[edge.source]}")
        finer = ranks([f"{colour:06}{sorted(neighbours)}" for colour, neighbours in zip(colours, around, strict=True)])
        if len(set(finer)) == len(set(colours)):  # alike in every way: single one out, and go on
            chosen = colours.index(min(colour for colour, times in Counter(colours).items() if times > 1))
            finer = ranks([f"{colour:06}{index == chosen}" for index, colour in enumerate(colours)])
        colours = finer
    points = [target.points[index] for index in sorted(range(len(colours)), key=colours.__getitem__)]
    edges = [replace(edge, source=colours[edge.source], target=colours[edge.target]) for edge in target.edges]
    return replace(
        target, points=points, edges=sorted(edges, key=lambda edge: (edge.source, edge.target, edge.label or ""))
    )
