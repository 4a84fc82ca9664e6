"""What the loop counts: the epoch, losses and speed between progress lines, bests, and epochs without a gain."""

import math
import time
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError
from common.logs import log
from common.run import Run
from tasks.seq2seq import scoring
from tasks.seq2seq.scoring import Metric


class Tally:
    """Sums stay on the device until a line is due. Updates that were skipped as not finite are left out."""

    def __init__(self, args: Namespace, device: torch.device) -> None:
        self.args = args
        listed = [text for text in (args.validation_metrics or "").split(",") if text.strip()]
        self.metrics = [scoring.parse_metric(text, args, "validation_metrics") for text in listed]
        self.headline = self.metrics[0] if self.metrics else Metric(f"valid_{scoring.TASK}_acc", True)
        self.criterion: Metric | None = None
        self._criterion_text, _, allowed = str(args.stopping_criterion or "").rpartition(",")
        if args.stopping_criterion:
            if not (self._criterion_text and allowed.strip().isdecimal()):
                raise InputError(f"--stopping_criterion {args.stopping_criterion}: expected <metric>,<epochs>")
            self.criterion = scoring.parse_metric(self._criterion_text, args, "stopping_criterion")
            self.allowed_epochs = int(allowed)
        self.epoch = self.epoch_began = self.validated_step = self.epochs_without_gain = 0
        self.last_line = ""  # the `__log__:` line of the last whole epoch
        self._best: float | None = None
        self._sums = torch.zeros(3, dtype=torch.float64, device=device)  # loss, gradient norm, updates
        self._announced = -1
        self._examples = self._words = 0
        self.timed_from = time.perf_counter()

    def announce_epoch(self) -> None:
        if self._announced != self.epoch:
            self._announced = self.epoch
            log.info("============ Starting epoch %d ... ============", self.epoch)

    def add(self, loss: Tensor, norm: Tensor, words: int) -> None:
        self._sums += torch.stack([loss, norm, torch.ones_like(loss)]).where(norm.isfinite(), 0.0)
        self._examples += self.args.batch_size * self.args.accumulate_gradients
        self._words += words

    def report_due(self, step: int) -> bool:
        """`report_loss_every` counts batches, of which an update may hold several."""
        batches = self.args.accumulate_gradients
        return step * batches % self.args.report_loss_every < batches

    def report(self, step: int, lr: float) -> dict[str, float]:
        """Log the progress line, and return the means since the last one."""
        losses, norms, updates = self._sums.tolist()
        loss, norm = (losses / updates, norms / updates) if updates else (math.nan, math.nan)
        seconds = time.perf_counter() - self.timed_from
        rates = self._examples / seconds, self._words / seconds
        line = "%7d - %7.2f equations/s - %8.2f words/s - ARITHMETIC: %7.4f - LR: %.4e"
        log.info(line, step * self.args.accumulate_gradients, *rates, loss, lr)
        self._sums.zero_()
        self._examples, self._words, self.timed_from = 0, 0, time.perf_counter()
        return {"epoch": self.epoch, "train_loss": loss, "grad_norm": norm, "lr": lr, "examples_per_second": rates[0]}

    def keep_bests(self, run: Run, scores: dict[str, float]) -> None:
        for key, higher_is_better in self.metrics:
            if key not in scores:
                log.warning("Metric %s not found in scores: the set has no example of that class", key)
            elif run.improves(key, scores[key], higher_is_better):
                log.info("New best score for %s: %.6f", key, scores[key])
                run.keep(f"best-{key}")
        key, higher_is_better = self.headline
        value = scores.get(key, math.nan) * (1 if higher_is_better else -1)
        tie_break = 1e-9 * scores[f"valid_{scoring.TASK}_xe_loss"]
        if run.improves(f"best.pth by {'' if higher_is_better else '_'}{key}", value - tie_break, True):
            run.keep("best")

    def end_epoch(self, step: int, scores: dict[str, float]) -> None:
        self.last_line = scoring.log_line({"epoch": self.epoch} | scores)
        self.epoch, self.epoch_began = self.epoch + 1, step
        if not self.criterion:
            return
        value, sign = scores.get(self.criterion.key, math.nan), 1 if self.criterion.higher_is_better else -1
        if math.isfinite(value) and (self._best is None or sign * value > sign * self._best):
            self._best, self.epochs_without_gain = value, 0
            log.info("New best validation score: %f", value)
        else:
            log.info("Not a better validation score (%d / %d).", self.epochs_without_gain, self.allowed_epochs)
            self.epochs_without_gain += 1

    @property
    def out_of_patience(self) -> bool:
        return self.criterion is not None and self.epochs_without_gain > self.allowed_epochs

    def state_dict(self) -> dict[str, Any]:
        marks = {"epoch": self.epoch, "epoch_began": self.epoch_began, "validated_step": self.validated_step}
        patience = [self._criterion_text, self._best, self.epochs_without_gain]
        return marks | {"patience": patience, "sums": self._sums, "last_line": self.last_line}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Int2Int's checkpoints have only `epoch`, `epoch_began` and `patience`."""
        self.epoch, self.epoch_began = state["epoch"], state["epoch_began"]
        self.validated_step, self.last_line = state.get("validated_step", self.epoch_began), state.get("last_line", "")
        self._sums.copy_(state.get("sums", self._sums))
        if state["patience"][0] == self._criterion_text:  # another criterion starts afresh
            _, self._best, self.epochs_without_gain = state["patience"]
