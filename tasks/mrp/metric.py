"""The MRP metric (Oepen et al. 2020), with the restrictions and the output of its reference scorer, mtool."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from common.errors import InputError
from common.skipped import Skipped
from tasks.mrp.correspondence import NONE, Problem, solve
from tasks.mrp.graphs import FLAVORS, Graph, Span

KINDS = "tops", "labels", "properties", "anchors", "edges", "attributes"
BLANKS = " \t\n\f"
TRIMMED = BLANKS + ".?!;,:\u201c\"\u201d\u2018'\u2019()[]{}"
MOST_LINKS = 1_000_000  # pairs of like tuples that a search considers


def positions(spans: Iterable[Span], text: str) -> frozenset[int]:
    """The characters that an anchor stands for."""
    merged: list[list[int]] = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if merged and (start <= merged[-1][1] or not text[merged[-1][1] - 1 : start].strip(BLANKS)):
            merged[-1][1] = max(end, merged[-1][1])
        else:
            merged.append([start, end])
    found: list[int] = []
    for start, end in merged:
        inner = text[start:end].lstrip(TRIMMED)
        first = min(end, len(text)) - len(inner)
        found += [at for at, each in enumerate(inner.rstrip(TRIMMED), first) if each not in BLANKS]
    return frozenset(found)


class Tuples:
    """A graph as the metric sees it: (node, feature) and (source, target, feature), each feature led by its kind."""

    def __init__(self, graph: Graph, text: str | None) -> None:
        self.size = len(graph.nodes)
        of_nodes: list[tuple[int, tuple[Any, ...]]] = [(top, ("tops",)) for top in graph.tops]
        self.words: list[frozenset[int]] = []
        for index, node in enumerate(graph.nodes):
            self.words.append(positions(node.anchors, text or ""))
            of_nodes += [(index, ("labels", node.label.lower()))] if node.label is not None else []
            of_nodes += [(index, ("properties", name.lower(), value.lower())) for name, value in node.properties]
            if any(start < end for start, end in node.anchors):
                of_nodes.append((index, ("anchors", self.words[index] if text else tuple(sorted(node.anchors)))))
        of_edges: list[tuple[int, int, tuple[Any, ...]]] = []
        self.edges = [
            each.normalized() for each in {(x.source, x.target, x.label): x for x in graph.edges[::-1]}.values()
        ]
        for edge in self.edges:
            label = edge.label and edge.label.lower()
            of_edges.append((edge.source, edge.target, ("edges", label)))
            of_edges += [(edge.source, edge.target, ("attributes", label, *each)) for each in edge.marked()]
        self.of_nodes, self.of_edges = list(dict.fromkeys(of_nodes)), list(dict.fromkeys(of_edges))

    def renamed(self, names: Sequence[int]) -> set[tuple[Any, ...]]:
        return {(names[node], feature) for node, feature in self.of_nodes} | {
            (names[source], names[target], feature) for source, target, feature in self.of_edges
        }

    def below(self) -> np.ndarray:
        """(nodes, nodes) whether the second is reached from the first by edges that are not remote."""
        reached = np.zeros((self.size, self.size), np.float32)
        for edge in (each for each in self.edges if "remote" not in dict(each.marked())):
            reached[edge.source, edge.target] = 1
        while ((further := (reached + reached @ reached).clip(max=1)) != reached).any():
            reached = further
        return reached > 0


def _equal_pairs(gold: Sequence[Hashable], system: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray, bool]:
    """The places of equal items on both sides, and whether those are all."""
    ids: dict[Hashable, int] = {}
    one, other = (np.array([ids.setdefault(each, len(ids)) for each in side], int) for side in (gold, system))
    order = other.argsort(kind="stable")
    starts, ends = other[order].searchsorted(one), other[order].searchsorted(one, "right")
    sizes = ends - starts
    if not (whole := sizes.sum() <= MOST_LINKS):  # the commonest are left out of the search
        rarest = sizes.argsort(kind="stable")
        sizes[rarest[sizes[rarest].cumsum() > MOST_LINKS]] = 0
    left = np.arange(len(one)).repeat(sizes)
    return left, order[np.arange(len(left)) + (starts - (sizes.cumsum() - sizes))[left]], bool(whole)


def problem_of(gold: Tuples, system: Tuples, framework: str | None) -> Problem:
    gains = np.zeros((gold.size, system.size), int)
    # A loop is a tuple of one node.
    singles = [side.of_nodes + [(x, feature) for x, y, feature in side.of_edges if x == y] for side in (gold, system)]
    one, other, all_nodes = _equal_pairs(*([feature for _, feature in side] for side in singles))
    nodes = [np.array([node for node, _ in side], int) for side in singles]
    np.add.at(gains, (nodes[0][one], nodes[1][other]), 1)
    doubles = [[each for each in side.of_edges if each[0] != each[1]] for side in (gold, system)]
    one, other, all_edges = _equal_pairs(*([each[2] for each in side] for side in doubles))
    ends = [np.array([each[:2] for each in side], int).reshape(-1, 2) for side in doubles]
    links = np.column_stack([ends[0][one, 0], ends[1][other, 0], ends[0][one, 1], ends[1][other, 1], one, other])
    whole = all_nodes and all_edges
    if FLAVORS.get(framework or "") == 0:  # the order of nodes is kept
        earlier = np.tri(gold.size, k=-1, dtype=bool), np.tri(system.size, k=-1, dtype=bool)
        return Problem(gains, links, whole, earlier)
    if framework != "ucca" or not gains.size:
        return Problem(gains, links, whole)
    # Leaves go with leaves, and what is below a unit stays below its partner. mtool checks each unit only against
    # those that its search has visited before it, so its order of visits is part of the metric.
    below = gold.below(), system.below()
    turn = _visits(
        gold, system, below, links[[doubles[0][each][2][0] == "edges" for each in one]] if len(one) else links
    )
    gains[np.not_equal.outer(below[0].any(1), below[1].any(1)) & (turn > 0)[:, None]] = -1
    allowed = (gains[links[:, 0], links[:, 1]] >= 0) & (gains[links[:, 2], links[:, 3]] >= 0)
    return Problem(gains, links[allowed], whole, (below[0] & (turn < turn[:, None]), below[1]))


def _visits(gold: Tuples, system: Tuples, below: Sequence[np.ndarray], edge_links: np.ndarray) -> np.ndarray:
    """Each gold unit's turn in a greedy pairing: by agreement on being the top, then shared text, then like edges."""
    sides, length = (gold, system), 1 + max((max(each, default=0) for each in gold.words + system.words), default=0)
    is_top, covers = [], []
    for side, reached in zip(sides, below, strict=True):
        is_top.append(np.isin(np.arange(side.size), [node for node, feature in side.of_nodes if feature == ("tops",)]))
        own = np.zeros((side.size, length), np.float32)
        for node, words in enumerate(side.words):
            own[node, list(words)] = 1
        covers.append((own + reached @ own).clip(max=1))
    keys = np.zeros((3, gold.size, system.size + 1))  # the last column is for having no partner
    for end in (0, 2):
        np.add.at(keys[0], (edge_links[:, end], edge_links[:, end + 1]), 1)
    keys[1, :, :-1] = covers[0] @ covers[1].T
    keys[2, :, :-1], keys[2, :, -1] = np.where(is_top[0][:, None] == is_top[1], 1, -1), -1 * is_top[0]
    turn, is_open = np.zeros(gold.size, int), np.ones(keys.shape[1:], bool)
    rank = np.lexsort(-keys.reshape(3, -1)).argsort().reshape(is_open.shape)
    for number in range(gold.size):
        node, partner = divmod(int(np.where(is_open, rank, rank.size).argmin()), system.size + 1)
        turn[node], is_open[node] = number, False
        is_open[:, partner] &= partner == system.size
    return turn


def compare(gold: Graph, system: Graph, thorough: bool = True) -> Counter[str]:
    """The counts of one pair of graphs, under keys such as `edges/c`."""
    sides = Tuples(gold, gold.input), Tuples(system, system.input or gold.input)
    choice, proven = solve(problem_of(*sides, gold.framework), thorough)
    own = sides[0].renamed([-2 - node if each == NONE else each for node, each in enumerate(choice.tolist())])
    theirs = sides[1].renamed(range(sides[1].size))
    counts = Counter({"n": 1, "null": int(not system.nodes), "exact": int(proven)})
    for key, tuples in (("g", own), ("s", theirs), ("c", own & theirs)):
        counts.update(f"{each[-1][0]}/{key}" for each in tuples)
    return counts


def summary(counts: Iterable[Counter[str]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    result: dict[str, Any] = {key: total[key] for key in ("n", "null", "exact")}
    for name, kinds in (*((kind, [kind]) for kind in KINDS), ("all", KINDS)):
        g, s, c = (sum(total[f"{kind}/{key}"] for kind in kinds) for key in "gsc")
        p, r = c / s if s else 0.0, c / g if g else 0.0
        result[name] = {"g": g, "s": s, "c": c, "p": p, "r": r, "f": 2 * p * r / (p + r) if c else 0.0}
    return result


def report(golds: Sequence[Graph], counts: Sequence[Counter[str]]) -> dict[str, Any]:
    """The summary; with several frameworks or languages, also that of each under `by_framework`."""
    pairs = sorted({gold.pair for gold in golds})
    own = {pair: summary(x for x, gold in zip(counts, golds, strict=True) if gold.pair == pair) for pair in pairs}
    return summary(counts) | ({"by_framework": own} if len(pairs) > 1 else {})


def paired(golds: Iterable[Graph], systems: Iterable[Graph], skipped: Skipped) -> list[tuple[Graph, Graph]]:
    """By language, framework and id. A missing system graph is an empty one."""
    found: list[dict[tuple[str, str], Graph]] = [{}, {}]
    for graphs, own, side in ((golds, found[0], "gold"), (systems, found[1], "system")):
        for graph in graphs:
            if own.setdefault((graph.pair, graph.id), graph) is not graph:
                skipped.note(f"{side} graph(s) repeat an id and were ignored", graph.place)
    if not found[0]:
        raise InputError("there is no gold graph to score against")
    if found[1] and not found[0].keys() & found[1].keys():
        firsts = (" ".join(next(iter(each))) for each in found)
        raise InputError(
            "no system graph has the framework, language and id of a gold one, such as {} and {}".format(*firsts)
        )
    for graph in (graph for key, graph in found[1].items() if key not in found[0]):
        skipped.note("system graph(s) have no gold graph and were ignored", graph.place)
    for key, graph in found[0].items():
        if key not in found[1]:
            skipped.note("gold graph(s) have no system graph, which counts as an empty one", graph.place)
        elif None not in (graph.input, found[1][key].input) and graph.input != found[1][key].input:
            skipped.note("pair(s) of graphs with the same id differ in their sentence", graph.place)
    return [(graph, found[1].get(key, Graph(graph.id))) for key, graph in found[0].items()]
