"""Defaults that follow the data: limits of length, warm-ups and the length of a run."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from common.cli.errors import InputError
from common.storage.stored import Checkpoint

WARMUP_SHARE = 0.1  # of the planned updates, at most


def settle(args: Namespace, saved: Checkpoint | None, name: str, from_data: Callable[[], Any]) -> None:
    """Fill in a setting that is None. A run settles it once, and keeps it when it resumes from `saved`."""
    if getattr(args, name) is None:
        kept = saved.settings.get(name) if saved else None
        setattr(args, name, from_data() if kept is None else kept)


def length_limit(lengths: Counter[int], at_least: int = 1) -> int:
    """The greatest length that is no outlier: one over 3 times the 95th percentile, and over twice the 99th."""
    if not lengths.total():
        return at_least
    ordered = np.array(sorted(lengths))
    counts_up_to = np.cumsum([lengths[length] for length in ordered])
    p95, p99 = ordered[counts_up_to.searchsorted(np.floor(np.array([0.95, 0.99]) * lengths.total()))]
    return max(at_least, int(ordered[ordered <= max(3 * p95, 2 * p99)].max()))


def warmup(usual: int, planned_updates: int) -> int:
    """The usual warm-up, unless the run is too short for it.

    Plan by epochs, never by `max_steps`: a short trial is the start of the whole run, and can be continued into it.
    """
    return min(usual, int(WARMUP_SHARE * planned_updates))


def check_warmup(flag: str, warmup_updates: int, planned_updates: int, longer: str) -> None:
    """Refuse a run that would end before its rate peaks. `longer` is the flag that lengthens it."""
    if 0 < planned_updates < warmup_updates:
        raise InputError(
            f"{flag}: the warm-up takes {warmup_updates:,} updates, but this data gives only {planned_updates:,} in "
            f"the whole run. Lower {flag} or raise {longer}; for a short trial, use --max_steps"
        )
