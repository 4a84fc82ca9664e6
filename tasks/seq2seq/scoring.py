"""Int2Int's scores of an evaluation set, with its log lines and verbose files."""

import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common.cli import user_code
from common.cli.errors import InputError
from common.evaluation import Metric
from common.logs import log
from common.storage import files
from tasks.seq2seq import functions
from tasks.seq2seq.encoding import Encoding, Example, Value, flatten, spell
from tasks.seq2seq.int2int.folder import vacated
from tasks.seq2seq.metrics import TASK, checker_names

DETERMINANT_TOLERANCES = 10**6, 10**4  # of acc_d1 and acc_d2
LEARNED_SHARE = 0.9
FEWEST_LISTED_PAIRS = 10


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float


class Outcome(NamedTuple):
    loss: float  # summed over the answer
    sequence_loss: float  # summed over all that is predicted: for decoder_only, the input too
    perfect: bool
    hypotheses: list[Hypothesis]  # best first; none if nothing was generated


NOT_RUN = Outcome(math.nan, math.nan, False, [])  # of an example that the model cannot hold


class SetScores(NamedTuple):
    metrics: dict[str, float]
    right: list[bool]  # for each example


def _mean_loss(losses: list[float]) -> float:
    return math.fsum(losses) / len(losses) if losses else math.nan


def _classes_learned(seen: Counter, solved: Counter) -> int:
    """How many gcds are learned, whatever the size of their operands."""
    seen_by_gcd: Counter[int] = Counter()
    solved_by_gcd: Counter[int] = Counter()
    for size, gcd in seen:
        seen_by_gcd[gcd] += seen[size, gcd]
        solved_by_gcd[gcd] += solved[size, gcd]
    return sum(solved_by_gcd[gcd] >= LEARNED_SHARE * count for gcd, count in seen_by_gcd.items())


class Scorer:
    def __init__(self, args: Namespace, encoding: Encoding, first_format: int | None = None) -> None:
        """The records of a run of format 1 have `well_formed` as `correct`, and go on so."""
        self.args = args
        self.encoding = encoding
        self._checker = None
        self._correct_is = "well_formed" if first_format == 1 else "acc"
        if args.checker and "checker" not in args.given:
            raise InputError(
                f"this model's answers are judged by the checker {args.checker}, which is run only if you give it as "
                "--checker. With --checker none, only the exact answers count"
            )
        if args.checker:
            if not user_code.file_of(args.checker):
                raise InputError(f"--checker {args.checker}: name a function in a file, as my_ops.py:check")
            self._checker = functions.load(args, "checker")
        elif any(getattr(args, name) for name in args.given & {"n_eval_metrics", "n_error_metrics"}):
            raise InputError("--n_eval_metrics and --n_error_metrics count the scores of a --checker")
        else:
            args.n_eval_metrics = args.n_error_metrics = 0

    def check_classes(self, metrics: Sequence[Metric], files: dict[str, list[Example]]) -> None:
        """Refuse to choose models by a class that an evaluation file does not have."""
        for name, examples in files.items():
            for metric in metrics:
                match = re.fullmatch(rf"{name}_{TASK}_(?:beam_)?acc_([-\d]+)", metric.name)
                labels = (self._class_of(example, self.encoding.answer(example.target)) for example in examples)
                if match and match[1] not in map(_spell_class, labels):
                    raise InputError(f"{metric.name}: the {name} set has no example of class {match[1]}")

    def try_checker(self, example: Example) -> None:
        """So that a fault in it shows before any training."""
        self._check(example, self.encoding.answer(example.target))

    def score(
        self, name: str, examples: Sequence[Example], outcomes: Sequence[Outcome], verbose_file: Path | None = None
    ) -> SetScores:
        """Of one evaluation set. An example passes a test if any of its hypotheses does."""
        passes: Counter[str] = Counter()
        seen: Counter[tuple[int, int]] = Counter()  # by class
        solved: Counter[tuple[int, int]] = Counter()
        pairs: Counter[tuple[int, int]] = Counter()
        right = []
        report: list[str] = []
        for index, (example, outcome) in enumerate(zip(examples, outcomes, strict=True)):
            answer = self.encoding.answer(example.target)
            tests = [self._test(example, answer, hypothesis.ids) for hypothesis in outcome.hypotheses]
            if outcome.perfect:
                passed = {key: float("error" not in key) for key in self._test_names}
            else:
                passed = {key: max((test.get(key, 0) for test in tests), default=0) for key in self._test_names}
            passes.update(passed, perfect=outcome.perfect)
            right.append(bool(passed["acc"]))
            label = self._class_of(example, answer)
            seen[label] += 1
            solved[label] += right[-1]
            if self.args.export_pred and isinstance(answer, int):
                predicted = self.encoding.answer(outcome.hypotheses[0].ids) if outcome.hypotheses else None
                pairs[self._pair(answer, predicted, right[-1])] += 1
            if verbose_file:
                report += self._describe(index, example, outcome, [bool(test["acc"]) for test in tests])
        if verbose_file:
            self._write(report, verbose_file)
        self._log(name, seen, solved, pairs)
        scores = self._summary(outcomes, passes, seen, solved)
        if name == "stratified":
            scores["classes_learned"] = _classes_learned(seen, solved)
        scores |= {"n": len(examples), "too_long": sum(outcome is NOT_RUN for outcome in outcomes)}
        return SetScores({f"{name}_{TASK}_{key}": value for key, value in scores.items()}, right)

    def _summary(
        self, outcomes: Sequence[Outcome], passes: Counter, seen: Counter, solved: Counter
    ) -> dict[str, float]:
        """Losses and percentages, in the order of Int2Int's log."""
        passes["correct"] = passes[self._correct_is]
        scores = {key: 100 * passes[key] / len(outcomes) for key in ["acc", "perfect", "correct", *self._test_names]}
        scores |= {f"acc_{_spell_class(label)}": 100 * solved[label] / seen[label] for label in sorted(seen)}
        if self.args.beam_eval:  # the two releases name them differently
            scores = {re.sub(r"^acc(?!_e)", "beam_acc", key): value for key, value in scores.items()} | scores
        ran = [outcome for outcome in outcomes if outcome is not NOT_RUN]
        scores = {"xe_loss": _mean_loss([outcome.loss for outcome in ran])} | scores
        if self.args.architecture == "decoder_only":
            scores["sequence_xe_loss"] = _mean_loss([outcome.sequence_loss for outcome in ran])
        return scores

    def _pair(self, answer: int, predicted: Value | None, right: bool) -> tuple[int, int]:
        """The true and the predicted class. They are the same only if the answer is right."""
        top = self.args.max_class
        true_class = min(answer, top)
        if right:
            return true_class, true_class
        predicted_class = min(predicted, top) if isinstance(predicted, int) else top
        return true_class, top + 1 if predicted_class == true_class else predicted_class

    @property
    def _test_names(self) -> list[str]:
        return ["acc", "well_formed", "acc_d1", "acc_d2", "acc_d3", *checker_names(self.args)]

    def _test(self, example: Example, answer: Value, ids: list[int]) -> dict[str, float]:
        """What one hypothesis scores in each of `_test_names`."""
        value = self.encoding.answer(ids)
        if value is None:
            return dict.fromkeys(["acc", "well_formed", "acc_d1", "acc_d2"], ids == example.target)
        accepted, *checker_scores = self._check(example, value)
        right = bool(accepted) or ids == example.target
        near = [right, right]
        if self.args.operation == "fraction_determinant":
            near = [right or abs(value - answer) < tolerance for tolerance in DETERMINANT_TOLERANCES]
        is_positive = flatten(value)[0] > 0
        return dict(zip(self._test_names, [right, True, *near, is_positive, *checker_scores], strict=False))

    def _check(self, example: Example, value: Value) -> list[float]:
        if not self._checker:
            return [False]
        inputs = self.encoding.read(example.source, self.encoding.source)
        answer = self.encoding.answer(example.target)
        result = self._checker(inputs, answer, value)
        wanted = self.args.n_eval_metrics, self.args.n_error_metrics
        try:
            right, evals, errors = result if isinstance(result, tuple | list) else (result, (), ())
            if (len(evals), len(errors)) == wanted and right in (True, False):
                return [bool(right), *map(float, evals), *map(float, errors)]
        except (TypeError, ValueError):
            pass
        form = "(right, [{} eval scores], [{} error scores])".format(*wanted) if any(wanted) else "true or false"
        raise InputError(f"{self.args.checker}: must return {form}; see --n_eval_metrics and --n_error_metrics")

    def _class_of(self, example: Example, answer: Value | None) -> tuple[int, int]:
        """(power of ten of the larger operand, or 0; class)."""
        args = self.args
        first = 0 if answer is None else flatten(answer)[0]
        if args.operation in ("gcd", "modular_add", "modular_mul"):
            operands = self.encoding.read(example.source, self.encoding.source) if args.class_by_length else None
            return len(spell(max(map(abs, flatten(operands or 0))))) - 1, min(first, args.max_class)
        if args.export_pred and isinstance(answer, int):
            return 0, min(answer, args.max_class)
        if args.operation.startswith("fraction_") and args.operation != "fraction_compare":
            return 0, 0
        return 0, first % args.max_class

    def _describe(self, index: int, example: Example, outcome: Outcome, marks: list[bool]) -> Iterator[str]:
        source, target = map(self.encoding.words, example)
        if outcome is NOT_RUN:
            yield from [f"Equation {index} (0/0)", f"src={''.join(source)}", f"tgt={target}", ""]
            return
        yield f"Equation {index} ({sum(marks) if marks else 1}/{len(marks) or 1})"
        yield f"src={''.join(source)}"
        yield f"tgt={target if marks else ''.join(target)}"
        for mark, (ids, score) in zip(marks, outcome.hypotheses, strict=True):
            yield f"{mark:d} {f'{score:.3e} ' if self.args.beam_eval else ''}{self.encoding.words(ids)}"
        yield from [""] if marks else [f"1 {''.join(target)}", ""]

    def _write(self, report: list[str], path: Path) -> None:
        files.write_text(vacated(path), "".join(f"{line}\n" for line in report))
        log.info("Writing evaluation results in %s ...", path)
        if self.args.eval_verbose_print:
            log.info("%s", "\n".join(report))

    def _log(self, name: str, seen: Counter, solved: Counter, pairs: Counter) -> None:
        right = solved.total()
        total = seen.total()
        log.info("%d/%d (%s%%) equations were evaluated correctly.", right, total, 100 * right / total)
        for label in sorted(label for label in seen if solved[label] or self.args.beam_eval):
            share = 100 * solved[label] / seen[label]
            log.info("%s: %d / %d (%.2f%%)", _spell_class(label), solved[label], seen[label], share)
        if self.args.export_pred:
            top = self.args.max_class
            log.info(
                "Below, %d is any larger or malformed answer too, and %d a wrong one of the right class", top, top + 1
            )
            log.info("%s predicted pairs", name)
        for (true, given), count in sorted(pairs.items()):
            if count >= FEWEST_LISTED_PAIRS:
                of_class = sum(times for pair, times in pairs.items() if pair[0] == true)
                log.info("%d-%d: %d (%f%%)", true, given, count, 100 * count / of_class)


def _spell_class(label: tuple[int, int]) -> str:
    return f"{label[0]}-{label[1]}" if label[0] else spell(label[1])
