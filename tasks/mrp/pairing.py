"""Which system graph answers which gold graph."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

import regex

from common.cli.errors import InputError
from common.data.held_out import text_content
from common.data.skipped import Skipped
from common.logs import log
from tasks.mrp.banks import sdp
from tasks.mrp.graphs import DEFAULT_LANGUAGE, Graph

WAYS = "auto", "id", "order"
Answers = list[Graph | None]  # one for each gold graph
_UNNAMED = None, sdp.NAME  # an SDP file does not say its framework
_FORCE = "--pair_by id or --pair_by order pairs them all the same"
_NO_LETTER = regex.compile(r"[^\p{L}\p{M}\p{N}]")


def paired(
    golds: Iterable[Graph], systems: Iterable[Graph], skipped: Skipped, way: str = "auto"
) -> list[tuple[Graph, Graph]]:
    """Every gold graph, with its answer in the same framework and language. A missing or bad answer is an empty one."""
    golds_of = defaultdict(list)
    systems_of = defaultdict(list)
    for gold in golds:
        golds_of[gold.pair].append(gold)
    if not any(gold.nodes for pair_golds in golds_of.values() for gold in pair_golds):
        raise InputError("there is no gold graph to score against; --reference needs graphs with nodes")
    strays = []
    for system in systems:
        if system.fault:
            skipped.note("system graph(s) cannot be read, and count as empty", system.fault)
        if pair := _pair_of(system, list(golds_of)):
            systems_of[pair].append(system)
        elif not system.fault:
            strays.append(system)
            skipped.note("system graph(s) of a framework or language without gold graphs were ignored", system.place)
    if strays and not systems_of:
        raise InputError(f"{strays[0].place}: is {strays[0].pair}, but the gold graphs are {', '.join(golds_of)}")

    pairs = []
    for pair, pair_golds in golds_of.items():
        answers = _answers(pair_golds, systems_of[pair], way)
        for system in _left_over(systems_of[pair], answers):
            skipped.note("system graph(s) have no gold graph and were ignored", system.place)
        for gold, answer in zip(pair_golds, answers, strict=True):
            if answer is None:
                skipped.note("gold graph(s) have no system graph, which counts as an empty one", gold.place)
            elif way == "auto":
                _check_offsets(gold, answer)
            pairs.append((gold, Graph(gold.id) if answer is None or answer.fault else answer))
    return pairs


def _pair_of(system: Graph, gold_pairs: Sequence[str]) -> str | None:
    """A parser need not name its framework and language, if the gold graphs leave no choice."""
    if system.pair in gold_pairs:
        return system.pair
    fitting = [
        pair
        for pair in gold_pairs
        if system.framework in (*_UNNAMED, pair.partition(":")[0]) or pair.partition(":")[0] in map(str, _UNNAMED)
        if system.language in (None, pair.partition(":")[2])
    ]
    fitting = [pair for pair in fitting if pair.endswith(f":{DEFAULT_LANGUAGE}")] or fitting
    if len(fitting) > 1 and not system.fault:
        raise InputError(f"{system.place}: could be {' or '.join(fitting)}; name one with --frameworks")
    return fitting[0] if len(fitting) == 1 else None


def _answers(golds: Sequence[Graph], systems: Sequence[Graph], way: str) -> Answers:
    """By id, where ids are there and nothing speaks against them; else by sentence; else by order."""
    if way == "order":
        return _by_order(golds, systems)
    _check_ids(golds)
    _check_ids(systems)
    sound = [system for system in systems if not system.fault]
    by_id = _by_id(golds, systems)
    if way == "id" or not sound:
        return by_id
    have_ids = all(graph.has_id for graph in (*golds, *sound))
    if have_ids and _are_consistent(golds, systems, by_id):
        return by_id

    have_sentences = all(graph.input is not None for graph in (*golds, *sound))
    by_sentence = _by_sentence(golds, systems) if have_sentences else []
    if have_sentences and _are_consistent(golds, systems, by_sentence):
        log.info("%s: graphs are paired by their sentences, not by id", golds[0].pair)
        return by_sentence

    _check_sentences(golds, by_id if have_ids else systems)
    if not have_ids:
        log.info("%s: graphs are paired by their order, as some have no id", golds[0].pair)
        return _by_order(golds, systems)
    strays = _left_over(systems, by_id)
    sentences_bear_out_ids = have_sentences and any(by_id) and len(strays) <= len(_left_over(systems, by_sentence))
    if strays and not all(by_id) and not sentences_bear_out_ids:
        raise InputError(f"{strays[0].place}: no gold graph has its id, and some have no system graph; {_FORCE}")
    return by_id


def _by_id(golds: Sequence[Graph], systems: Sequence[Graph]) -> Answers:
    with_id = {system.id: system for system in systems if system.has_id or not system.fault}
    return [with_id.get(gold.id) for gold in golds]


def _by_sentence(golds: Sequence[Graph], systems: Sequence[Graph]) -> Answers:
    """The graphs of a sentence that recurs are taken in their order."""
    waiting: dict[str | None, deque[Graph]] = defaultdict(deque)
    for system in systems:
        waiting[_words(system)].append(system)
    return [queue.popleft() if (queue := waiting[_words(gold)]) else None for gold in golds]


def _by_order(golds: Sequence[Graph], systems: Sequence[Graph]) -> Answers:
    if len(systems) != len(golds):
        raise InputError(
            f"{golds[0].place}: {len(golds):,} gold graph(s) cannot be paired by order with {len(systems):,} of the "
            "system's; give the graphs ids or sentences"
        )
    return list(systems)


def _words(graph: Graph) -> str | None:
    """Its sentence, less the spacing, case and punctuation that a parser may change."""
    if graph.input is None:
        return None
    content = text_content(graph.input)
    return _NO_LETTER.sub("", content) or content


def _disagree(gold: Graph, system: Graph | None) -> bool:
    return system is not None and None not in (gold.input, system.input) and _words(gold) != _words(system)


def _left_over(systems: Sequence[Graph], answers: Answers) -> list[Graph]:
    taken = set(map(id, answers))
    return [system for system in systems if id(system) not in taken and not system.fault]


def _are_consistent(golds: Sequence[Graph], systems: Sequence[Graph], answers: Answers) -> bool:
    """One side may have more graphs. If both have some left, those were probably meant for each other."""
    if any(map(_disagree, golds, answers)):
        return False
    return all(answers) or not _left_over(systems, answers)


def _check_ids(graphs: Sequence[Graph]) -> None:
    first_with: dict[str, Graph] = {}
    for graph in graphs:
        if graph.has_id and (first := first_with.setdefault(graph.id, graph)) is not graph:
            raise InputError(
                f"{graph.place}: repeats the id of {first.place}; give each graph its own, or use --pair_by order"
            )


def _check_sentences(golds: Sequence[Graph], answers: Sequence[Graph | None]) -> None:
    """A parser may rewrite a little of its sentence, as `(` to `-LRB-`, but not into that of another gold graph."""
    gold_sentences = set(map(_words, golds))
    for gold, system in zip(golds, answers, strict=False):
        if system and _disagree(gold, system) and (_words(system) in gold_sentences or not _are_alike(gold, system)):
            raise InputError(
                f"{system.place}: its sentence {str(system.input)[:40]!r} is not {str(gold.input)[:40]!r}, "
                f"that of {gold.place}; {_FORCE}"
            )


def _are_alike(gold: Graph, system: Graph) -> bool:
    """Whether over half of the runs of four letters in the two sentences are in both."""
    gold_runs, system_runs = (
        set(regex.findall(".{4}", _words(graph) or "", overlapped=True)) for graph in (gold, system)
    )
    return 2 * len(gold_runs & system_runs) > (len(gold_runs) + len(system_runs)) / 2


def _check_offsets(gold: Graph, system: Graph) -> None:
    """Anchors count characters, so right ones would be scored as wrong if the words stand elsewhere in the sentence."""
    if gold.input is None or system.input is None or gold.input == system.input:
        return
    if not all(any(node.anchors for node in graph.nodes) for graph in (gold, system)):
        return
    gold_layout, system_layout = (_NO_LETTER.sub(" ", text).rstrip().lower() for text in (gold.input, system.input))
    if gold_layout != system_layout:
        raise InputError(
            f"{system.place}: its sentence is spaced or spelled otherwise than that of {gold.place}, so their anchors "
            f"do not compare; parse the gold file's own sentences. {_FORCE}"
        )
