"""Smatch (Cai and Knight 2013) by exact search, with a breakdown after Damonte et al. 2017."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tasks.mrp import metric, notation
from tasks.mrp.banks import sbn
from tasks.mrp.graphs import Graph, Node

PARTS = "unlabelled", "no_senses", "no_wiki", "concepts", "named_entities", "negation", "reentrancies", "roles"
NOT_INVERTED = "consist-of", "prep-on-behalf-of", "prep-out-of"
_SENSE = re.compile(r"[-.]\d\d+$")
_NUMBERED_ROLE = re.compile(r"arg\d")


class Triples(NamedTuple):
    """In lower case, and with inverted relations turned round."""

    concepts: dict[int, str]
    attributes: list[tuple[int, str, str]]  # variable, name, value; the top is one
    relations: list[tuple[int, int, str]]

    def with_only(self, keeps: Callable[[int, int, str], bool]) -> "Triples":
        """Some of the relations, with the concepts at their ends."""
        relations = [relation for relation in self.relations if keeps(*relation)]
        return Triples({end: self.concepts[end] for *ends, _ in relations for end in ends}, [], relations)

    def concepts_with(self, *names: str) -> set[str]:
        holders = [node for node, name, _ in self.attributes if name in names]
        holders += [source for source, _, name in self.relations if name in names]
        return {self.concepts[node] for node in holders}


def _plain(symbol: str | None) -> str:
    return (symbol or "").lower().rstrip("_")


def triples_of(graph: Graph, with_top: bool) -> Triples:
    nodes, tops = graph.nodes, graph.tops
    if not nodes and graph.framework == "amr":  # as it is written in PENMAN
        nodes, tops = [Node(notation.EMPTY)], [0]
    attributes = [(top, "top", "top") for top in tops if with_top]
    for index, node in enumerate(nodes):
        attributes += [(index, _plain(name), _plain(value)) for name, value in node.properties]
        attributes += [(index, "wiki", _plain(node.wiki))] if node.wiki is not None else []
    relations = []
    for edge in graph.edges:
        label = _plain(edge.label)
        if label == "mod":
            relations.append((edge.target, edge.source, "domain"))
        elif label.endswith("-of") and label not in NOT_INVERTED:
            relations.append((edge.target, edge.source, label.removesuffix("-of")))
        else:
            relations.append((edge.source, edge.target, label))
    return Triples({index: _plain(node.label) for index, node in enumerate(nodes)}, attributes, relations)


def _numbered(triples: Iterable[tuple[Any, ...]], ends: int) -> list[Any]:
    """As the search takes them: the variables, and then a feature. A repeated triple counts each time."""
    seen: Counter[tuple[Any, ...]] = Counter()
    numbered = []
    for triple in triples:
        seen[triple] += 1
        numbered.append((*triple[:ends], (ends, *triple[ends:], seen[triple])))
    return numbered


def _matched(gold: Triples, system: Triples, thorough: bool) -> metric.Match:
    sides = [
        metric.TupleSet(
            size=max(side.concepts, default=-1) + 1,
            of_nodes=_numbered([*side.concepts.items(), *side.attributes], ends=1),
            of_edges=_numbered(side.relations, ends=2),
        )
        for side in (gold, system)
    ]
    return metric.match(sides[0], sides[1], None, thorough)


def _parts(triples: Triples, framework: str | None) -> dict[str, Triples | set[str]]:
    concepts, attributes, relations = triples
    parents = Counter(target for _, target, label in relations if label != sbn.MEMBER)

    def is_role(_source: int, _target: int, label: str) -> bool:
        return bool(_NUMBERED_ROLE.match(label)) if framework == "amr" else label != sbn.MEMBER

    return {
        "unlabelled": Triples(
            concepts,
            [(node, "", value) for node, _, value in attributes],
            [(source, target, "") for source, target, _ in relations],
        ),
        "no_senses": triples._replace(concepts={node: _SENSE.sub("", name) for node, name in concepts.items()}),
        "no_wiki": triples._replace(attributes=[attribute for attribute in attributes if attribute[1] != "wiki"]),
        "concepts": set(concepts.values()),
        "named_entities": triples.concepts_with("name"),
        "negation": triples.concepts_with("polarity", "negation"),
        "reentrancies": triples.with_only(lambda _, target, label: parents[target] > 1 and label != sbn.MEMBER),
        "roles": triples.with_only(is_role),
    }


def counts(gold: Graph, system: Graph, thorough: bool) -> Counter[str]:
    """Under keys such as `c` and `roles/c`. Unless `thorough`, there is no breakdown, and the search never branches."""
    with_top = gold.framework != sbn.NAME  # as in the PMB's own scorer
    sides = [triples_of(graph, with_top) for graph in (gold, system)]
    whole = _matched(sides[0], sides[1], thorough)
    found = metric.overlap(whole.gold, whole.system)
    found["exact"] = int(found["c"] == whole.bound)
    if not thorough:
        return found
    gold_parts, system_parts = (_parts(side, gold.framework) for side in sides)
    for name, gold_part in gold_parts.items():
        system_part = system_parts[name]
        if isinstance(gold_part, Triples) and isinstance(system_part, Triples):
            is_whole = [gold_part, system_part] == sides
            part = whole if is_whole else _matched(gold_part, system_part, thorough)
            found += metric.overlap(part.gold, part.system, f"{name}/")
        else:
            found += metric.overlap(set(gold_part), set(system_part), f"{name}/")
    return found
