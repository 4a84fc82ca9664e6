"""What a model is built on, and sentences as it reads them."""

import functools
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from common.cli.errors import InputError
from common.data.skipped import Skipped
from tasks.mrp import encoders, examples, matching, reading
from tasks.mrp.examples import Example
from tasks.mrp.frameworks import Target, target_of
from tasks.mrp.graphs import Graph
from tasks.mrp.inventory import Inventory
from tasks.mrp.tokens import Companion, Token, tokenize

_SENTENCE_ENDS = frozenset(".!?;\u3002\uff01\uff1f\u061f\u06d4\u0964")


@dataclass
class Setting:
    """What a model is built on, and every .pth carries."""

    encoder: dict[str, Any]
    characters: str | None
    inventories: list[Inventory]
    tokenization: int  # the version of `tokens.tokenize`

    def carried(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder,
            "characters": self.characters,
            "inventories": [x.carried() for x in self.inventories],
            "tokenization": self.tokenization,
        }

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Setting":
        encoder = encoders.without_path(content["encoder"])
        inventories = [Inventory(**fields) for fields in content["inventories"]]
        return cls(encoder, content["characters"], inventories, content.get("tokenization", 1))

    @property
    def pairs(self) -> list[str]:
        return [each.pair for each in self.inventories]

    @functools.cached_property
    def subwords(self) -> encoders.Subwords:
        return encoders.Subwords(self.encoder)

    @functools.cached_property
    def _character_ids(self) -> dict[str, int]:
        return {each: index for index, each in enumerate(self.characters or "", examples.UNKNOWN_CHARACTER + 1)}

    def example(self, pair: str, tokens: Sequence[Token]) -> Example:
        characters = examples.character_ids([] if self.characters is None else tokens, self._character_ids)
        return Example(np.array([[self.pairs.index(pair), len(tokens)]]), self.subwords(tokens), characters)

    def inventory_of(self, pair: str) -> Inventory:
        return self.inventories[self.pairs.index(pair)]

    def learnable(self, target: Target, max_tokens: int) -> Example | str:
        """The example with its target, or why there can be none."""
        if not target.tokens or not target.points:
            return "have no token or no node"
        if len(target.tokens) > max_tokens:
            return f"have more than {max_tokens} tokens (--max_tokens)"
        example = self.example(target.pair, target.tokens)
        if len(example.subwords) > self.subwords.longest:
            return "have more subwords than the encoder reads"
        return examples.with_target(example, target, self.inventories[example.pair])

    def tokens_of(self, graph: Graph, companion: Companion, forms_as_lemmas: bool) -> list[Token]:
        """Of a sentence to be parsed. A model that was trained with lemmas parses worse without them."""
        lemmas = companion.lemmas(graph)
        tokens = tokenize(graph.input or "", lemmas, self.tokenization)
        if tokens and lemmas is None and self.inventory_of(graph.pair).has_lemmas and not forms_as_lemmas:
            raise InputError(
                f"{graph.place}: this model is trained with lemmas, and no --companion file has this sentence; "
                "name one that does, or give --forms_as_lemmas to parse without"
            )
        return tokens


class Piece(NamedTuple):
    """A sentence to be parsed, or one window of an over-long one."""

    number: int  # of its sentence
    request: Graph  # without nodes
    tokens: Sequence[Token]
    example: Example


def pieces_of(
    graphs: Sequence[Graph], setting: Setting, args: Namespace, companion: Companion, skipped: Skipped
) -> list[Piece]:
    """A gold graph's piece has its target too, if it can be learned. A sentence without a piece gets an empty graph."""
    pieces = []
    for number, graph in enumerate(graphs):
        if graph.pair not in setting.pairs:
            reason = f"gold graph(s) of {graph.pair}, which the model lacks, count as failed (see --frameworks)"
            skipped.note(reason, graph.place)
            continue
        tokens = setting.tokens_of(graph, companion, args.forms_as_lemmas)
        request = Graph(graph.id, graph.input, graph.framework, graph.pair.split(":")[1])
        if graph.nodes:
            if example := _with_loss(graph, tokens, setting, args):
                pieces.append(Piece(number, request, tokens, example))
                continue
            skipped.note("gold graph(s) too large for a loss count in the scores alone", graph.place)
        before = len(pieces)
        while tokens:
            size = min(len(tokens), args.window_tokens)
            while True:
                ends = [at + 1 for at in range(size // 4, size) if tokens[at].form in _SENTENCE_ENDS]
                size = ends[-1] if ends and size < len(tokens) else size
                example = setting.example(graph.pair, tokens[:size])
                if len(example.subwords) <= setting.subwords.longest or size == 1:
                    break
                size //= 2
            pieces.append(Piece(number, request, tokens[:size], example))
            tokens = tokens[size:]
        if len(pieces) > before + 1:
            skipped.note("long sentence(s) were parsed in windows (--window_tokens), then joined", graph.place)
    return pieces


def _with_loss(gold: Graph, tokens: list[Token], setting: Setting, args: Namespace) -> Example | None:
    if len(tokens) > args.window_tokens:
        return None
    target = target_of(gold, tokens, setting.inventory_of(gold.pair).framework, args.normalize)
    example = setting.learnable(target, args.window_tokens)
    return None if isinstance(example, str) or not matching.fits(example, args.query_length) else example


def chosen_pairs(setting: Setting, wanted: Sequence[str] | None) -> list[str]:
    for name in (x for x in wanted or () if not any(reading.is_wanted(pair, [x]) for pair in setting.pairs)):
        raise InputError(f"--frameworks {name}: the model has only {', '.join(setting.pairs)}")
    return [pair for pair in setting.pairs if reading.is_wanted(pair, wanted)]
