"""Validation metrics and their splits, as sums that batches and processes can add up."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from common.evaluation import Metric
from tasks.sl.batch import Batch
from tasks.sl.board import LOCATIONS
from tasks.sl.orders import KINDS, vocabulary
from tasks.sl.views import View

Sums = dict[str, np.ndarray]  # metric -> (weighted sum, weight)
HEADLINES = "loss", "p_loss", "v_loss", "p_accuracy", "v_accuracy", "movement_accuracy"
LOSS = Metric("loss", higher_is_better=False)
POLICY_LOSS = Metric("p_loss", higher_is_better=False)
VALUE_LOSS = Metric("v_loss", higher_is_better=False)
POLICY_ACCURACY = Metric("p_accuracy", higher_is_better=True)


def of_policy(batch: Batch, losses: np.ndarray, right: np.ndarray) -> Sums:
    """From the cross-entropy of each scored step, and whether its top candidate is the target."""
    steps = np.flatnonzero(batch.step_weights)
    known = vocabulary()
    weights = batch.step_weights[steps].astype(float)
    orders = batch.recorded[steps]
    phases = np.array([view.position.name for view in batch.views for row in view.rows for _ in row.steps])[steps]
    splits = {
        "step": batch.columns[steps],
        "loc": np.array([*LOCATIONS, ""])[known.location[orders]],
        "type": np.array([kind[:1] for kind in KINDS])[known.kind[orders]],
    }
    return _of_steps(losses, right, weights, phases, splits)


def of_impossible(views: Sequence[View]) -> Sums:
    """An order that the model cannot give is wrong. Its loss, which is infinite, counts as that of a blind guess."""
    steps = [
        (view.position, step, column)
        for view in views
        for row in view.rows
        for column, step in enumerate(row.steps)
        if len(view.impossible) and step in view.impossible
    ]
    if not steps:
        return {}
    once = np.ones(len(steps))
    phases = np.array([position.name for position, _, _ in steps])
    splits = {
        "step": [column for _, _, column in steps],
        "loc": np.array([*LOCATIONS, ""])[[position.locations[step] for position, step, _ in steps]],
    }
    sums = _of_steps(once * math.log(len(vocabulary())), 0 * once, once, phases, splits)
    return sums | {"impossible": _sum(once, once)}


def _of_steps(
    losses: np.ndarray, right: np.ndarray, weights: np.ndarray, phases: np.ndarray, splits: dict[str, Any]
) -> Sums:
    sums = {
        "p_loss": _sum(losses, weights),
        "p_accuracy": _sum(right, weights),
        "p_accuracy.total": _sum(right, weights),
        "movement_accuracy": _sum(right, weights * np.char.endswith(phases, "M")),
    }
    by_time = {"season": [name[0] for name in phases], "year": [name[1:5] for name in phases]}
    for split, groups in (splits | by_time).items():
        sums |= _split(f"p_accuracy.{split}", groups, right, weights)
    return sums


def of_unit_orders(batch: Batch, predicted: np.ndarray, name: str) -> Sums:
    """As DipNet counts, from an order for each step (S,): each build is an order, and their sequence is no matter."""
    spell = vocabulary().spell
    by_order = np.zeros(2)
    by_row = np.zeros(2)
    start = 0
    for view in batch.views:
        for row in view.rows:
            recorded = set(spell(row.orders[row.weights > 0]))
            right = len(recorded.intersection(spell(predicted[start : start + len(row.steps)])))
            count = len(recorded) + np.isin(row.steps, view.impossible).sum()
            by_order += right, count
            by_row += (right == count, 1) if count else (0, 0)
            start += len(row.steps)
    return {f"{name}_order_accuracy": by_order, f"{name}_row_accuracy": by_row}


def of_value(batch: Batch, losses: np.ndarray, predicted: np.ndarray) -> Sums:
    """Each position counts once. Predictions tied for the top share the credit."""
    truth = np.stack([view.values for view in batch.views])
    once = np.ones(len(losses))
    top, best = (shares == shares.max(1, keepdims=True) for shares in (predicted, truth))
    sums = {"v_loss": _sum(losses, once), "v_accuracy": _sum((top & best).sum(1) / top.sum(1), once)}
    return sums | _split("v_loss.year", [view.position.name[1:5] for view in batch.views], losses, once)


def accuracy_by_position(views: Sequence[View], right: np.ndarray) -> np.ndarray:
    """(B, 2) the sum and the weight that each position adds to `p_accuracy`, from `right` as in `of_policy`."""
    weights = [np.concatenate([np.zeros(0), *(row.weights for row in view.rows)]) for view in views]
    weights = [step_weights[step_weights > 0] for step_weights in weights]
    right_by_position = np.split(right, np.cumsum([len(step_weights) for step_weights in weights])[:-1])
    sums = np.stack(list(map(_sum, right_by_position, weights)))
    sums[:, 1] += [len(view.impossible) for view in views]
    return sums


def _sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.array([values @ weights, weights.sum()])


def _split(prefix: str, groups: Sequence[Any] | np.ndarray, values: np.ndarray, weights: np.ndarray) -> Sums:
    names, group = np.unique(groups, return_inverse=True)
    sums = np.stack([np.bincount(group, values * weights), np.bincount(group, weights)], axis=1)
    return {f"{prefix}.{name}": group_sums for name, group_sums in zip(names, sums, strict=True) if str(name)}


def added(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        total |= {key: total.get(key, 0) + value for key, value in part.items()}
    return total


def counts(sums: Sums) -> dict[str, int]:
    """`n` is the orders that were scored; for a model without a policy, the positions."""
    if "p_loss" not in sums:
        return {"n": round(sums["v_loss"][1])}
    return {"n": round(sums["p_loss"][1]), "n_impossible": round(sums["impossible"][1]) if "impossible" in sums else 0}


def means(sums: Sums, value_weight: float) -> dict[str, float]:
    """Headlines first. An empty split, or the metric of a head that the model lacks, is absent."""
    metrics = {key: float(total / weight) for key, (total, weight) in sums.items() if weight and key != "impossible"}
    metrics["loss"] = (1 - value_weight) * metrics.get("p_loss", 0) + value_weight * metrics.get("v_loss", 0)
    splits = sorted(metrics, key=lambda key: [part.zfill(4) if part.isdigit() else part for part in key.split(".")])
    return {key: metrics[key] for key in (*HEADLINES, *splits) if key in metrics}
