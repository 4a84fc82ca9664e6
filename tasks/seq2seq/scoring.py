"""Int2Int's scores of an evaluation set, with its log lines and verbose files."""

import itertools
import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.cli import user_code
from common.cli.errors import InputError
from common.evaluation import Metric
from common.logs import log
from common.storage import files
from tasks.seq2seq import classes, functions
from tasks.seq2seq.encoding import Encoding, Example, Value, flatten
from tasks.seq2seq.int2int.folder import vacated
from tasks.seq2seq.metrics import checker_names
from tasks.seq2seq.task_list import TASK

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
    rows: list[dict[str, Any]]  # for --predictions


def _mean_loss(losses: list[float]) -> float:
    return math.fsum(losses) / len(losses) if losses else math.nan


def _classes_learned(examples: Sequence[Example], right: Sequence[bool]) -> int:
    """How many gcds are learned, whatever the classes are."""
    seen = Counter(tuple(example.target) for example in examples)
    solved = Counter(tuple(example.target) for example in itertools.compress(examples, right))
    return sum(solved[gcd] >= LEARNED_SHARE * count for gcd, count in seen.items())


class Scorer:
    def __init__(self, args: Namespace, encoding: Encoding, first_format: int | None = None) -> None:
        """The records of a run of format 1 have `well_formed` as `correct`, and go on so."""
        self.args = args
        self.encoding = encoding
        self.task = args.task or TASK
        self._classes = classes.Classes(args, encoding)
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
        if args.check_perfect and not (args.task or checker_names(args)) and "check_perfect" in args.given:
            raise InputError("--check_perfect is for a checker's own scores; see --n_eval_metrics")

    def check_classes(self, metrics: Sequence[Metric], files: dict[str, list[Example]]) -> None:
        """Refuse to choose models by a class that an evaluation file does not have."""
        for name, examples in files.items():
            for metric in metrics:
                match = re.fullmatch(rf"{name}_{self.task}_(?:beam_)?acc_({classes.SPELT})", metric.name)
                labels = (self._classes.of(example, self.encoding.answer(example.target)) for example in examples)
                if match and match[1] not in map(classes.spelt, labels):
                    raise InputError(f"{metric.name}: the {name} set has no example of class {match[1]}")

    def try_functions(self, example: Example) -> None:
        """So that a fault in the checker or the classes shows before any training."""
        self._classes.of(example, self.encoding.answer(example.target))
        self._check(example, self.encoding.answer(example.target))

    def score(
        self, name: str, examples: Sequence[Example], outcomes: Sequence[Outcome], verbose_file: Path | None = None
    ) -> SetScores:
        """Of one evaluation set. An example passes a test if any of its hypotheses does."""
        passes: Counter[str] = Counter()
        seen: Counter[str] = Counter()  # by class
        solved: Counter[str] = Counter()
        pairs: Counter[tuple[int, int]] = Counter()
        right = []
        report: list[str] = []
        rows = []
        answers = [self.encoding.answer(example.target) for example in examples]
        for index, (example, answer, outcome) in enumerate(zip(examples, answers, outcomes, strict=True)):
            tests = [self._test(example, answer, hypothesis.ids) for hypothesis in outcome.hypotheses]
            if outcome.perfect:
                passed = {key: float("error" not in key) for key in self._test_names}
                if self.args.check_perfect:
                    passed |= zip(checker_names(self.args), self._check(example, answer)[1:], strict=True)
            else:
                passed = {key: max((test.get(key, 0) for test in tests), default=0) for key in self._test_names}
            passes.update(passed, perfect=outcome.perfect)
            right.append(bool(passed["acc"]))
            label = classes.spelt(self._classes.of(example, answer))
            seen[label] += 1
            solved[label] += right[-1]
            if self.args.export_pred and isinstance(answer, int):
                predicted = self.encoding.answer(outcome.hypotheses[0].ids) if outcome.hypotheses else None
                pairs[self._pair(answer, predicted, right[-1])] += 1
            marks = [bool(test["acc"]) for test in tests]
            if verbose_file:
                report += self._describe(index, example, outcome, marks)
            if self.args.predictions:
                rows.append(self._row(name, example, outcome, marks, label))
        if self._classes.function and len(seen) > classes.MOST_CLASSES:
            raise InputError(f"{self.args.classes}: gives more than the limit of {classes.MOST_CLASSES:,} classes")
        if verbose_file:
            self._write(report, verbose_file)
        baseline = self._baseline(examples, answers)
        self._log(name, seen, solved, pairs, baseline)
        scores = self._summary(outcomes, passes, seen, solved)
        if name == "stratified":
            scores["classes_learned"] = _classes_learned(examples, right)
        scores |= {"n": len(examples), "too_long": sum(outcome is NOT_RUN for outcome in outcomes)}
        scores["baseline"] = baseline
        scores |= {f"count_{label}": seen[label] for label in sorted(seen, key=classes.order)}
        return SetScores({f"{name}_{self.task}_{key}": value for key, value in scores.items()}, right, rows)

    def _summary(
        self, outcomes: Sequence[Outcome], passes: Counter, seen: Counter, solved: Counter
    ) -> dict[str, float]:
        """Losses and percentages, in the order of Int2Int's log."""
        passes["correct"] = passes[self._correct_is]
        scores = {key: 100 * passes[key] / len(outcomes) for key in ["acc", "perfect", "correct", *self._test_names]}
        scores |= {f"acc_{label}": 100 * solved[label] / seen[label] for label in sorted(seen, key=classes.order)}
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

    def _baseline(self, examples: Sequence[Example], answers: Sequence[Value]) -> float:
        """The accuracy of always giving the set's commonest answer."""
        ((commonest, count),) = Counter(tuple(example.target) for example in examples).most_common(1)
        if self._checker:
            pairs = zip(examples, answers, strict=True)
            count = sum(bool(self._test(example, answer, list(commonest))["acc"]) for example, answer in pairs)
        return 100 * count / len(examples)

    def _row(self, name: str, example: Example, outcome: Outcome, marks: list[bool], label: str) -> dict[str, Any]:
        """For `--predictions`. Of a beam it has the best right hypothesis, or else the best."""
        if outcome.perfect:
            prediction, verdict = self._plain(example.target), "right"
        elif outcome is NOT_RUN:
            prediction, verdict = None, "too long"
        else:
            ids = outcome.hypotheses[marks.index(True) if any(marks) else 0].ids
            prediction = self._plain(ids)
            if any(marks):
                verdict = "right"
            elif isinstance(prediction, str):
                verdict = "malformed"
            else:
                verdict = "wrong"
        source = self.encoding.read(example.source, self.encoding.source)
        if self.encoding.source.layout == "other" or source is None:  # integers would lose its separators
            source = " ".join(self.encoding.words(self.encoding.without_task(example.source)))
        row = {"set": name} if self.task == TASK else {"set": name, "task": self.task}
        row |= {"input": source, "answer": self._plain(example.target)}
        return row | {"prediction": prediction, "verdict": verdict, "class": label}

    def _plain(self, ids: list[int]) -> Value | str:
        value = self.encoding.answer(ids)
        return " ".join(["?", *self.encoding.words(ids)]) if value is None else value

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

    def _log(self, name: str, seen: Counter, solved: Counter, pairs: Counter, baseline: float) -> None:
        right = solved.total()
        total = seen.total()
        if self.task != TASK:
            log.info("The %s set of %s:", name, self.task)
        log.info("%d/%d (%s%%) equations were evaluated correctly.", right, total, 100 * right / total)
        log.info("Always giving the commonest answer would score %.2f%%.", baseline)
        lists_unsolved = self.args.beam_eval or self._classes.function
        for label in sorted((label for label in seen if solved[label] or lists_unsolved), key=classes.order):
            log.info("%s: %d / %d (%.2f%%)", label, solved[label], seen[label], 100 * solved[label] / seen[label])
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
