"""The lines of Int2Int's log, which its users' notebooks parse."""

import json
import logging
import math
import re
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

import torch

from common import logs
from common.distributed import World
from common.logs import log

OUR_OWN_KEY = re.compile(r"(^n|_n|_too_long|_well_formed|_baseline|_count_(is_\w+|[-\d]+))$")


class LogFormat(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._began = time.time()

    def format(self, record: logging.LogRecord) -> str:
        elapsed = timedelta(seconds=round(record.created - self._began))
        prefix = f"{record.levelname} - {self.formatTime(record, '%m/%d/%y %H:%M:%S')} - {elapsed} - "
        return prefix + super().format(record).replace("\n", "\n" + " " * len(prefix))


def restyle() -> None:
    """Write lines in Int2Int's form from now on, also to files that are added later."""
    formatter = LogFormat()
    for handler in log.handlers:
        handler.setFormatter(formatter)


def log_other_ranks(folder: Path, world: World) -> None:
    if not world.is_main and folder.is_dir():
        for handler in log.handlers:
            handler.setLevel(logging.ERROR)
        log.setLevel(logging.INFO)
        logs.to_file(folder / f"train.log-{world.rank}")


def log_memory(device: torch.device) -> None:
    allocated = reserved = 0
    if device.type == "cuda":
        allocated = torch.cuda.memory_allocated(device)
        reserved = torch.cuda.memory_reserved(device)
    log.info("Memory allocated: %5.2fMB, reserved: %.2fMB", allocated / 2**20, reserved / 2**20)


def log_epoch_start(epoch: int) -> None:
    log.info("============ Starting epoch %d ... ============", epoch)


def log_epoch_end(epoch: int) -> None:
    log.info("============ End of epoch %d ============", epoch)


def log_progress(batches: int, report: Mapping[str, float], words_per_example: float) -> None:
    speed = report["examples_per_second"]
    line = "%7d - %7.2f equations/s - %8.2f words/s - ARITHMETIC: %7.4f - LR: %.4e"
    log.info(line, batches, speed, speed * words_per_example, report.get("train_loss", math.nan), report["lr"])


def scores_line(scores: Mapping[str, float]) -> str:
    """Int2Int's keys with its values. It reads as JSON and as a Python literal, neither of which has a NaN."""
    line = {key: value for key, value in scores.items() if not OUR_OWN_KEY.search(key)}
    line |= {
        key: scores[key.removesuffix("correct") + "acc"]
        for key in line
        if key.endswith("_correct") and "_is_" not in key
    }
    return "__log__:" + re.sub(r"NaN|Infinity", "1e999", json.dumps(line))


def log_if_missing(line: str, folder: Path) -> None:
    """A `__log__:` line is written after its epoch is saved, so a crash can lose it, but not double it."""
    with (folder / "train.log").open(encoding="utf-8", errors="replace") as file:
        is_logged = any(logged.rstrip().endswith(line) for logged in file)
    if not is_logged:
        log.info("%s", line)
