"""Files of graphs or sentences, told apart by their content: MRP, PENMAN or plain text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from common.errors import InputError
from common.json_values import json_values
from common.lines import read_lines
from common.skipped import Skipped
from tasks.mrp import notation
from tasks.mrp.graphs import DEFAULT_LANGUAGE, Graph, from_json

_MRP = re.compile(r'\s*(\[\s*)?\{\s*("|$)|\s*\[\s*$')
_PENMAN = re.compile(r"\s*\(\s*[A-Za-z]\w*\s*/|#.*::(id|snt|tok)\b")
_LANGUAGE_IN_NAME = re.compile(r"\.(deu|ces|zho|eng)[._]")
LOOKED_AT = 50  # lines


def read_graphs(path: str | Path, kind: str = "auto", text_allowed: bool = False) -> Iterator[Graph]:
    """A line of plain text becomes a graph without nodes, whose id is its line number."""
    lines, start = read_lines(path), list[str]()
    for line in lines:
        start.append(line)
        if _PENMAN.match(line) or len(start) >= LOOKED_AT or (line.strip() and not line.startswith("#")):
            break
    lines, last = itertools.chain(start, lines), start[-1] if start else ""
    if kind == "auto":
        has_sentences = last.startswith("#") and _PENMAN.match(last)  # which PENMAN keeps in its comments
        kind = "mrp" if _MRP.match(last) else "penman" if has_sentences or not text_allowed else "text"
    if kind == "text":
        numbered = enumerate(lines, 1)
        yield from (Graph(str(number), line, place=f"{path}, line {number}").checked() for number, line in numbered)
        return
    if kind == "penman" and last.strip() and not last.lstrip().startswith(("#", "(")):
        raise InputError(f"{path}, line {len(start)}: is neither MRP (a JSON object a line) nor PENMAN")
    named = _LANGUAGE_IN_NAME.search(Path(path).name)  # as in the shared task's drg.deu.mrp
    for graph in notation.read(lines, str(path)) if kind == "penman" else _mrp(lines, path):
        graph.language = graph.language or (named[1] if named else None)
        yield graph


def _mrp(lines: Iterable[str], path: str | Path) -> Iterator[Graph]:
    for line, value in json_values(lines, path):
        yield from (from_json(each, f"{path}, line {line}") for each in (value if isinstance(value, list) else [value]))


def is_wanted(pair: str, wanted: Sequence[str] | None) -> bool:
    """`wanted` has frameworks, or pairs such as `drg:deu`; None is all."""
    return wanted is None or pair in wanted or pair.partition(":")[0] in wanted


def gold_graphs(paths: Iterable[str | Path], wanted: Sequence[str] | None, skipped: Skipped) -> list[Graph]:
    """Those of the wanted frameworks. Each must have its sentence."""
    graphs = []
    for graph in (each for path in paths for each in read_graphs(path)):
        if graph.framework is None and wanted and len(names := {each.partition(":")[0] for each in wanted}) == 1:
            graph.framework = names.pop()
        if graph.framework is None:
            raise InputError(f"{graph.place}: has no `framework`; name one with --frameworks")
        if not is_wanted(graph.pair, wanted):
            skipped.note(f"graph(s) of {graph.pair} were left out, as not among the frameworks", graph.place)
        elif graph.input is None:
            raise InputError(f"{graph.place}: has no sentence (`input` in MRP, `# ::snt` in PENMAN)")
        else:
            graphs.append(graph)
    return graphs


def requests(graphs: Iterable[Graph], pairs: Sequence[str], skipped: Skipped) -> Iterator[Graph]:
    """An empty graph for each pair that a sentence asks for; for each framework, if it names none of them."""
    frameworks, answered = {pair.partition(":")[0] for pair in pairs}, False
    for graph in graphs:
        if graph.input is None:
            raise InputError(f"{graph.place}: has no sentence (`input` in MRP, `# ::snt` in PENMAN)")
        asked = (
            graph.targets if graph.targets is not None else [graph.framework] if graph.framework in frameworks else None
        )
        languages: dict[str, str] = {}
        for framework, language in sorted((pair.split(":") for pair in pairs), key=lambda x: x[1] != DEFAULT_LANGUAGE):
            if (asked is None or framework in asked) and graph.language in (None, language):
                languages.setdefault(framework, language)
        if not languages:
            wanted = f"{', '.join(asked or ['any framework'])} in {graph.language or 'any language'}"
            skipped.note(f"sentence(s) were left out, as they ask for {wanted}, not {', '.join(pairs)}", graph.place)
        answered |= bool(languages)
        yield from (Graph(graph.id, graph.input, *pair, place=graph.place) for pair in languages.items())
    if not answered and (reasons := [each for each in skipped.lines() if "as they ask for" in each]):
        raise InputError(f"there is nothing to parse: {reasons[0]}")
