"""What a run records of its scores."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.evaluation import Metric
from common.storage import files, paths
from tasks.mrp.graphs import Graph
from tasks.mrp.metric import KINDS
from tasks.mrp.scoring import METRICS, Counts

F1 = Metric("f1", higher_is_better=True)
Result = dict[str, Any]  # as `scoring.report` gives it


def scores(result: Result, of_pairs: dict[str, Result]) -> dict[str, float]:
    """`f1` is the mean over frameworks and languages, weighted by their gold tuples."""
    record = dict.fromkeys([F1.name, "f1_upper_bound"], 0.0)
    for counts in (of_pair["all"] for of_pair in of_pairs.values()):
        record[F1.name] += counts["f"] * counts["g"]
        record["f1_upper_bound"] += counts.get("f_upper_bound", counts["f"]) * counts["g"]
    record = {name: total / max(1, result["all"]["g"]) for name, total in record.items()}
    record |= {f"{kind}_f1": result[kind]["f"] for kind in KINDS if result[kind]["g"]}
    if len(of_pairs) > 1:
        record |= {f"{pair}/f1": of_pair["all"]["f"] for pair, of_pair in of_pairs.items()}
    record |= {name: result[name]["f"] for name in METRICS if name in result}
    if "smatch" in result:
        record["smatch_mean"] = result["smatch"]["mean_f"]
    return record | {"precision": result["all"]["p"], "recall": result["all"]["r"], "n": result["n"]}


def choosing_best(names: Sequence[str]) -> Metric:
    """The first of the further metrics, or else the MRP metric."""
    return Metric(names[0], higher_is_better=True) if names else F1


def by_pair(result: Result, golds: Sequence[Graph]) -> dict[str, Result]:
    return result.get("by_framework", {golds[0].pair: result})


def f1_ratios(golds: Sequence[Graph], counts: Sequence[Counts]) -> dict[str, list[tuple[float, float]]]:
    """For each F1 of one framework and language, what each graph adds to 2 c and to g + s."""
    pairs = sorted({gold.pair for gold in golds})
    ratios: dict[str, list[tuple[float, float]]] = {pair: [] for pair in pairs}
    further: dict[str, list[tuple[float, float]]] = {name: [] for name in counts[0].keys() - {"mrp", "sf1"}}
    for gold, graph_counts in zip(golds, counts, strict=True):
        for name, ratio in further.items():  # SF1 is no such ratio
            ratio.append((2 * graph_counts[name]["c"], graph_counts[name]["g"] + graph_counts[name]["s"]))
        mrp = graph_counts["mrp"]
        gold_tuples, system_tuples, correct = (sum(mrp[f"{kind}/{key}"] for kind in KINDS) for key in "gsc")
        for pair in pairs:
            ratios[pair].append((2 * correct, gold_tuples + system_tuples) if pair == gold.pair else (0, 0))
    return {f"{pair}/f1" if len(pairs) > 1 else F1.name: ratios[pair] for pair in pairs} | further


def write_results(folder: Path, of_pairs: dict[str, Result]) -> None:
    for pair, result in of_pairs.items():
        path = folder / f"results_{pair.replace(':', '_')}.json"
        paths.note_written(path)
        without_losses = {key: value for key, value in result.items() if not key.endswith("_loss")}
        files.write_text(path, json.dumps(without_losses, indent=1) + "\n")
