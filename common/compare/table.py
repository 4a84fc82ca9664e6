"""The table of a comparison: each metric's mean and sample standard deviation over a row's runs."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from common.compare.runs import Result, Row
from common.data import tables

FORMATS = "text", "csv", "markdown", "latex"
DIGITS = 4  # of a column's largest mean
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


class Column(NamedTuple):
    key: str
    test: str | None = None  # the test set's name; None is validation

    def scores(self, runs: Sequence[Result]) -> list[float]:
        """Of those runs that have one."""
        metrics = [run.tests.get(self.test, {}).get("metrics", {}) if self.test else run.best for run in runs]
        values = [run_metrics.get(self.key) for run_metrics in metrics]
        return [value for value in values if isinstance(value, int | float) and math.isfinite(value)]

    def title(self) -> str:
        if self.test is None:
            return self.key if self.key == "step" else f"dev {self.key}"
        return f"test {self.key}" if self.test == "test" else f"test ({self.test}) {self.key}"


def columns(results: Sequence[Result], keys: Sequence[str], keys_are_chosen: bool) -> list[Column]:
    """Validation, the step that it chose, then each test set: by default, with the metrics that have a paired test."""
    wanted = [Column(key) for key in [*keys, "step"]]
    for result in results:
        for name, test in result.tests.items():
            wanted += [Column(key, name) for key in (keys if keys_are_chosen else tested_keys(test))]
    return [column for column in dict.fromkeys(wanted) if column.scores(results)]


def tested_keys(test: dict) -> list[str]:
    return ["bleu", "chrf", *test["ratios"]] if test["sacrebleu"] else list(test["ratios"])


def cells(rows: Sequence[Row], metrics: Sequence[Column], exact: bool) -> list[list[str]]:
    """The header, then a list for each row. If `exact`, each metric has two unrounded columns."""
    table = [["row", "first_run", "runs", *rows[0].settings]]
    for number, row in enumerate(rows, 1):
        table.append([str(number), str(row.runs[0].folder), str(len(row.runs)), *row.settings.values()])
    for column in metrics:
        name = f"test/{column.test}/{column.key}" if column.test else column.key
        table[0] += [name, f"{name}_std"] if exact else [column.title()]
        scores_by_row = [column.scores(row.runs) for row in rows]
        places = (
            0 if column.key == "step" else decimals([statistics.fmean(scores) for scores in scores_by_row if scores])
        )
        for line, row, scores in zip(table[1:], rows, scores_by_row, strict=True):
            numbers = [statistics.fmean(scores)] if scores else []
            if len(scores) > 1:
                numbers.append(statistics.stdev(scores))
            if exact:
                line += [*map(str, numbers), "", ""][:2]
                continue
            text = " ± ".join(f"{number:.{places}f}" for number in numbers) or "-"
            line.append(f"{text} (of {len(scores)})" if 0 < len(scores) < len(row.runs) else text)
    return table


def decimals(values: Sequence[float]) -> int:
    """The same for a whole column, so that its digits line up."""
    largest = max(map(abs, values), default=0)
    return max(0, DIGITS - 1 - math.floor(math.log10(largest))) if largest else 0


def as_lines(table: list[list[str]], form: str, numeric_from: int) -> list[str]:
    """Columns from `numeric_from` on are set to the right."""
    if form == "csv":
        return [tables.as_line(row) for row in table]
    table = [[_escaped(cell, form) for cell in row] for row in table]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    aligners = [str.ljust if index < numeric_from else str.rjust for index in range(len(widths))]
    header, *body = (
        [align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)] for row in table
    )
    if form == "text":
        return ["  ".join(row).rstrip() for row in (header, *body)]
    if form == "markdown":
        rule = ["-" * (width - 1) + ("-" if index < numeric_from else ":") for index, width in enumerate(widths)]
        return [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
    layout = "l" * numeric_from + "r" * (len(widths) - numeric_from)
    title, *lines = (" & ".join(row) + r" \\" for row in (header, *body))
    return [rf"\begin{{tabular}}{{{layout}}}", r"\hline", title, r"\hline", *lines, r"\hline", r"\end{tabular}"]


def _escaped(text: str, form: str) -> str:
    """Names of folders and values of flags stay text."""
    text = " ".join(text.splitlines())
    if form == "markdown":
        return re.sub(r"[\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return "".join(LATEX.get(letter, letter) for letter in text) if form == "latex" else text
