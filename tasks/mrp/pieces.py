"""Sentences as the parser reads them, with the long ones in windows."""

from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from common.data.skipped import Skipped
from tasks.mrp import matching
from tasks.mrp.examples import Example
from tasks.mrp.frameworks import target_of
from tasks.mrp.graphs import Graph
from tasks.mrp.spec import DataSpec
from tasks.mrp.tokens import Companion, Token

_SENTENCE_ENDS = frozenset(".!?;\u3002\uff01\uff1f\u061f\u06d4\u0964")


class Piece(NamedTuple):
    """A sentence to be parsed, or one window of an over-long one."""

    number: int  # of its sentence
    request: Graph  # without nodes
    tokens: Sequence[Token]
    example: Example


def pieces_of(
    graphs: Sequence[Graph], spec: DataSpec, args: Namespace, companion: Companion, skipped: Skipped
) -> list[Piece]:
    """A gold graph's piece has its target too, if it can be learned. A sentence without a piece gets an empty graph."""
    pieces = []
    for number, graph in enumerate(graphs):
        if graph.pair not in spec.pairs:
            reason = f"gold graph(s) of {graph.pair}, which the model lacks, count as failed (see --frameworks)"
            skipped.note(reason, graph.place)
            continue
        tokens = spec.tokens_of(graph, companion, args.forms_as_lemmas)
        request = Graph(graph.id, graph.input, graph.framework, graph.pair.split(":")[1], words=graph.words)
        if graph.nodes:
            if example := _with_loss(graph, tokens, spec, args):
                pieces.append(Piece(number, request, tokens, example))
                continue
            skipped.note("gold graph(s) too large for a loss count in the scores alone", graph.place)
        before = len(pieces)
        while tokens:
            size, example = _next_window(tokens, graph.pair, spec, args.window_tokens)
            pieces.append(Piece(number, request, tokens[:size], example))
            tokens = tokens[size:]
        if len(pieces) > before + 1:
            skipped.note("long sentence(s) were parsed in windows (--window_tokens), then joined", graph.place)
    return pieces


def _next_window(tokens: list[Token], pair: str, spec: DataSpec, most_tokens: int) -> tuple[int, Example]:
    """As many tokens as the encoder reads, if possible up to the end of a sentence; and their example."""
    size = min(len(tokens), most_tokens)
    while True:
        ends = [index + 1 for index in range(size // 4, size) if tokens[index].form in _SENTENCE_ENDS]
        if ends and size < len(tokens):
            size = ends[-1]
        example = spec.example(pair, tokens[:size])
        if len(example.subwords) <= spec.subwords.longest or size == 1:
            return size, example
        size //= 2


def _with_loss(gold: Graph, tokens: list[Token], spec: DataSpec, args: Namespace) -> Example | None:
    if len(tokens) > args.window_tokens:
        return None
    target = target_of(gold, tokens, spec.inventory_of(gold.pair).framework, args.normalize)
    example = spec.learnable(target, args.window_tokens)
    return None if isinstance(example, str) or not matching.fits(example, args.query_length) else example
