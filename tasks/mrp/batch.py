"""What one forward pass holds: sentences of one framework and language, as tensors.

Shapes: B sentences; S subwords, T tokens and n nodes of the one that has most; Q queries of a token. Tokens and
queries also lie end to end, without padding.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from common.attention import Packed
from common.devices import to_device
from tasks.mrp.examples import UNSEEN, Example
from tasks.mrp.rules import ANYWHERE

MOST_PADDING = 100  # tokens; about what a further forward pass costs on a CPU


def micro_batches(examples: Sequence[Example], most_tokens: int, device: torch.device) -> Iterator[list[int]]:
    """The examples' places, in runs of one pair and of similar lengths, all with a target or none."""
    kinds = [(example.pair, example.has_target) for example in examples]
    lengths = [example.length for example in examples]
    places: list[int] = []
    for index in sorted(range(len(examples)), key=lambda index: (kinds[index], lengths[index])):
        if places:
            is_full = (len(places) + 1) * lengths[index] > most_tokens
            new_padding = (lengths[index] - lengths[places[-1]]) * len(places)
            is_wasteful = device.type == "cpu" and new_padding > MOST_PADDING
            if kinds[index] != kinds[places[-1]] or is_full or is_wasteful:
                yield places
                places = []
        places.append(index)
    if places:
        yield places


def padded(arrays: Sequence[np.ndarray], filler: int = 0) -> np.ndarray:
    """With at least one place, also if no graph has a node."""
    table = np.full((len(arrays), max(1, *map(len, arrays)), *arrays[0].shape[1:]), filler, np.int64)
    for row, array in zip(table, arrays, strict=True):
        row[: len(array)] = array
    return table


class Batch:
    def __init__(self, examples: Sequence[Example], per_token: int, device: torch.device) -> None:
        self.examples = examples
        self.per_token = per_token
        self.device = device
        self.pair = examples[0].pair
        self.lengths = np.array([example.length for example in examples])
        self.first_query = (self.lengths.cumsum() - self.lengths) * per_token  # (B,) on the host
        self.tokens = Packed([range(length) for length in self.lengths], device)
        self.queries = Packed([range(length * per_token) for length in self.lengths], device)
        subwords = padded([example.subwords for example in examples], -1)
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
        """The distinct forms and lemmas as characters, their lengths (on the host), and (tokens, 2) which is whose.

        The longest come first, as an RNN takes them.
        """
        characters = np.concatenate([example.characters for example in self.examples])
        distinct, which = np.unique(characters, axis=0, return_inverse=True)
        lengths = (distinct > 0).sum(1)
        order = (-lengths).argsort(kind="stable")
        which = order.argsort()[which].reshape(-1, 2)
        return self.tensor(distinct[order]), torch.from_numpy(lengths[order]), self.tensor(which)

    def with_sentence(self, field: str) -> np.ndarray:
        """The rows of that array of all examples, each with its sentence in front."""
        arrays = [getattr(example, field) for example in self.examples]
        return np.column_stack([np.arange(len(arrays)).repeat(list(map(len, arrays))), np.concatenate(arrays)])


class Gold:
    """A batch's targets."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        examples = batch.examples
        self.nodes = batch.tensor(padded([example.nodes for example in examples], UNSEEN))  # (B, n, columns)
        self.real = self.nodes[:, :, 0] != UNSEEN
        self.edges = batch.tensor(batch.with_sentence("edges"))  # (edges, 3) sentence, source, target
        self.anchored = self._marks("anchors", (*self.real.shape, batch.lengths.max()))  # (B, n, T)
        self.present = self._marks("edges", (*self.real.shape, self.real.size(1)))  # (B, n, n)

        # Each valid (query, node, class): a rule that is bound to a token holds for its Q queries, any other for all.
        sentence, node, token, rule = batch.with_sentence("rules").T
        spread = np.where(token == ANYWHERE, batch.lengths[sentence], 1) * batch.per_token
        row = np.arange(len(spread)).repeat(spread)
        first = batch.first_query[sentence] + token.clip(min=0) * batch.per_token
        query = np.arange(len(row)) + (first - (spread.cumsum() - spread))[row]
        self._valid = np.stack([query, node[row], rule[row], sentence[row]])
        self.valid = batch.tensor(self._valid[:3])

    def _marks(self, field: str, shape: tuple[int, ...]) -> Tensor:
        table = np.zeros(shape, np.float32)
        table[tuple(self.batch.with_sentence(field).T)] = 1
        return self.batch.tensor(table)

    def of_edges(self, field: str, classes: int) -> Tensor:
        """(edges, classes) 0 or 1."""
        sizes = np.array([len(example.edges) for example in self.batch.examples])
        sentence, edge, which = self.batch.with_sentence(field).T
        table = np.zeros((sizes.sum(), classes), np.float32)
        table[(sizes.cumsum() - sizes)[sentence] + edge, which] = 1
        return self.batch.tensor(table)

    def right_classes(self, matched: Sequence[np.ndarray], blank_weight: float) -> tuple[Tensor, Tensor, Tensor]:
        """Given each node's query: each right (query, class), and the weight of every query."""
        batch = self.batch
        (query, node, rule, sentence) = self._valid
        is_matched = padded(matched)[sentence, node] + batch.first_query[sentence] == query
        weights = np.full(batch.lengths.sum() * batch.per_token, blank_weight, np.float32)
        is_blank = np.ones(len(weights), bool)
        is_blank[np.concatenate([first + chosen for first, chosen in zip(batch.first_query, matched, strict=True)])] = (
            False
        )
        weights[~is_blank] = 0  # stays so where no known rule makes the label
        weights[query[is_matched]] = 1
        (blanks,) = is_blank.nonzero()
        queries, classes = batch.tensor(
            np.concatenate([[query[is_matched], rule[is_matched]], [blanks, 0 * blanks]], 1)
        )
        return queries, classes, batch.tensor(weights)
