"""A sentence's tokens, each with its span in the untouched text, and lemmas from a companion file."""

import bisect
import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

from common.data.letters import INVISIBLE, UNSPACED
from tasks.mrp.graphs import Graph, Span
from tasks.mrp.reading import read_graphs

_TAG = r"""(?P<tag></?[A-Za-z][\w-]{0,30}(?:\s+[\w:-]+=(?:"[^"<>]*"|'[^'<>]*'))*\s*/?>)"""
_BLANK = r"\s\x1c-\x1f"
_ALPHABETIC = r"\p{L}\p{Nl}\p{No}"
_LETTER = rf"[[{_ALPHABETIC}]--[{UNSPACED}]]"
_KATAKANA = r"[\p{Word_Break=Katakana}&&\p{L}]"
_THAI_VOWELS = r"\u0e30\u0e32\u0e33\u0e45\u0eb0\u0eb2\u0eb3"  # and Lao's: those that are written after a consonant
_KINDS_OF_TOKEN = (
    _TAG,
    rf"{_LETTER}(?:[{INVISIBLE}]*+[{_LETTER}\p{{M}}])*+",
    rf"{_KATAKANA}(?:[{INVISIBLE}]*+[{_KATAKANA}\p{{M}}])*+",
    rf"\d(?:[{INVISIBLE}]*+\d)*+",
    # Where no spaces are written, a token is one character with its marks and vowels; label rules join those.
    rf"(?:\p{{Logical_Order_Exception}}(?=\p{{Line_Break=SA}}))?[^{_BLANK}{INVISIBLE}\u200b][\p{{M}}{_THAI_VOWELS}]*+",
)
# By version: a model reads text as it was read in its training.
_PATTERNS = {
    1: regex.compile(rf"(?V1){_TAG}|[[[{_ALPHABETIC}]--[\u3400-\u9fff]][\p{{M}}&&[\u0300-\u1fff]]]+|\d+|[^{_BLANK}]"),
    2: regex.compile("(?V1)" + "|".join(_KINDS_OF_TOKEN)),
}
VERSION = max(_PATTERNS)
# Joiners are part of the spelling in Persian and in Indic scripts, and labels have them too.
_UNSEEN = regex.compile(r"\p{Word_Break=Format}|(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\d])[\u200c\u200d]+")
Lemmas = list[tuple[int, int, str]]  # the span of each companion token, and its lemma


class Token(NamedTuple):
    start: int
    end: int
    form: str
    lemma: str


def visible(text: str) -> str:
    """Without soft hyphens, direction marks and their like."""
    return text if text.isascii() else _UNSEEN.sub("", text)


def whole_words(text: str, span: Span) -> Span:
    """Widened to the spaces on either side."""
    start, end = span
    space = text.find(" ", end)
    return text.rfind(" ", 0, start) + 1, len(text) if space < 0 else space


def tokenize(text: str, companion: Lemmas | None = None, version: int = VERSION) -> list[Token]:
    """Runs of letters, runs of digits, and each other symbol. Markup tags are left out, unless they are all."""
    matches = list(_PATTERNS[version].finditer(text))
    spans = [match.span() for match in matches if not match["tag"]] or [match.span() for match in matches]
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
            written = text[start:end] if version == 1 else visible(text[start:end])
            if form := unicodedata.normalize("NFC", written):
                tokens.append(Token(start, end, form, lemma_at.get(start, form)))
    return tokens


def overlapping(tokens: Sequence[Token], spans: Sequence[Span]) -> tuple[int, ...]:
    indices: set[int] = set()
    for start, end in spans:
        first = bisect.bisect_right(tokens, start, key=lambda token: token.end)
        indices.update(range(first, bisect.bisect_left(tokens, end, key=lambda token: token.start)))
    return tuple(sorted(indices))


def merged_spans(tokens: Iterable[Token]) -> list[Span]:
    spans: list[Span] = []
    for token in tokens:
        start = spans.pop()[0] if spans and spans[-1][1] == token.start else token.start
        spans.append((start, token.end))
    return spans


class Companion:
    """The lemmas of sentences, by their text; among equal texts, by id."""

    def __init__(self, paths: Sequence[str] | None, encoding: str = "utf-8") -> None:
        self._lemmas: dict[str | None, dict[str, Lemmas]] = {}
        for graph in (graph for path in paths or () for graph in read_graphs(path, encoding)):
            self._lemmas.setdefault(graph.input, {})[graph.id] = [
                (*node.anchors[0], lemma)
                for node in graph.nodes
                if node.anchors and (lemma := dict(node.properties).get("lemma"))
            ]

    def lemmas(self, graph: Graph) -> Lemmas | None:
        by_id = self._lemmas.get(graph.input, {})
        return by_id.get(graph.id, next(iter(by_id.values()), None))
