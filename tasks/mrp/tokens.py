"""A sentence's tokens, each with its span in the untouched text, and lemmas from a companion file."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from common.letters import marks
from common.skipped import Skipped
from tasks.mrp.graphs import Graph, Span
from tasks.mrp.reading import read_graphs

_TAG = r"""</?[A-Za-z][\w-]{0,30}(?:\s+[\w:-]+=(?:"[^"<>]*"|'[^'<>]*'))*\s*/?>"""
_HAN = "\u3400-\u9fff"
Lemmas = list[tuple[int, int, str]]  # the span of each companion token, and its lemma


class Token(NamedTuple):
    start: int
    end: int
    form: str
    lemma: str


@functools.cache
def _pattern() -> re.Pattern[str]:
    return re.compile(rf"(?P<tag>{_TAG})|(?:[^\W\d_{_HAN}]|[{marks()}])+|\d+|\S")


def tokenize(text: str, companion: Lemmas | None = None) -> list[Token]:
    """Runs of letters, runs of digits, and each other symbol. Markup tags are left out, unless they are all."""
    found = list(_pattern().finditer(text))
    spans = [each.span() for each in found if not each["tag"]] or [each.span() for each in found]
    cuts = {edge for start, end, _ in companion or () for edge in (start, end)}
    lemma_at = {
        at: lemma
        for start, end, lemma in companion or ()
        if lemma.lower() != text[start:end].lower()
        for at in range(start, end)
    }
    tokens = []
    for whole_start, whole_end in spans:
        edges = [whole_start, *(at for at in range(whole_start + 1, whole_end) if at in cuts), whole_end]
        for start, end in itertools.pairwise(edges):
            form = unicodedata.normalize("NFC", text[start:end])
            tokens.append(Token(start, end, form, lemma_at.get(start, form)))
    return tokens


def overlapping(tokens: Sequence[Token], spans: Sequence[Span]) -> tuple[int, ...]:
    own = {index for start, end in spans for index, each in enumerate(tokens) if each.start < end and start < each.end}
    return tuple(sorted(own))


def merged_spans(tokens: Iterable[Token]) -> list[Span]:
    spans: list[Span] = []
    for token in tokens:
        start = spans.pop()[0] if spans and spans[-1][1] == token.start else token.start
        spans.append((start, token.end))
    return spans


class Companion:
    def __init__(self, paths: Sequence[str] | None, skipped: Skipped) -> None:
        self.skipped, self.given = skipped, bool(paths)
        self.entries: dict[tuple[str, str | None], Lemmas] = {}
        for graph in (each for path in paths or () for each in read_graphs(path)):
            self.entries[graph.id, graph.input] = [
                (*node.anchors[0], lemma)
                for node in graph.nodes
                if node.anchors and (lemma := dict(node.properties).get("lemma"))
            ]

    def tokens(self, graph: Graph) -> list[Token]:
        lemmas = self.entries.get((graph.id, graph.input))
        if self.given and lemmas is None:
            self.skipped.note(
                "sentence(s) have no companion of the same id and input; forms serve as lemmas", graph.place
            )
        return tokenize(graph.input or "", lemmas)
