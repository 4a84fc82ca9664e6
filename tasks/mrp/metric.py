"""The MRP metric (Oepen et al. 2020), with the restrictions and the output of its reference scorer, mtool."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from common.cli.errors import require
from tasks.mrp.correspondence import NONE, Problem, Search
from tasks.mrp.graphs import FLAVORS, Graph, Span

KINDS = "tops", "labels", "properties", "anchors", "edges", "attributes"
BLANKS = " \t\n\f"
TRIMMED = BLANKS + ".?!;,:\u201c\"\u201d\u2018'\u2019()[]{}"
MOST_LINKS = 1_000_000  # pairs of like tuples that a search considers
MOST_VISITED = 1_500  # UCCA units for which mtool's order of visits is worked out
MOST_COVERED = 10**7  # and units times the stretches of text between their anchors


def positions(spans: Iterable[Span], text: str) -> tuple[Span, ...]:
    """The characters that an anchor stands for, less blanks, as the fewest spans."""
    trimmed = []
    for start, end in _merged(sorted(span for span in spans if span[0] < span[1]), text, overlap=1):
        inner = text[start:end].lstrip(TRIMMED)
        first = min(end, len(text)) - len(inner)
        if inner:
            trimmed.append((first, first + len(inner.rstrip(TRIMMED))))
    return tuple(_merged(trimmed, text, overlap=0))


def _merged(spans: Iterable[Span], text: str, overlap: int) -> list[Span]:
    """Join spans with only blanks between them, and in the last `overlap` characters of the first."""
    merged: list[Span] = []
    for start, end in spans:
        if merged and (start <= merged[-1][1] or not text[merged[-1][1] - overlap : start].strip(BLANKS)):
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


@dataclass
class TupleSet:
    """What the search compares: distinct (node, feature) and (source, target, feature)."""

    size: int
    of_nodes: list[tuple[int, tuple[Any, ...]]]
    of_edges: list[tuple[int, int, tuple[Any, ...]]]

    def renamed(self, names: Sequence[int]) -> set[tuple[Any, ...]]:
        return {(names[node], feature) for node, feature in self.of_nodes} | {
            (names[source], names[target], feature) for source, target, feature in self.of_edges
        }

    def features(self) -> Counter[Hashable]:
        return Counter(graph_tuple[-1] for graph_tuple in (*self.of_nodes, *self.of_edges))


class Tuples(TupleSet):
    """A graph as the MRP metric sees it. Each feature is led by its kind."""

    def __init__(self, graph: Graph, text: str | None) -> None:
        self.size = len(graph.nodes)
        self.text = text or ""
        of_nodes: list[tuple[int, tuple[Any, ...]]] = [(top, ("tops",)) for top in graph.tops]
        self.words: list[tuple[Span, ...]] = []
        for index, node in enumerate(graph.nodes):
            self.words.append(positions(node.anchors, self.text))
            of_nodes += [(index, ("labels", node.label.lower()))] if node.label is not None else []
            of_nodes += [(index, ("properties", name.lower(), value.lower())) for name, value in node.properties]
            if any(start < end for start, end in node.anchors):
                of_nodes.append((index, ("anchors", self.words[index] if text else tuple(sorted(node.anchors)))))
        of_edges: list[tuple[int, int, tuple[Any, ...]]] = []
        self.edges = [
            edge.normalized()
            for edge in {(stated.source, stated.target, stated.label): stated for stated in graph.edges[::-1]}.values()
        ]
        for edge in self.edges:
            label = edge.label and edge.label.lower()
            of_edges.append((edge.source, edge.target, ("edges", label)))
            of_edges += [(edge.source, edge.target, ("attributes", label, *attribute)) for attribute in edge.marked()]
        self.of_nodes = list(dict.fromkeys(of_nodes))
        self.of_edges = list(dict.fromkeys(of_edges))

    def below(self) -> np.ndarray:
        """(nodes, nodes) whether the second is reached from the first by edges that are not remote."""
        sparse = require("scipy.sparse", "mrp", "scipy")
        reached = np.zeros((self.size, self.size), bool)
        for edge in (edge for edge in self.edges if "remote" not in dict(edge.marked())):
            reached[edge.source, edge.target] = True
        primary = sparse.csr_array(reached, dtype=float)
        for start in range(0, self.size, 256):  # distances take eight times the memory
            nodes = np.arange(start, min(start + 256, self.size))
            distances = sparse.csgraph.dijkstra(primary, indices=nodes, unweighted=True)
            reached[nodes] |= np.isfinite(distances) & (distances > 0)
        return reached


def _equal_pairs(gold: Sequence[Hashable], system: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray, bool]:
    """The places of equal items on both sides, and whether those are all."""
    ids: dict[Hashable, int] = {}
    one, other = (np.array([ids.setdefault(feature, len(ids)) for feature in side], int) for side in (gold, system))
    order = other.argsort(kind="stable")
    starts = other[order].searchsorted(one)
    ends = other[order].searchsorted(one, "right")
    sizes = ends - starts
    if not (whole := sizes.sum() <= MOST_LINKS):  # the commonest are left out of the search
        rarest = sizes.argsort(kind="stable")
        sizes[rarest[sizes[rarest].cumsum() > MOST_LINKS]] = 0
    left = np.arange(len(one)).repeat(sizes)
    return left, order[np.arange(len(left)) + (starts - (sizes.cumsum() - sizes))[left]], bool(whole)


def problem_of(gold: TupleSet, system: TupleSet, framework: str | None) -> tuple[Problem, bool]:
    """And whether it is the whole problem. If not, its solutions are allowed, but its bounds say nothing."""
    gains = np.zeros((gold.size, system.size), np.int32)
    # A loop is a tuple of one node.
    singles = [side.of_nodes + [(x, feature) for x, y, feature in side.of_edges if x == y] for side in (gold, system)]
    one, other, all_nodes = _equal_pairs(*([feature for _, feature in side] for side in singles))
    nodes = [np.array([node for node, _ in side], int) for side in singles]
    np.add.at(gains, (nodes[0][one], nodes[1][other]), 1)
    doubles = [
        [edge_tuple for edge_tuple in side.of_edges if edge_tuple[0] != edge_tuple[1]] for side in (gold, system)
    ]
    one, other, all_edges = _equal_pairs(*([edge_tuple[2] for edge_tuple in side] for side in doubles))
    ends = [np.array([edge_tuple[:2] for edge_tuple in side], np.int32).reshape(-1, 2) for side in doubles]
    columns = ends[0][one, 0], ends[1][other, 0], ends[0][one, 1], ends[1][other, 1], one.astype(np.int32)
    links = np.column_stack(columns)
    whole = all_nodes and all_edges
    if framework != "ucca" or not gains.size:
        return Problem(gains, links, ordered=FLAVORS.get(framework or "") == 0), whole
    # Leaves go with leaves, and what is below a unit stays below its partner. mtool checks each unit only against
    # those that its search has visited before it, so its order of visits is part of the metric.
    assert isinstance(gold, Tuples) and isinstance(system, Tuples)
    below = gold.below(), system.below()
    is_edge = np.array([feature[0] == "edges" for _, _, feature in doubles[0]], bool)
    turn = _visits(gold, system, below, links[is_edge[one]])
    barred = np.not_equal.outer(below[0].any(1), below[1].any(1))
    checked = below[0] & ~np.eye(gold.size, dtype=bool)
    if turn is not None:  # else all are checked, which is safe in any order
        barred = barred & (turn > 0)[:, None]
        checked = checked & (turn < turn[:, None])
    gains[barred] = -1
    allowed = (gains[links[:, 0], links[:, 1]] >= 0) & (gains[links[:, 2], links[:, 3]] >= 0)
    return Problem(gains, links[allowed], nesting=(checked, below[1])), whole and turn is not None


def _visits(gold: Tuples, system: Tuples, below: Sequence[np.ndarray], edge_links: np.ndarray) -> np.ndarray | None:
    """Each gold unit's turn in a greedy pairing: by agreement on being the top, then shared text, then like edges.

    None if the graphs are too large for that.
    """
    cuts = np.unique([0, *(edge for spans in gold.words + system.words for span in spans for edge in span)])
    if (size := max(gold.size, system.size)) > MOST_VISITED or size * len(cuts) > MOST_COVERED:
        return None
    is_top = []
    covers = []
    for side, reached in zip((gold, system), below, strict=True):
        is_top.append(np.isin(np.arange(side.size), [node for node, feature in side.of_nodes if feature == ("tops",)]))
        anchored = np.zeros((side.size, len(cuts) - 1), np.float32)  # (nodes, stretches between cuts)
        for node, spans in enumerate(side.words):
            for start, end in cuts.searchsorted(spans):
                anchored[node, start:end] = 1
        covers.append((anchored + reached @ anchored).clip(max=1))
    letters_before = np.cumsum([0, *(letter not in BLANKS for letter in gold.text.ljust(cuts[-1]))])
    keys = np.zeros((3, gold.size, system.size + 1))  # the last column is for having no partner
    for end in (0, 2):
        np.add.at(keys[0], (edge_links[:, end], edge_links[:, end + 1]), 1)
    keys[1, :, :-1] = (covers[0] * np.diff(letters_before[cuts]).astype(np.float32)) @ covers[1].T
    keys[2, :, :-1] = np.where(is_top[0][:, None] == is_top[1], 1, -1)
    keys[2, :, -1] = -1 * is_top[0]
    turns: dict[int, int] = {}
    taken = set()
    for cell in np.lexsort(-keys.reshape(3, -1)).tolist():
        node, partner = divmod(cell, system.size + 1)
        if node not in turns and (partner not in taken or partner == system.size):
            turns[node] = len(turns)
            taken.add(partner)
            if len(turns) == gold.size:
                break
    return np.array([turns[node] for node in range(gold.size)])


class Match(NamedTuple):
    choice: np.ndarray  # each gold node's partner, or NONE
    gold: set[tuple[Any, ...]]  # its tuples, with the nodes named as their partners; node i without one is -2 - i
    system: set[tuple[Any, ...]]
    bound: int  # no correspondence shares more


def match(gold: TupleSet, system: TupleSet, framework: str | None, thorough: bool) -> Match:
    """The best correspondence that the search finds. Unless `thorough`, it never branches."""
    problem, whole = problem_of(gold, system, framework)
    ceiling = (gold.features() & system.features()).total()
    search = Search(problem, ceiling)
    if thorough:
        search.go_on()
    choices = [search.best] if whole else [search.best, problem.in_order()]  # the search did not see all that it gains
    theirs = system.renamed(range(system.size))
    matches = []
    for choice in choices:
        ours = gold.renamed(np.where(choice == NONE, -2 - np.arange(len(choice)), choice).tolist())
        matches.append(Match(choice, ours, theirs, search.bound if whole else ceiling))
    return max(matches, key=lambda found: len(found.gold & theirs))


def sides_of(gold: Graph, system: Graph) -> tuple[Tuples, Tuples]:
    return Tuples(gold, gold.input), Tuples(system, system.input or gold.input)


def overlap(gold: set[Any], system: set[Any], prefix: str = "") -> Counter[str]:
    return Counter({f"{prefix}g": len(gold), f"{prefix}s": len(system), f"{prefix}c": len(gold & system)})


def compare(gold: Graph, system: Graph, thorough: bool = True) -> Counter[str]:
    """The counts of one pair of graphs, under keys such as `edges/c`."""
    _, ours, theirs, bound = match(*sides_of(gold, system), gold.framework, thorough)
    counts = Counter({"n": 1, "null": int(not system.nodes), "exact": int(len(ours & theirs) == bound), "bound": bound})
    for key, tuples in (("g", ours), ("s", theirs), ("c", ours & theirs)):
        counts.update(f"{graph_tuple[-1][0]}/{key}" for graph_tuple in tuples)
    return counts


def summary(counts: Iterable[Counter[str]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for graph_counts in counts:
        total.update(graph_counts)
    result: dict[str, Any] = {key: total[key] for key in ("n", "null", "exact")}
    for name, kinds in (*((kind, [kind]) for kind in KINDS), ("all", KINDS)):
        g, s, c = (sum(total[f"{kind}/{key}"] for kind in kinds) for key in "gsc")
        p = c / s if s else 0.0
        r = c / g if g else 0.0
        result[name] = {"g": g, "s": s, "c": c, "p": p, "r": r, "f": 2 * p * r / (p + r) if c else 0.0}
    if total["exact"] < total["n"]:  # the true figures lie between `c` and `f` and these
        result["all"] |= {"c_upper_bound": total["bound"], "f_upper_bound": 2 * total["bound"] / (g + s)}
    return result


def report(golds: Sequence[Graph], counts: Sequence[Counter[str]]) -> dict[str, Any]:
    """The summary; with several frameworks or languages, also that of each under `by_framework`."""
    pairs = sorted({gold.pair for gold in golds})
    by_pair = {
        pair: summary(graph_counts for graph_counts, gold in zip(counts, golds, strict=True) if gold.pair == pair)
        for pair in pairs
    }
    return summary(counts) | ({"by_framework": by_pair} if len(pairs) > 1 else {})
