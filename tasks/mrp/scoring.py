"""The MRP metric, and beside it those that `--metric` names."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from common.cli.errors import InputError
from tasks.mrp import metric, smatch, span_metrics
from tasks.mrp.banks import sbn, sdp, sentiment
from tasks.mrp.graphs import Graph


class FieldMetric(NamedTuple):
    counts: Callable[
        [Graph, Graph, bool], Counter[str]
    ]  # of a gold and a system graph: g, s, c, and <part>/g and so on
    parts: Sequence[str] = ()
    needs_anchors: bool = True


METRICS = {
    "smatch": FieldMetric(smatch.counts, smatch.PARTS, needs_anchors=False),
    "sf1": FieldMetric(span_metrics.sf1),
    "sdp": FieldMetric(span_metrics.sdp),
    "ucca": FieldMetric(span_metrics.ucca, ("primary", "remote")),
}
OF_FORMAT = {sentiment.NAME: "sf1", sbn.NAME: "smatch", sdp.NAME: "sdp"}
Counts = dict[str, Counter[str]]  # of one pair of graphs: for `mrp`, and for each further metric


def chosen(named: Sequence[str] | None, golds: Sequence[Graph]) -> list[str]:
    """Without `--metric`, the one that goes with the gold graphs' format. Refuses one that says nothing of them."""
    usual = {OF_FORMAT.get(gold.format) for gold in golds}
    names = list(dict.fromkeys(named or filter(None, usual if len(usual) == 1 else ())))
    for name in names if golds else ():
        if METRICS[name].needs_anchors and not any(node.anchors for gold in golds for node in gold.nodes):
            raise InputError(f"--metric {name} compares anchors, and the gold graphs have none")
    return names


def compare(gold: Graph, system: Graph, names: Sequence[str], thorough: bool) -> Counts:
    further = {name: METRICS[name].counts(gold, system, thorough) for name in names}
    return {"mrp": metric.compare(gold, system, thorough)} | further


def report(golds: Sequence[Graph], counts: Sequence[Counts]) -> dict[str, Any]:
    """The MRP metric as mtool gives it, and one more key for each further metric."""
    result = metric.report(golds, [of_graph["mrp"] for of_graph in counts])
    for name in list(counts[0])[1:]:
        of_graphs = [of_graph[name] for of_graph in counts]
        total = sum(of_graphs, Counter[str]())
        result[name] = _f1(total)
        if name == "smatch":
            result[name] |= {"mean_f": statistics.fmean(_f1(one)["f"] for one in of_graphs), "exact": total["exact"]}
        parts = [part for part in METRICS[name].parts if total[f"{part}/g"] or total[f"{part}/s"]]
        result[name] |= {part: _f1(total, f"{part}/") for part in parts}
    return result


def _f1(counts: Counter[str], prefix: str = "") -> dict[str, float]:
    g, s, c = (counts[prefix + letter] for letter in "gsc")
    p = c / s if s else 0.0
    r = counts.get("recalled", c) / g if g else 0.0
    return {"g": g, "s": s, "p": p, "r": r, "f": 2 * p * r / (p + r) if p and r else 0.0}
