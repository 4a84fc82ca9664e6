"""Validation metrics and their splits, as sums that batches and processes can add up."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tasks.sl.batch import Batch
from tasks.sl.board import LOCATIONS
from tasks.sl.orders import KINDS, vocabulary

Sums = dict[str, np.ndarray]  # metric -> (weighted sum, weight)
HEADLINES = "loss", "p_loss", "v_loss", "p_accuracy", "v_accuracy", "movement_accuracy"


def of_policy(batch: Batch, losses: np.ndarray, right: np.ndarray) -> Sums:
    """From the cross-entropy of each scored step, and whether its top candidate is the target."""
    steps, known = np.flatnonzero(batch.step_weights), vocabulary()
    weights, orders = batch.step_weights[steps].astype(float), batch.recorded[steps]
    phases = np.array([view.position.name for view in batch.views for row in view.rows for _ in row.steps])[steps]
    splits = {
        "step": batch.columns[steps],
        "loc": np.array([*LOCATIONS, ""])[known.location[orders]],
        "type": np.array([kind[:1] for kind in KINDS])[known.kind[orders]],
        "season": [name[0] for name in phases],
        "year": [name[1:5] for name in phases],
    }
    sums = {
        "p_loss": _sum(losses, weights),
        "p_accuracy": _sum(right, weights),
        "p_accuracy.total": _sum(right, weights),
    }
    sums["movement_accuracy"] = _sum(right, weights * np.char.endswith(phases, "M"))
    for split, groups in splits.items():
        sums |= _split(f"p_accuracy.{split}", groups, right, weights)
    return sums


def of_value(batch: Batch, losses: np.ndarray, predicted: np.ndarray) -> Sums:
    """Each position counts once. Predictions tied for the top share the credit."""
    truth, once = np.stack([view.values for view in batch.views]), np.ones(len(losses))
    top, best = (each == each.max(1, keepdims=True) for each in (predicted, truth))
    sums = {"v_loss": _sum(losses, once), "v_accuracy": _sum((top & best).sum(1) / top.sum(1), once)}
    return sums | _split("v_loss.year", [view.position.name[1:5] for view in batch.views], losses, once)


def _sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.array([values @ weights, weights.sum()])


def _split(prefix: str, groups: Sequence[Any] | np.ndarray, values: np.ndarray, weights: np.ndarray) -> Sums:
    names, group = np.unique(groups, return_inverse=True)
    sums = np.stack([np.bincount(group, values * weights), np.bincount(group, weights)], axis=1)
    return {f"{prefix}.{name}": each for name, each in zip(names, sums, strict=True) if str(name)}


def added(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        total |= {key: total.get(key, 0) + value for key, value in part.items()}
    return total


def means(sums: Sums, value_weight: float) -> dict[str, float]:
    """Headlines first. An empty split, or the metric of a head that the model lacks, is absent."""
    found = {key: float(total / weight) for key, (total, weight) in sums.items() if weight}
    found["loss"] = (1 - value_weight) * found.get("p_loss", 0) + value_weight * found.get("v_loss", 0)
    splits = sorted(found, key=lambda key: [part.zfill(4) if part.isdigit() else part for part in key.split(".")])
    return {key: found[key] for key in (*HEADLINES, *splits) if key in found}
