"""A sentence and its target as arrays of ids, and the way such examples lie in the cache."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tasks.mrp.frameworks import LEAF, Target
from tasks.mrp.inventory import Inventory
from tasks.mrp.rules import ANYWHERE
from tasks.mrp.tokens import Token

EDGE_CHARACTERS = 10  # read from each end of a word
UNKNOWN_CHARACTER = 1  # 0 is padding
TWIN, FLAG, TOP, SOURCE, CLASSES = range(5)  # the columns of `nodes`; one for each property follows
UNSEEN = -1
_NOTHING = np.zeros((0, 0), np.int64)


class Example(NamedTuple):
    sizes: np.ndarray  # (1, 2) the index of its pair, and its number of tokens
    subwords: np.ndarray  # (S, 2) id, token
    characters: np.ndarray  # (2 T, 20) of each token's form and lemma; empty if they are not used
    nodes: np.ndarray = _NOTHING  # (n, 4 + properties); twins have the same number in the first column
    rules: np.ndarray = _NOTHING  # (., 3) node, token or ANYWHERE, class
    anchors: np.ndarray = _NOTHING  # (., 2) node, token
    edges: np.ndarray = _NOTHING  # (e, 2) source, target; parallel ones are one
    edge_labels: np.ndarray = _NOTHING  # (., 2) edge, label
    attributes: np.ndarray = _NOTHING  # (., 2) edge, attribute

    @property
    def pair(self) -> int:
        return int(self.sizes[0, 0])

    @property
    def length(self) -> int:
        return int(self.sizes[0, 1])

    @property
    def has_target(self) -> bool:
        """Which may be a graph without nodes."""
        return self.nodes.shape[1] > 0

    def packed(self) -> np.ndarray:
        return np.concatenate([np.ravel([array.shape for array in self]), *map(np.ravel, self)]).astype(np.int32)

    @classmethod
    def unpacked(cls, flat: np.ndarray) -> "Example":
        header = 2 * len(cls._fields)
        shapes = flat[:header].reshape(-1, 2)
        parts = np.split(flat[header:].astype(np.int64), shapes.prod(1).cumsum()[:-1])
        return cls(*(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)))

    def misfit(self) -> np.ndarray:
        """(T, n) 0 where a query of that token suits that node.

        Else the distance to the node's anchor, since its rules read the anchored words whoever asks; or, for a node
        whose label this token cannot make, infinity.
        """
        misfit = np.zeros((self.length, len(self.nodes)))
        tokens = np.arange(self.length)
        bound = self.rules[self.rules[:, 1] != ANYWHERE]
        misfit[:, np.union1d(self.anchors[:, 0], bound[:, 0])] = np.inf
        np.minimum.at(misfit.T, self.anchors[:, 0], abs(self.anchors[:, 1:] - tokens))
        misfit[bound[:, 1], bound[:, 0]] = 0
        if len(bound):
            misfit[:, self.rules[self.rules[:, 1] == ANYWHERE, 0]] = 0
        return misfit


def learn_characters(sentences: Iterable[Sequence[Token]]) -> str:
    counts = Counter("".join(token.form + token.lemma for tokens in sentences for token in tokens))
    return "".join(sorted(letter for letter in counts if counts[letter] > 2))  # the rarest teach the unknown one


def character_ids(tokens: Sequence[Token], known: dict[str, int]) -> np.ndarray:
    ids = np.zeros((2 * len(tokens), 2 * EDGE_CHARACTERS), np.int64)
    for row, word in enumerate(word for token in tokens for word in (token.form, token.lemma)):
        ends = word if len(word) <= ids.shape[1] else word[:EDGE_CHARACTERS] + word[-EDGE_CHARACTERS:]
        ids[row, : len(ends)] = [known.get(letter, UNKNOWN_CHARACTER) for letter in ends]
    return ids


def _table(rows: Iterable[Sequence[int]], columns: int) -> np.ndarray:
    return np.array(list(rows), np.int64).reshape(-1, columns)


def with_target(example: Example, target: Target, inventory: Inventory) -> Example:
    """What the inventory has not seen gets no class: no rule, no edge label, or UNSEEN."""
    twins: dict[Any, int] = {}
    nodes = [
        [
            twins.setdefault((point.label.lower(), point.tokens), len(twins)),
            point.flagged,
            point.is_top,
            point.label != LEAF,
            *(
                values.index(value) if (value := list(point.classes.get(name, ()))) in values else UNSEEN
                for name, values in inventory.classes.items()
            ),
        ]
        for point in target.points
    ]
    pairs: dict[tuple[int, int], int] = {}
    labels = set()
    attributes = set()
    for edge in (edge for edge in target.edges if edge.source != edge.target):
        index = pairs.setdefault((edge.source, edge.target), len(pairs))
        if edge.label is not None and edge.label.lower() in inventory.edge_ids:
            labels.add((index, inventory.edge_ids[edge.label.lower()]))
        attributes |= {
            (index, at) for at, attribute in enumerate(inventory.attributes) if tuple(attribute) in edge.attributes
        }
    points = list(enumerate(target.points))
    return example._replace(
        nodes=_table(nodes, CLASSES + len(inventory.classes)),
        rules=_table(
            ((node, *way) for node, point in points for way in inventory.rule_set.valid(target.case(point))), 3
        ),
        anchors=_table(((node, token) for node, point in points for token in point.tokens), 2),
        edges=_table(pairs, 2),
        edge_labels=_table(sorted(labels), 2),
        attributes=_table(sorted(attributes), 2),
    )


def count(examples: Sequence[Example], inventory: Inventory) -> dict[str, Any]:
    """How often each class occurs in these examples."""

    def tally(column: Iterable[np.ndarray], size: int) -> list[int]:
        return np.bincount(np.concatenate(list(column)), minlength=size).tolist()

    nodes = np.concatenate([example.nodes for example in examples])
    rules = np.zeros(len(inventory.rules) + 1)
    for example in examples:
        node, _, rule = example.rules.T
        np.add.at(rules, rule, 1 / np.bincount(node)[node])
    return {
        "sentences": len(examples),
        "tokens": sum(example.length for example in examples),
        "nodes": len(nodes),
        "flags": int(nodes[:, FLAG].sum()),
        "tops": int(nodes[:, TOP].sum()),
        "node_tokens": sum(len(example.nodes) * example.length for example in examples),
        "anchors": sum(len(example.anchors) for example in examples),
        "node_pairs": sum(int(example.nodes[:, SOURCE].sum()) * (len(example.nodes) - 1) for example in examples),
        "edges": sum(len(example.edges) for example in examples),
        "rules": rules.tolist(),
        "edge_labels": tally((example.edge_labels[:, 1] for example in examples), len(inventory.edge_labels)),
        "attributes": tally((example.attributes[:, 1] for example in examples), len(inventory.attributes)),
        "classes": [
            tally([nodes[:, at].clip(min=0)], len(values))
            for at, values in enumerate(inventory.classes.values(), CLASSES)
        ],
    }
