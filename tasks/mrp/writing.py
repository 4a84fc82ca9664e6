"""Graphs in any of the formats that `predict` writes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tasks.mrp import graphs, notation
from tasks.mrp.banks import sbn, sdp, sentiment
from tasks.mrp.graphs import Graph

# One graph, as a notebook gets it: a dict where the format is JSON, else text.
AS_VALUE: dict[str, Callable[[Graph], Any]] = {
    "mrp": graphs.to_json,
    "penman": notation.write,
    sentiment.NAME: sentiment.to_json,
    sbn.NAME: sbn.write,
    sdp.NAME: sdp.write,
}
EXTENSIONS = {"mrp": "json", sentiment.NAME: "json", sbn.NAME: "sbn", sdp.NAME: "sdp"}  # of a test set's parses


def lines(parses: Iterable[Graph], format: str) -> Iterator[str]:
    """Of a whole file."""
    values = map(AS_VALUE[format], parses)
    texts = (value if isinstance(value, str) else graphs.json_line(value) for value in values)
    if format == sdp.NAME:
        yield sdp.HEADER
    if format == sentiment.NAME:  # one list, with a record on each line
        yield "["
        yield from (f", {text}" if number else f"  {text}" for number, text in enumerate(texts))
        yield "]"
    else:
        yield from texts
