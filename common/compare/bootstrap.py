"""Paired bootstrap resampling of test items (Koehn 2004). It tells chance in the test set, not chance in training."""

from typing import Any

import numpy as np

from common.cli.errors import InputError, require
from common.compare import table
from common.compare.runs import Result, Row

SAMPLES = 1000  # as in sacreBLEU


def p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Two-sided, for a metric that is a ratio of sums. Each system has (items, 2): numerators and denominators."""
    rng = np.random.default_rng(0)

    def difference(times_drawn: np.ndarray) -> float:
        ratios = [total / count if count else 0.0 for total, count in (times_drawn @ first, times_drawn @ second)]
        return ratios[1] - ratios[0]

    items = len(first)
    observed = difference(np.ones(items))
    resampled = np.array(
        [difference(np.bincount(rng.integers(items, size=items), minlength=items)) for _ in range(SAMPLES)]
    )
    # Shifted to a mean of 0, they show how far two equally good systems would lie apart.
    as_far = np.abs(resampled - resampled.mean()) >= abs(observed)
    return (int(as_far.sum()) + 1) / (SAMPLES + 1)


def sacrebleu_p_values(first: dict[str, Any], second: dict[str, Any]) -> dict[str, float]:
    """Of BLEU and chrF, by sacreBLEU's own test."""
    sacrebleu = require("sacrebleu", "nmt")
    significance = require("sacrebleu.significance", "nmt", package="sacrebleu")
    if first["tokenize"] != second["tokenize"]:
        raise InputError(f"one BLEU is by --bleu_tokenize {first['tokenize']}, and one by {second['tokenize']}")
    if first["hypotheses"] == second["hypotheses"]:  # sacreBLEU would call this significant
        return {"bleu": 1.0, "chrf": 1.0}
    metrics = {"bleu": sacrebleu.BLEU(tokenize=first["tokenize"], force=True), "chrf": sacrebleu.CHRF()}
    systems = [("first", first["hypotheses"]), ("second", second["hypotheses"])]
    _, results = significance.PairedTest(systems, metrics, first["references"], test_type="bs", n_samples=SAMPLES)()
    del results["System"]
    return {key: of_second.p_value for key, (_, of_second) in zip(metrics, results.values(), strict=True)}


def _pairs(first: Row, second: Row) -> list[tuple[Result, Result]]:
    """Runs of the same seed; if the rows share none, their runs in order."""
    same_seed = [(one, other) for one in first.runs for other in second.runs if one.seed == other.seed]
    return same_seed or list(zip(first.runs, second.runs, strict=False))


def cells(rows: list[Row], numbers: list[int], exact: bool) -> list[list[str]]:
    """A header, and a line for each test set, metric and pair of runs of the rows with these two numbers."""
    if max(numbers) > len(rows) or numbers[0] == numbers[1]:
        raise InputError(f"--paired takes two different rows, of the {len(rows)} that the table has")
    outcomes: dict[tuple[str, str], list[tuple[str, float, float, float]]] = {}
    for one, other in _pairs(rows[numbers[0] - 1], rows[numbers[1] - 1]):
        seeds = str(one.seed) if one.seed == other.seed else f"{one.seed}, {other.seed}"
        for name in sorted(one.tests.keys() & other.tests.keys()):
            first = one.tests[name]
            second = other.tests[name]
            p_values = {}
            if first["sacrebleu"] and second["sacrebleu"]:
                p_values = sacrebleu_p_values(first["sacrebleu"], second["sacrebleu"])
            for key in (key for key in first["ratios"] if key in second["ratios"]):
                p_values[key] = p_value(np.array(first["ratios"][key]), np.array(second["ratios"][key]))
            for key, p in p_values.items():
                outcomes.setdefault((name, key), []).append((seeds, first["metrics"][key], second["metrics"][key], p))
    if not outcomes:
        raise InputError("--paired: these rows have no test set in common; score them with the script's verb `test`")

    lines = [["test set", "metric", "seed", f"row {numbers[0]}", f"row {numbers[1]}", "difference", "p"]]
    for (name, key), pairs in outcomes.items():
        places = table.decimals([score for _, *scores, _ in pairs for score in scores])
        for seeds, before, after, p in pairs:
            values = [f"{before:.{places}f}", f"{after:.{places}f}", f"{after - before:+.{places}f}", f"{p:.3f}"]
            lines.append([name, key, seeds, *(map(str, (before, after, after - before, p)) if exact else values)])
    return lines
