"""Files of graphs or sentences, told apart by their content: MRP, PENMAN, a bank's own format, or plain text."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from common.cli.errors import InputError
from common.data.json_values import json_values
from common.data.lines import read_lines
from common.data.skipped import Skipped
from tasks.mrp import notation
from tasks.mrp.banks import sbn, sdp, sentiment
from tasks.mrp.graphs import DEFAULT_LANGUAGE, Graph, broken, from_json

_MRP = re.compile(r'\s*(\[\s*)?\{\s*("|$)|\s*\[\s*$')
_PENMAN = re.compile(r"\s*\(\s*[A-Za-z]\w*\s*/|#.*::(id|snt|tok)\b")
_LANGUAGE_IN_NAME = re.compile(r"\.(deu|ces|zho|eng)[._]")
LOOKED_AT = 50  # lines
TELLING = 6  # filled lines, among which SBN and SDP show
FORMATS = "mrp", "penman", sentiment.NAME, sbn.NAME, sdp.NAME
NO_SENTENCE = "has no sentence (`input` in MRP, `# ::snt` in PENMAN)"


def read_graphs(path: str | Path, encoding: str = "utf-8") -> Iterator[Graph]:
    """The graphs of an MRP or PENMAN file, all of which must be sound."""
    return map(sound, entries([path], encoding))


def sound(graph: Graph) -> Graph:
    if graph.fault:
        raise InputError(graph.fault)
    return graph


def entries(
    paths: Iterable[str | Path], encoding: str, kind: str = "auto", text_allowed: bool = False
) -> Iterator[Graph]:
    """Graphs, bad ones too, which have a `fault`. Those without an id are numbered through all the files."""
    return _numbered(graph for path in paths for graph in _entries_of(path, encoding, kind, text_allowed))


def given(items: Iterable[Any]) -> Iterator[Graph]:
    """From sentences or MRP dicts, as a notebook has them."""
    return _numbered(
        from_json({"input": item} if isinstance(item, str) else item, f"item {number}")
        for number, item in enumerate(items, 1)
    )


def _numbered(graphs: Iterable[Graph]) -> Iterator[Graph]:
    for number, graph in enumerate(graphs, 1):
        if not graph.has_id:
            graph.id = str(number)
        yield graph


def _entries_of(path: str | Path, encoding: str, kind: str, text_allowed: bool) -> Iterator[Graph]:
    """A line of plain text becomes a graph without nodes."""
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, LOOKED_AT))
    lines = itertools.chain(head, lines)
    telling = [line for line in head if line.strip()][:TELLING]
    if kind == sdp.NAME or (kind == "auto" and sdp.holds(telling)):
        yield from sdp.read(lines, str(path))
        return
    if kind == sbn.NAME or (kind == "auto" and sbn.holds(telling) and not _PENMAN.match(telling[0])):
        yield from sbn.read(lines, str(path), telling)
        return

    start = list[str]()
    for line in head:
        start.append(line)
        if _PENMAN.match(line) or (line.strip() and not line.startswith("#")):
            break
    last = start[-1] if start else ""
    if kind == "auto":
        has_sentences = last.startswith("#") and _PENMAN.match(last)  # which PENMAN keeps in its comments
        kind = "mrp" if _MRP.match(last) else "penman" if has_sentences or not text_allowed else "text"
    if kind == "text":
        for number, line in enumerate(lines, 1):
            yield Graph("", line, place=f"{path}, line {number}", has_id=False).checked()
        return
    if kind == "penman" and last.strip() and not last.lstrip().startswith(("#", "(")):
        raise InputError(
            f"{path}, line {len(start)}: is neither MRP (a JSON object a line) nor PENMAN, sentiment JSON, SBN or SDP"
        )
    named = _LANGUAGE_IN_NAME.search(Path(path).name)  # as in the shared task's drg.deu.mrp
    for graph in notation.read(lines, str(path)) if kind == "penman" else _mrp(lines, path):
        graph.language = graph.language or (named[1] if named else None)
        yield graph


def _mrp(lines: Iterator[str], path: str | Path) -> Iterator[Graph]:
    """Also records of sentiment. These come as one list, so each is placed by the line of its id."""
    id_lines: deque[int] = deque()

    def noting_ids() -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            id_lines.extend(number for _ in sentiment.ID_KEY.finditer(line))
            yield line

    for number, value in _json_entries(noting_ids(), path):
        place = f"{path}, line {number}"
        if isinstance(value, InputError):
            yield broken(None, place, value)
            continue
        for entry in value if isinstance(value, list) else [value]:
            if sentiment.is_record(entry):
                while id_lines and id_lines[0] < number:  # of lines that could not be read
                    id_lines.popleft()
                line = id_lines.popleft() if "sent_id" in entry and id_lines else number
                yield sentiment.from_json(entry, f"{path}, line {line}")
                continue
            try:
                yield from_json(entry, place)
            except InputError as fault:
                yield broken(entry, place, fault)


def _json_entries(lines: Iterator[str], path: str | Path) -> Iterator[tuple[int, Any]]:
    """(line, value). In JSON lines a fault spoils only its line, whose value is then the error."""
    start = list(itertools.islice(lines, LOOKED_AT))
    lines = itertools.chain(start, lines)
    filled = [line.strip() for line in start if line.strip()]
    whole_lines = sum(line.startswith("{") and line.endswith("}") for line in filled)
    if 2 * whole_lines < len(filled) or not all(line.startswith("{") for line in filled[:1]):
        yield from json_values(lines, path)  # a value has several lines
        return
    for number, line in enumerate(lines, 1):
        try:
            yield from list(json_values([line], path, number))
        except InputError as fault:
            yield number, fault


def is_wanted(pair: str, wanted: Sequence[str] | None) -> bool:
    """`wanted` has frameworks, or pairs such as `drg:deu`; None is all."""
    return wanted is None or pair in wanted or pair.partition(":")[0] in wanted


def wanted_graphs(
    paths: Iterable[str | Path],
    wanted: Sequence[str] | None,
    skipped: Skipped,
    encoding: str = "utf-8",
    expected: Sequence[str] | None = None,
) -> Iterator[Graph]:
    """Those of the wanted frameworks, bad ones too. One that names no framework gets the only one `expected`."""
    frameworks = {pair.partition(":")[0] for pair in expected or wanted or ()}
    for graph in entries(paths, encoding):
        if graph.framework is None and len(frameworks) == 1:
            (graph.framework,) = frameworks
        elif graph.framework is None and graph.format == sdp.NAME:
            graph.framework = sdp.NAME
        if graph.framework is None or is_wanted(graph.pair, wanted):
            for note in graph.notes:
                skipped.note(note, graph.place)
            yield graph
        else:
            skipped.note(f"graph(s) of {graph.pair} were left out, as not among --frameworks", graph.place)


def with_sentence(graph: Graph) -> Graph:
    """To be trained on or parsed, a graph needs its framework, and is bad without its sentence."""
    if graph.framework is None and not graph.fault:
        raise InputError(f"{graph.place}: has no `framework`; name one with --frameworks")
    if graph.input is None:
        graph.fault = graph.fault or f"{graph.place}: {NO_SENTENCE}"
    return graph


def sentences(paths: Iterable[str | Path], kind: str, encoding: str) -> Iterator[Graph]:
    """From text, or from graphs, whose faults do not matter as long as they have their sentences."""
    for graph in entries(paths, encoding, kind, text_allowed=True):
        if graph.input is None:
            raise InputError(graph.fault or f"{graph.place}: {NO_SENTENCE}")
        yield graph


def requests(graphs: Iterable[Graph], pairs: Sequence[str], skipped: Skipped) -> Iterator[Graph]:
    """An empty graph for each pair that a sentence asks for; for each framework, if it names none of them."""
    frameworks = {pair.partition(":")[0] for pair in pairs}
    answered = False
    for graph in graphs:
        if graph.input is None:
            raise InputError(f"{graph.place}: {NO_SENTENCE}")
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
        for pair in languages.items():
            yield Graph(graph.id, graph.input, *pair, place=graph.place, words=graph.words)
    if not answered and (reasons := [line for line in skipped.lines() if "as they ask for" in line]):
        raise InputError(f"there is nothing to parse: {reasons[0]}")
