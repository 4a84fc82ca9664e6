"""What one forward pass holds: sentences of one framework and language, as tensors.

Shapes: B sentences; S subwords, T tokens and n nodes of the one that has most; Q queries of a token. Tokens and
queries also lie end to end, without padding.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from common.attention import Packed, to_device
from tasks.mrp.examples import CLASSES, SOURCE, TOP, UNSEEN, Example
from tasks.mrp.inventory import Inventory
from tasks.mrp.rules import ANYWHERE

MOST_PADDING = 100  # tokens; about what a further forward pass costs on a CPU
LOSSES = "label", "anchor", "edge_presence", "edge_label", "edge_attribute", "property", "top"


def cut(examples: Sequence[Example], most_tokens: int, device: torch.device) -> Iterator[list[int]]:
    """The examples' places, in micro-batches of one pair and of similar lengths, all with a target or none."""
    keys = [(each.pair, len(each.nodes) > 0, each.length) for each in examples]
    part: list[int] = []
    for index in sorted(range(len(keys)), key=keys.__getitem__):
        *kind, length = keys[index]
        if part:
            *kind_before, length_before = keys[part[-1]]
            wasteful = device.type == "cpu" and (length - length_before) * len(part) > MOST_PADDING
            if kind != kind_before or (len(part) + 1) * length > most_tokens or wasteful:
                yield part
                part = []
        part.append(index)
    if part:
        yield part


def weights_of(example: Example, inventory: Inventory, per_token: int, blank_weight: float) -> list[float]:
    """What each of the LOSSES is a mean over, in this sentence."""
    framework, nodes = inventory.framework, example.nodes
    return [
        len(np.unique(example.rules[:, 0])) + blank_weight * (example.length * per_token - len(nodes)),
        len(nodes) * example.length * (framework.anchors is not None),
        nodes[:, SOURCE].sum() * (len(nodes) - 1),
        len(np.unique(example.edge_labels[:, 0])),
        len(example.edges) * bool(inventory.attributes),
        len(nodes) if framework.has_flags else (nodes[:, CLASSES:] != UNSEEN).sum(),
        {"one": nodes[:, TOP].sum(), "any": len(nodes), None: 0}[framework.tops],
    ]


def padded(arrays: Sequence[np.ndarray], filler: int = 0) -> np.ndarray:
    table = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), filler, np.int64)
    for row, array in zip(table, arrays, strict=True):
        row[: len(array)] = array
    return table


class Batch:
    def __init__(self, examples: Sequence[Example], per_token: int, device: torch.device) -> None:
        self.examples, self.per_token, self.device, self.pair = examples, per_token, device, examples[0].pair
        self.lengths = np.array([each.length for each in examples])
        self.first_query = (self.lengths.cumsum() - self.lengths) * per_token  # (B,) on the host
        self.tokens = Packed([range(each) for each in self.lengths], device)
        self.queries = Packed([range(each * per_token) for each in self.lengths], device)
        subwords = padded([each.subwords for each in examples], -1)
        self.subword_ids = self.tensor(subwords[:, :, 0].clip(min=0))  # (B, S)
        self.real_subwords = self.tensor(subwords[:, :, 0] >= 0)
        sentence, place = (subwords[:, :, 1] >= 0).nonzero()
        token = self.first_query[sentence] // per_token + subwords[sentence, place, 1]
        # For each subword of a token: its place among the B * S, its sentence, and its token among all.
        self.kept, self.kept_sentence, self.kept_token = self.tensor(
            np.stack([sentence * subwords.shape[1] + place, sentence, token])
        )

    def tensor(self, array: np.ndarray) -> Tensor:
        return to_device(np.ascontiguousarray(array), self.device)

    def words(self) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct forms and lemmas as characters, their lengths (on the host), and (tokens, 2) which is whose."""
        distinct, which = np.unique(np.concatenate([x.characters for x in self.examples]), axis=0, return_inverse=True)
        return self.tensor(distinct), torch.from_numpy((distinct > 0).sum(1)), self.tensor(which.reshape(-1, 2))

    def with_sentence(self, field: str) -> np.ndarray:
        """The rows of that array of all examples, each with its sentence in front."""
        arrays = [getattr(each, field) for each in self.examples]
        return np.column_stack([np.arange(len(arrays)).repeat(list(map(len, arrays))), np.concatenate(arrays)])


class Gold:
    """A batch's targets."""

    def __init__(self, batch: Batch) -> None:
        self.batch, examples = batch, batch.examples
        self.sizes = np.array([len(each.nodes) for each in examples])
        self.nodes = batch.tensor(padded([each.nodes for each in examples], UNSEEN))  # (B, n, columns)
        self.real = self.nodes[:, :, 0] != UNSEEN
        self.edges = batch.tensor(batch.with_sentence("edges"))  # (edges, 3) sentence, source, target

        # Each valid (query, node, class): a rule that is bound to a token holds for its Q queries, any other for all.
        sentence, node, token, rule = batch.with_sentence("rules").T
        spread = np.where(token == ANYWHERE, batch.lengths[sentence], 1) * batch.per_token
        row = np.arange(len(spread)).repeat(spread)
        first = batch.first_query[sentence] + token.clip(min=0) * batch.per_token
        query = np.arange(len(row)) + (first - (spread.cumsum() - spread))[row]
        self._valid = np.stack([query, node[row], rule[row], sentence[row]])
        self.valid = batch.tensor(self._valid[:3])

    @functools.cached_property
    def anchored(self) -> Tensor:
        """(B, n, T)."""
        return self._marks("anchors", (len(self.sizes), self.sizes.max(), self.batch.lengths.max()))

    @functools.cached_property
    def present(self) -> Tensor:
        """(B, n, n)."""
        return self._marks("edges", (len(self.sizes), self.sizes.max(), self.sizes.max()))

    def _marks(self, field: str, shape: tuple[int, ...]) -> Tensor:
        table = np.zeros(shape, np.float32)
        table[tuple(self.batch.with_sentence(field).T)] = 1
        return self.batch.tensor(table)

    def of_edges(self, field: str, classes: int) -> Tensor:
        """(edges, classes) 0 or 1."""
        sizes = np.array([len(each.edges) for each in self.batch.examples])
        sentence, edge, which = self.batch.with_sentence(field).T
        table = np.zeros((sizes.sum(), classes), np.float32)
        table[(sizes.cumsum() - sizes)[sentence] + edge, which] = 1
        return self.batch.tensor(table)

    def right_classes(self, matched: Sequence[np.ndarray], blank_weight: float) -> tuple[Tensor, Tensor, Tensor]:
        """Given each node's query: each right (query, class), and the weight of every query."""
        batch, (query, node, rule, sentence) = self.batch, self._valid
        own = padded(matched)[sentence, node] + batch.first_query[sentence] == query
        weights = np.full(batch.lengths.sum() * batch.per_token, blank_weight, np.float32)
        is_blank = np.ones(len(weights), bool)
        is_blank[np.concatenate([first + each for first, each in zip(batch.first_query, matched, strict=True)])] = False
        weights[~is_blank] = 0  # stays so where no known rule makes the label
        weights[query[own]] = 1
        (blanks,) = is_blank.nonzero()
        queries, classes = batch.tensor(np.concatenate([[query[own], rule[own]], [blanks, 0 * blanks]], 1))
        return queries, classes, batch.tensor(weights)
