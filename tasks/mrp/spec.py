"""The encoder and the inventories that a model is built on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.cli.errors import InputError
from tasks.mrp import encoders, examples, reading
from tasks.mrp.examples import Example
from tasks.mrp.frameworks import Target
from tasks.mrp.graphs import Graph
from tasks.mrp.inventory import Inventory
from tasks.mrp.tokens import Companion, Token, tokenize


@dataclass
class DataSpec:
    """Every .pth carries it."""

    encoder: dict[str, Any]
    characters: str | None
    inventories: list[Inventory]
    tokenization: int  # the version of `tokens.tokenize`

    def metadata(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder,
            "characters": self.characters,
            "inventories": [inventory.metadata() for inventory in self.inventories],
            "tokenization": self.tokenization,
        }

    @classmethod
    def of(cls, content: dict[str, Any]) -> "DataSpec":
        encoder = encoders.without_path(content["encoder"])
        inventories = [Inventory(**fields) for fields in content["inventories"]]
        return cls(encoder, content["characters"], inventories, content.get("tokenization", 1))

    @property
    def pairs(self) -> list[str]:
        return [inventory.pair for inventory in self.inventories]

    @property
    def format(self) -> str:
        """That of the training files, if they agree."""
        formats = {inventory.format for inventory in self.inventories}
        return formats.pop() if len(formats) == 1 else "mrp"

    @functools.cached_property
    def subwords(self) -> encoders.Subwords:
        return encoders.Subwords(self.encoder)

    @functools.cached_property
    def _character_ids(self) -> dict[str, int]:
        return {letter: index for index, letter in enumerate(self.characters or "", examples.UNKNOWN_CHARACTER + 1)}

    def example(self, pair: str, tokens: Sequence[Token]) -> Example:
        characters = examples.character_ids([] if self.characters is None else tokens, self._character_ids)
        return Example(np.array([[self.pairs.index(pair), len(tokens)]]), self.subwords(tokens), characters)

    def inventory_of(self, pair: str) -> Inventory:
        return self.inventories[self.pairs.index(pair)]

    def learnable(self, target: Target, max_tokens: int) -> Example | str:
        """The example with its target, or why there can be none."""
        if not target.tokens or not (target.points or target.framework.may_be_empty):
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

    def chosen_pairs(self, wanted: Sequence[str] | None) -> list[str]:
        """Those that `--frameworks` names."""
        for name in wanted or ():
            if not any(reading.is_wanted(pair, [name]) for pair in self.pairs):
                raise InputError(f"--frameworks {name}: the model has only {', '.join(self.pairs)}")
        return [pair for pair in self.pairs if reading.is_wanted(pair, wanted)]
