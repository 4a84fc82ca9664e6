"""What the loop counts beyond the common tally, and Int2Int's log lines: the epoch, bests and patience."""

import math
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from common import stream
from common.cli.errors import InputError
from common.distributed import World
from common.logs import log
from common.run import Run
from common.storage.metrics import Metric
from tasks.seq2seq import scoring


class Tally(stream.Tally):
    def __init__(self, args: Namespace, world: World) -> None:
        super().__init__(world, "words")
        self.args = args
        listed = [text for text in (args.validation_metrics or "").split(",") if text.strip()]
        self.metrics = [scoring.parse_metric(text, args, "validation_metrics") for text in listed]
        self.headline = self.metrics[0] if self.metrics else scoring.metric_of(f"valid_{scoring.TASK}_acc")
        self.criterion: Metric | None = None
        self._criterion_text, _, allowed = str(args.stopping_criterion or "").rpartition(",")
        if args.stopping_criterion:
            if not (self._criterion_text and allowed.strip().isdecimal()):
                raise InputError(f"--stopping_criterion {args.stopping_criterion}: expected <metric>,<epochs>")
            self.criterion = scoring.parse_metric(self._criterion_text, args, "stopping_criterion")
            self.allowed_epochs = int(allowed)
        self.epoch = self.epoch_began = self.epochs_without_gain = 0
        self.last_line = ""  # the `__log__:` line of the last whole epoch
        self._best: float | None = None
        self._announced, self._examples, self._words = -1, 0, 0

    def announce_epoch(self) -> None:
        if self._announced != self.epoch:
            self._announced = self.epoch
            log.info("============ Starting epoch %d ... ============", self.epoch)

    def add(self, values: Mapping[str, stream.Value], norm: Tensor, items: int) -> None:
        """`items` are words."""
        super().add(values, norm, items)
        self._examples += self.args.batch_size * self.args.accumulate_gradients
        self._words += items

    def report_due(self, step: int) -> bool:
        """`report_loss_every` counts batches, of which an update may hold several."""
        batches = self.args.accumulate_gradients
        return step * batches % self.args.report_loss_every < batches

    def progress_line(self, step: int, lr: float) -> dict[str, float]:
        """Log the progress line, and return the means since the last one."""
        means = self.report()
        words = means.pop("words_per_second")
        examples, self._examples, self._words = words * self._examples / self._words, 0, 0
        line = "%7d - %7.2f equations/s - %8.2f words/s - ARITHMETIC: %7.4f - LR: %.4e"
        log.info(line, step * self.args.accumulate_gradients, examples, words, means.get("train_loss", math.nan), lr)
        return {"epoch": self.epoch} | means | {"lr": lr, "examples_per_second": examples}

    def keep_bests(self, run: Run, scores: dict[str, float]) -> None:
        for metric in self.metrics:
            if metric.name not in scores:
                log.warning("Metric %s not found in scores: the set has no example of that class", metric.name)
            elif run.improves(metric, scores[metric.name]):
                log.info("New best score for %s: %.6f", metric.name, scores[metric.name])
                run.keep(f"best-{metric.name}")
        headline = self.headline
        tie_break = 1e-9 * scores[f"valid_{scoring.TASK}_xe_loss"]
        gain = Metric(f"best.pth by {'' if headline.higher_is_better else '_'}{headline.name}", higher_is_better=True)
        if run.improves(gain, headline.gain(scores.get(headline.name, math.nan)) - tie_break):
            run.keep("best")

    def start_anew(self) -> None:
        """Earlier scores were of another validation."""
        self._best, self.epochs_without_gain, self.validated_step = None, 0, -1

    def end_epoch(self, step: int, scores: dict[str, float]) -> None:
        self.last_line = scoring.log_line({"epoch": self.epoch} | scores)
        self.epoch, self.epoch_began = self.epoch + 1, step
        if not self.criterion:
            return
        value, gain = scores.get(self.criterion.name, math.nan), self.criterion.gain
        if math.isfinite(value) and (self._best is None or gain(value) > gain(self._best)):
            self._best, self.epochs_without_gain = value, 0
            log.info("New best validation score: %f", value)
        else:
            log.info("Not a better validation score (%d / %d).", self.epochs_without_gain, self.allowed_epochs)
            self.epochs_without_gain += 1

    @property
    def out_of_patience(self) -> bool:
        return self.criterion is not None and self.epochs_without_gain > self.allowed_epochs

    def state_dict(self) -> dict[str, Any]:
        marks = {"epoch": self.epoch, "epoch_began": self.epoch_began, "last_line": self.last_line}
        return super().state_dict() | marks | {"patience": [self._criterion_text, self._best, self.epochs_without_gain]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Int2Int's checkpoints have only `epoch`, `epoch_began` and `patience`."""
        super().load_state_dict({"sums": {}, "validated_step": state["epoch_began"]} | state)
        self.epoch, self.epoch_began, self.last_line = state["epoch"], state["epoch_began"], state.get("last_line", "")
        if state["patience"][0] == self._criterion_text:  # another criterion starts afresh
            _, self._best, self.epochs_without_gain = state["patience"]
