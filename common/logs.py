"""The log and progress bars, both on standard error. Only the first process logs anything short of an error."""

import contextlib
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

log = logging.getLogger("pentatrain")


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
    styles = (each.formatter for each in log.handlers if not isinstance(each.formatter, _Formatter))
    handler.setFormatter(next(styles, _Formatter(datefmt="%Y-%m-%d %H:%M:%S")))
    log.addHandler(handler)


def restyle(formatter: logging.Formatter) -> None:
    """Write lines in another form from now on, also to files that are added later."""
    for handler in log.handlers:
        handler.setFormatter(formatter)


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
