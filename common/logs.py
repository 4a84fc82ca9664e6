"""The log and progress bars, on standard error, and running means. Only the first process logs short of an error."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

log = logging.getLogger("pentatrain")
Value = Tensor | float | tuple[Tensor | float, Tensor | float]  # a mean, or a sum and its count


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, self.datefmt)} {level}{super().format(record)}"


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not stop a run from saving
            tqdm.write(self.format(record), file=sys.stderr)


def to_stderr(main_process: bool = True) -> None:
    handler = _AboveBars()
    handler.setFormatter(_Formatter(datefmt="%H:%M:%S"))
    for old in log.handlers:
        old.close()
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO if main_process else logging.ERROR)


def to_file(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    styles = (old.formatter for old in log.handlers if not isinstance(old.formatter, _Formatter))  # a script's own
    handler.setFormatter(next(styles, _Formatter(datefmt="%Y-%m-%d %H:%M:%S")))
    log.addHandler(handler)


def progress(items: Iterable[Any] | None, title: str, unit: str, **options: Any) -> tqdm:
    """A bar on a terminal, and nothing in a cron or SLURM log."""
    shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    return tqdm(items, desc=title, unit=f" {unit}", disable=not shown, leave=False, delay=1, **options)


def describe(values: dict[str, Any]) -> str:
    """`name value  name value`, with floats cut to what a reader needs."""
    return "  ".join(f"{name} {_short(value)}" for name, value in values.items())


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


class Tally:
    """Running means, summed on the device until a record is due, and the speed in `unit`s a second."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.sums: dict[str, Tensor] = {}  # name -> (sum, count)
        self._timed_items = 0
        self._timed_from = time.perf_counter()

    def add(self, values: Mapping[str, Value], grad_norm: Tensor, items: int) -> None:
        """Note an update's global values and items. One that was skipped, as its norm is not finite, is left out."""
        applied = grad_norm.isfinite()
        zero = torch.zeros_like(grad_norm)
        for name, value in values.items():
            total, count = value if isinstance(value, tuple) else (value, 1)
            pair = torch.stack([zero + total, zero + count]).detach().double().where(applied, 0.0)
            self.sums[name] = self.sums[name].to(pair.device) + pair if name in self.sums else pair
        self._timed_items += items

    def means(self) -> dict[str, float]:
        pairs = {name: pair.tolist() for name, pair in self.sums.items()}
        return {name: total / count for name, (total, count) in pairs.items() if count}

    def report(self) -> dict[str, float]:
        """The means and the speed since the last report."""
        means = self.means()
        speed = self._timed_items / (time.perf_counter() - self._timed_from)
        self.sums = {}
        self._timed_items = 0
        self._timed_from = time.perf_counter()
        return means | {f"{self.unit}_per_second": speed}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The block's time does not count in the speed."""
        began = time.perf_counter()
        yield
        self._timed_from += time.perf_counter() - began

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums = dict(state["sums"])
