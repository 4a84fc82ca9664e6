"""From the heads' probabilities to a well-formed graph of the framework. Shapes: n nodes, T tokens, L edge labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tasks.mrp import lexicon, notation
from tasks.mrp.banks import sbn, sentiment
from tasks.mrp.frameworks import FRAME, FRAMEWORKS, IN, INNER, LEAF, PROPERTY, ROLE, UNLABELLED, words_of
from tasks.mrp.graphs import Edge, Graph, Node, Span, unjoined
from tasks.mrp.inventory import Inventory
from tasks.mrp.rules import MOST_JOINED, Rule, Words
from tasks.mrp.tokens import Token, merged_spans, visible, whole_words

FIRST_RULES = 5  # if none of them fits, the label is the word itself


class Guess(NamedTuple):
    """The queries that are not blank. A head that the framework lacks gives None."""

    token: np.ndarray  # (n,) whose query each one is
    rules: Sequence[np.ndarray] | np.ndarray  # (n, a few) its likeliest classes, in order
    anchors: np.ndarray | None  # (n, T)
    flags: np.ndarray | None  # (n,)
    tops: np.ndarray | None  # (n,) logits
    classes: Sequence[np.ndarray]  # (n, values) for each property
    presence: np.ndarray  # (n, n)
    attributes: np.ndarray | None  # (n, n, attributes)


def likely(chances: np.ndarray) -> np.ndarray:
    """Those of at least a half; if there is none, the likeliest."""
    likely_ones = np.flatnonzero(chances >= 0.5)
    return likely_ones if len(likely_ones) else np.array([chances.argmax()])


def _likeliest_run(chances: np.ndarray) -> np.ndarray:
    """The tokens in a row with the greatest sum of logits."""
    bounded = chances.astype(float).clip(1e-9, 1 - 1e-9)
    sums = np.concatenate([[0], np.log(bounded / (1 - bounded)).cumsum()])
    end = 1 + (sums[1:] - np.minimum.accumulate(sums[:-1])).argmax()
    return np.arange(sums[:end].argmin(), end)


def _falling(chances: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of distinct nodes, likeliest first."""
    rows, columns = np.unravel_index(
        (-chances[np.ix_(sources, targets)]).argsort(None, kind="stable"), (len(sources), len(targets))
    )
    pairs = np.column_stack([sources[rows], targets[columns]])
    return list(map(tuple, pairs[pairs[:, 0] != pairs[:, 1]].tolist()))


def _across_blanks(spans: Sequence[Span], text: str) -> list[Span]:
    """One span for each run of words."""
    runs: list[Span] = []
    for start, end in spans:
        continues = runs and not text[runs[-1][1] : start].strip()
        runs.append((runs.pop()[0] if continues else start, end))
    return runs


class Draft:
    """The nodes of one sentence and the `pairs` that get an edge. `graph` completes it, given those edges' labels."""

    def __init__(self, guess: Guess, tokens: Sequence[Token], text: str, inventory: Inventory) -> None:
        self.guess = guess
        self.tokens = tokens
        self.text = text
        self.inventory = inventory
        self.framework = inventory.framework
        size = len(guess.token)
        flags = np.zeros(size) if guess.flags is None else guess.flags
        self.flagged = flags > (max(0.5, flags.min()) if self.framework.properties == "nodes" else 0.5)
        self.nodes = [self._node(index) for index in range(size)]
        self.kept = np.flatnonzero(~self.flagged) if self.framework.properties == "nodes" else np.arange(size)
        if self.framework.anchors == "token":  # in surface order, and one to a token
            first = {self.nodes[index].anchors[0]: index for index in self.kept[::-1]}
            self.kept = np.array([first[span] for span in sorted(first)])
        self.owners: dict[int, int] = {}  # the node whose property each flagged one is
        if self.framework.properties == "nodes":
            flagged = np.flatnonzero(self.flagged).tolist()
            self.owners = {node: int(self.kept[guess.presence[self.kept, node].argmax()]) for node in flagged}
        self.remote: set[tuple[int, int]] = set()
        self.links = self._tree() if self.framework.name == "ucca" else self._links()
        self.pairs = np.array([*self.links, *((owner, node) for node, owner in self.owners.items())], int).reshape(
            -1, 2
        )

    def _node(self, index: int) -> Node:
        guess = self.guess
        kind = self.framework.anchors
        start = self.guess.token[index]
        own = list(self.tokens[start : start + MOST_JOINED])
        if guess.anchors is not None:
            if kind == "span" and self.inventory.description:
                chosen = _likeliest_run(guess.anchors[index])
            else:
                chosen = likely(guess.anchors[index])
            own = list(
                self.tokens[chosen[0] : chosen[-1] + 1]
                if kind in ("span", "token")
                else (self.tokens[index] for index in chosen)
            )
        words = words_of(own, self.framework)
        label, rule = self._label(guess.rules[index], words, bool(self.flagged[index]))
        if guess.anchors is None:
            own = own[: max(1, rule.tokens if rule else 1)]
        node = Node(self._spelled(label, own, bool(self.flagged[index])), anchors=merged_spans(own))
        if kind in ("span", "token", None):
            node.anchors = [(own[0].start, own[-1].end)]
        elif kind == "any" and guess.anchors is not None:
            is_root = label == UNLABELLED and self.framework.name == "ptg"
            node.anchors = [] if is_root or guess.anchors[index].max() < 0.5 else node.anchors
        if self.inventory.has_whole_words:
            node.anchors = [whole_words(self.text, span) for span in node.anchors]
        if self.inventory.description:
            node.anchors = _across_blanks(node.anchors, self.text)
        for (name, values), chances in zip(self.inventory.classes.items(), guess.classes, strict=True):
            listed = self.inventory.frames.get(label, {}) if name == "frame" else {}
            for choice in (-chances[index]).argsort(kind="stable"):
                # The part of a valency frame counts only if the lemma has such a frame.
                parts = [frame for frame in values[choice] if self.inventory.frames and FRAME.fullmatch(f"w0{frame}")]
                if name != "frame" or all(part in listed for part in parts):
                    node.properties += [(name, listed.get(frame) or frame) for frame in values[choice]]
                    break
        return node

    def _label(self, rule_ids: np.ndarray, words: Words, flagged: bool) -> tuple[str, Rule | None]:
        """By the likeliest rule that fits. A label that training lacks may give way to one that is better spelled."""
        rules = self.inventory.rule_set.rules
        is_constrained_value = flagged and self.inventory.values

        def made(ids: np.ndarray) -> Iterator[tuple[str, Rule]]:
            for rule in (rules[rule_id - 1] for rule_id in ids):
                label = rule.apply(words)
                if label and (not is_constrained_value or len(self._property_names(label))):
                    yield label, rule

        label, rule = next(made(rule_ids[:FIRST_RULES]), (words[0][0], None))
        if rule and self.inventory.spelling.doubts(label, rule):
            return self.inventory.spelling.best(list(made(rule_ids)), words)
        return label, rule

    def _property_names(self, value: str) -> np.ndarray:
        """The edge labels of the properties that may have this value."""
        inventory = self.inventory
        (names,) = (inventory.edge_kinds == PROPERTY).nonzero()
        if not inventory.values:
            return names
        allowed = [inventory.values.get(inventory.edge_labels[name].lower(), []) for name in names]
        return names[np.array([lexicon.allows(values, value) for values in allowed], bool)]

    def _spelled(self, label: str, words: Sequence[Token], flagged: bool) -> str:
        source = visible(self.text[words[0].start : words[-1].end])
        at = source.lower().find(label) if self.inventory.copies_case[flagged] and (flagged or words[0].start) else -1
        as_written = source[at : at + len(label)] if at >= 0 else ""
        return self.inventory.spellings[flagged].get(label) or (as_written if as_written.lower() == label else label)

    def _links(self) -> list[tuple[int, int]]:
        """All likely edges; and, unless the graph may fall apart, the likeliest ones that hold it together.

        A tree has only the latter, and one parent for each node.
        """
        presence = self.guess.presence
        components = unjoined(len(self.nodes))
        links = []
        children = set()
        whole = len(self.nodes) - (0 if self.framework.shape == "any" else len(self.kept) - 1)
        is_tree = self.framework.shape == "tree"
        for pair in _falling(presence, self.kept, self.kept):
            is_likely = presence[pair] >= 0.5 and not is_tree
            if not is_likely and components.n_subsets <= whole:
                break
            if is_tree and pair[1] in children:
                continue
            if components.merge(*pair) or is_likely:
                links.append(pair)
                children.add(pair[1])
        return links

    def _tree(self) -> list[tuple[int, int]]:
        """UCCA: one primary parent for each unit but the root, and remote edges that close no cycle."""
        presence = self.guess.presence
        attributes = self.inventory.attributes
        is_inner = np.array([node.label == INNER for node in self.nodes])
        leaves = {tuple(node.anchors): index for index, node in enumerate(self.nodes) if node.label != INNER}
        self.kept = np.array(sorted([*leaves.values(), *np.flatnonzero(is_inner)]))
        remote = np.zeros_like(presence)
        if self.guess.attributes is not None and ["remote", "true"] in attributes:
            remote = self.guess.attributes[:, :, attributes.index(["remote", "true"])]
        parents: dict[int, int] = {}
        components = unjoined(len(self.nodes))
        for source, target in _falling(presence * (1 - remote), np.flatnonzero(is_inner), self.kept):
            if len(parents) == len(self.kept) - 1:
                break
            if target not in parents and components.merge(source, target):
                parents[target] = source
        above: dict[int, set[int]] = {}  # for each unit with a word below it, those from which it can be reached
        for leaf in leaves.values():
            path = [leaf]
            while path[-1] in parents:
                path.append(parents[path[-1]])
            above |= {unit: set(path[at:]) for at, unit in enumerate(path)}
        if not leaves:  # then the whole is one word
            self.nodes[self.kept[0]].label = LEAF
            above = {int(self.kept[0]): set()}
            parents = {}
        self.kept = np.array(sorted(above))
        links = [(parents[unit], unit) for unit in sorted(above) if unit in parents]
        for source, target in _falling(presence * (remote >= 0.5), self.kept[is_inner[self.kept]], self.kept):
            if min(presence[source, target], remote[source, target]) < 0.5:
                break
            if target not in above[source] and parents.get(target, source) != source:
                self.remote.add((source, target))
                links.append((source, target))
                for reaching in (ancestors for ancestors in above.values() if target in ancestors):
                    reaching |= above[source]
        return links

    def _labels(self, chances: np.ndarray, kind: str) -> list[str]:
        """Several make parallel edges."""
        (known,) = (self.inventory.edge_kinds == kind).nonzero()
        return (
            [self.inventory.edge_labels[label_id][len(kind) :] for label_id in known[likely(chances[known])]]
            if len(known)
            else [""]
        )

    def graph(self, request: Graph, label_chances: np.ndarray, keep_anchors: bool = False) -> Graph:
        """`label_chances` is (pairs, L). With `keep_anchors`, AMR and DRG nodes keep the words that they came from."""
        guess = self.guess
        name = self.framework.name
        place = {int(old): new for new, old in enumerate(self.kept)}
        nodes = [self.nodes[index] for index in self.kept]
        edges = list[Edge]()
        for (flagged, owner), chances in zip(self.owners.items(), label_chances[len(self.links) :], strict=True):
            known = self._property_names(str(self.nodes[flagged].label))
            if len(known) and self.nodes[flagged].label != UNLABELLED:
                label = self.inventory.edge_labels[known[chances[known].argmax()]][len(PROPERTY) :]
                if (node_property := (label, str(self.nodes[flagged].label))) not in self.nodes[owner].properties:
                    self.nodes[owner].properties.append(node_property)
                    self.nodes[owner].anchors += self.nodes[flagged].anchors if self.framework.anchors is None else []
        for (source, target), chances in zip(self.links, label_chances, strict=False):
            if name == "drg":
                self._add_drg_edge(place[source], place[target], chances, nodes, edges)
                continue
            marks = np.flatnonzero([] if guess.attributes is None else guess.attributes[source, target] >= 0.5)
            attributes = [(x, y) for x, y in (self.inventory.attributes[index] for index in marks)]
            if name == "ucca":
                attributes = [("remote", "true")] * ((source, target) in self.remote)
            edges += [
                Edge(place[source], place[target], label or None, None, attributes)
                for label in self._labels(chances, "")
            ]
        tops = self._tops(nodes, edges)
        for index, node in enumerate(nodes):
            label = str(node.label)
            node.anchors = sorted(set(node.anchors)) if self.framework.anchors or keep_anchors else []
            node.anchors = [] if label == INNER or (label == UNLABELLED and name == "drg") else node.anchors
            node.label = None if label in (UNLABELLED, LEAF, INNER) else label.removeprefix(ROLE)
            if node.label and name == "drg" and index < len(self.kept) and self.flagged[index] and node.label == label:
                node.label = f'"{label}"'
            elif node.label and name == "ptg":
                node.label = label.replace("/", "\\/")
            if self.framework.properties == "nodes":
                node.properties.sort(key=lambda candidate: (len(candidate[0]), candidate[0]))  # op9 before op10
        graph = replace(request, nodes=nodes, edges=edges, tops=tops)
        if self.inventory.format == sbn.NAME:
            graph = sbn.well_formed(graph)
            return graph if keep_anchors else sbn.as_written(graph)
        return sentiment.apart(graph) if self.inventory.format == sentiment.NAME else graph

    def _add_drg_edge(
        self, source: int, target: int, chances: np.ndarray, nodes: list[Node], edges: list[Edge]
    ) -> None:
        labels = str(nodes[source].label), str(nodes[target].label)
        if labels[0] == UNLABELLED:
            relations = self._labels(chances, "") if labels[1] == UNLABELLED else [IN]
            edges += [Edge(source, target, relation or IN) for relation in relations]
            return
        for role in [""] if any(label.startswith(ROLE) for label in labels) else self._labels(chances, ROLE):
            edges += [Edge(source, len(nodes)), Edge(len(nodes), target)] if role else [Edge(source, target)]
            nodes += [Node(ROLE + role)] if role else []

    def _tops(self, nodes: list[Node], edges: list[Edge]) -> list[int]:
        if self.guess.tops is not None:
            logits = self.guess.tops[self.kept]
            return np.flatnonzero(logits > 0).tolist() if self.framework.tops == "any" else [int(logits.argmax())]
        if self.inventory.description:
            return []
        if self.framework.name == "ptg":
            return [next((index for index, node in enumerate(nodes) if node.label == UNLABELLED), 0)]
        children = {edge.target for edge in edges}
        roots = [index for index in range(len(nodes)) if index not in children]
        if nodes[roots[0]].label == INNER:
            return roots
        edges += [Edge(len(nodes), root, "H") for root in roots]  # only words were found
        nodes.append(Node(INNER))
        return [len(nodes) - 1]


def joined(request: Graph, parts: Sequence[Graph]) -> Graph:
    """One graph from those of the windows of an over-long input; an empty one if there are none."""
    if len(parts) == 1:
        return parts[0]
    whole = replace(request, nodes=[], edges=[], tops=[])
    for part in parts:
        first = len(whole.nodes)
        whole.nodes += part.nodes
        whole.edges += [replace(edge, source=first + edge.source, target=first + edge.target) for edge in part.edges]
        whole.tops += [first + top for top in part.tops]
    if not parts or request.framework in ("dm", "psd") or request.framework not in FRAMEWORKS:
        return whole
    if request.framework in ("amr", "ucca"):
        is_amr = request.framework == "amr"
        root = len(whole.nodes)
        whole.nodes.append(Node(notation.SEVERAL if is_amr else None))
        whole.edges += [Edge(root, top, f"snt{number}" if is_amr else "H") for number, top in enumerate(whole.tops, 1)]
        whole.tops = [root]
    elif request.framework == "drg":
        whole.edges += [
            Edge(one, other, "CONTINUATION") for one, other in zip(whole.tops, whole.tops[1:], strict=False)
        ]
    return replace(whole, tops=whole.tops[:1])
