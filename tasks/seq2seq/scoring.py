"""Int2Int's scores of an evaluation set, with its log lines and verbose files."""

import difflib
import json
import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import InputError
from common.logs import log
from common.storage import files
from common.storage.metrics import Metric
from tasks.seq2seq import data, int2int_folder, user_code
from tasks.seq2seq.encoding import Encoding, Example, Value, flatten, spell

TASK = "arithmetic"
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
# The flags on which scores depend, beside the evaluation files.
SCORED_BY = (
    "eval_size", "stratified_size", "checker", "max_class", "class_by_length", "export_pred", "max_output_len",
    "beam_eval", "beam_size", "beam_length_penalty", "beam_early_stopping", "operation", "minint", "maxint", "modulus",
    "dim1", "dim2", "max_len", "max_outcome", "input_columns", "output_columns",
)  # fmt: skip


def validation_keys(args: Namespace, stored: dict[str, Any] | None) -> list[str]:
    """For `Run.check`: those flags, and the evaluation files of this launch and of the stored run."""
    stored_files = [name for name in (stored or {}).get("data", ()) if name.startswith("eval_data")]
    return [*SCORED_BY, *stored_files, *(f"eval_data ({name})" for name in data.eval_files(args))]


def metric_of(key: str) -> Metric:
    """Losses and a checker's kinds of error should fall, and all else rise."""
    return Metric(key, higher_is_better=not key.endswith("xe_loss") and "_acc_error" not in key)


def keys_of(args: Namespace) -> list[str]:
    """The keys that an evaluation will give, but for those of classes."""
    accuracies = ["acc", "acc_d1", "acc_d2", "acc_d3"]
    names = [
        "xe_loss",
        "perfect",
        "correct",
        "well_formed",
        *accuracies,
        *(f"beam_{name}" for name in accuracies if args.beam_eval),
    ]
    names += [f"acc_eval{n + 1}" for n in range(args.n_eval_metrics)]
    names += [f"acc_error{n + 1}" for n in range(args.n_error_metrics)]
    names += ["sequence_xe_loss"] * (args.architecture == "decoder_only")
    learned = [f"stratified_{TASK}_classes_learned"] * bool(args.stratified_size)
    return [f"{each}_{TASK}_{name}" for each in data.set_names(args) for name in names] + learned


def parse_metric(text: str, args: Namespace, flag: str) -> Metric:
    """A key. Int2Int's underscore before it, for lower is better, is needed only for a checker's own scores."""
    key, known = text.strip().removeprefix("_"), keys_of(args)
    if key not in known and re.sub(r"(?<=_acc)_(\d+-)?-?\d+$", "", key) not in known:
        near = difflib.get_close_matches(key.replace(f"_{TASK}", "").replace("_", f"_{TASK}_", 1), known, 1, 0)
        hint = "it needs --beam_eval" if "beam_" in key and not args.beam_eval else f"did you mean {near[0]}?"
        raise InputError(f"--{flag}: this run has no metric {key!r}; {hint}")
    metric = metric_of(key)
    if key == text.strip() or not metric.higher_is_better:
        return metric
    if "_acc_eval" not in key:
        raise InputError(f"--{flag} _{key}: would take the worst model for the best; leave out the underscore")
    return Metric(key, higher_is_better=False)


def log_line(scores: dict[str, float]) -> str:
    """Int2Int's keys with its values. It reads as JSON and as a Python literal, neither of which has a NaN."""
    ours = "_n", "_too_long", "_well_formed"
    line = {key: value for key, value in scores.items() if key != "n" and not key.endswith(ours)}
    line |= {key: scores[key.removesuffix("correct") + "acc"] for key in line if key.endswith("_correct")}
    return "__log__:" + re.sub(r"NaN|Infinity", "1e999", json.dumps(line))


def _mean_loss(losses: list[float]) -> float:
    return math.fsum(losses) / len(losses) if losses else math.nan


class Scorer:
    def __init__(self, args: Namespace, encoding: Encoding, first_format: int | None = None) -> None:
        """The records of a run of format 1 have `well_formed` as `correct`, and go on so."""
        self.args, self.encoding, self._checker = args, encoding, None
        self._correct_is = "well_formed" if first_format == 1 else "acc"
        if args.checker and "checker" not in args.given:
            raise InputError(
                f"this model's answers are judged by the checker {args.checker}, which is run only if you give it as "
                "--checker. With --checker none, only the exact answers count"
            )
        if args.checker:
            if not user_code.file_of(args.checker):
                raise InputError(f"--checker {args.checker}: name a function in a file, as my_ops.py:check")
            self._checker = user_code.load(args, "checker")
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
    ) -> dict[str, float]:
        args = self.args
        sums: Counter[str] = Counter()
        seen: Counter[tuple[int, int]] = Counter()
        solved: Counter[tuple[int, int]] = Counter()
        pairs: Counter[tuple[int, int]] = Counter()
        report: list[str] = []
        for index, (example, outcome) in enumerate(zip(examples, outcomes, strict=True)):
            answer = self.encoding.answer(example.target)
            values = [self.encoding.answer(each.ids) for each in outcome.hypotheses]
            tests = [self._test(example, answer, each.ids, value) for each, value in zip(outcome.hypotheses, values)]  # noqa: B905
            passed = {key: max((each.get(key, 0) for each in tests), default=0) for key in self._test_names}
            if outcome.perfect:
                passed = {key: int("error" not in key) for key in passed}
            sums.update(passed, perfect=outcome.perfect)
            label = self._class_of(example, answer)
            seen[label] += 1
            solved[label] += int(passed["acc"])
            if args.export_pred and isinstance(answer, int):
                pairs[self._pair(answer, values[0] if values else None, bool(passed["acc"]))] += 1
            if verbose_file:
                report += self._describe(index, example, outcome, [bool(each["acc"]) for each in tests])
        if verbose_file:
            self._write(report, verbose_file)
        self._log(name, seen, solved, pairs)

        sums["correct"] = sums[self._correct_is]
        keys = ["acc", "perfect", "correct", *self._test_names]
        scores = {key: 100 * sums[key] / len(examples) for key in keys}
        ran = [outcome for outcome in outcomes if outcome is not NOT_RUN]
        scores |= {f"acc_{_spell_class(label)}": 100 * solved[label] / seen[label] for label in sorted(seen)}
        if args.beam_eval:  # the two releases name them differently
            scores = {re.sub(r"^acc(?!_e)", "beam_acc", key): value for key, value in scores.items()} | scores
        scores = {"xe_loss": _mean_loss([outcome.loss for outcome in ran])} | scores
        if args.architecture == "decoder_only":
            scores["sequence_xe_loss"] = _mean_loss([outcome.sequence_loss for outcome in ran])
        if name == "stratified":
            by_gcd = [Counter[int](), Counter[int]()]
            for label in seen:
                by_gcd[0][label[1]] += solved[label]
                by_gcd[1][label[1]] += seen[label]
            scores["classes_learned"] = sum(by_gcd[0][gcd] >= LEARNED_SHARE * count for gcd, count in by_gcd[1].items())
        scores |= {"n": len(examples), "too_long": len(examples) - len(ran)}
        return {f"{name}_{TASK}_{key}": value for key, value in scores.items()}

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
        own = [f"acc_eval{n + 1}" for n in range(self.args.n_eval_metrics)]
        own += [f"acc_error{n + 1}" for n in range(self.args.n_error_metrics)]
        return ["acc", "well_formed", "acc_d1", "acc_d2", "acc_d3", *own]

    def _test(self, example: Example, answer: Value, ids: list[int], value: Value | None) -> dict[str, float]:
        right, *own = self._check(example, value) if value is not None else [False]
        right = bool(right) or ids == example.target
        near = [right, right]
        if self.args.operation == "fraction_determinant" and value is not None:
            near = [right or abs(value - answer) < tolerance for tolerance in DETERMINANT_TOLERANCES]
        results = right, right or value is not None, *near, value is not None and flatten(value)[0] > 0, *own
        return dict(zip(self._test_names, results, strict=False))

    def _check(self, example: Example, value: Value) -> list[float]:
        if not self._checker:
            return [False]
        inputs, answer = self.encoding.read(example.source, self.encoding.source), self.encoding.answer(example.target)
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
        args, first = self.args, 0 if answer is None else flatten(answer)[0]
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
        files.write_text(int2int_folder.vacated(path), "".join(f"{line}\n" for line in report))
        log.info("Writing evaluation results in %s ...", path)
        if self.args.eval_verbose_print:
            log.info("%s", "\n".join(report))

    def _log(self, name: str, seen: Counter, solved: Counter, pairs: Counter) -> None:
        right, total = solved.total(), seen.total()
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
                of_class = sum(each for pair, each in pairs.items() if pair[0] == true)
                log.info("%d-%d: %d (%f%%)", true, given, count, 100 * count / of_class)


def _spell_class(label: tuple[int, int]) -> str:
    return f"{label[0]}-{label[1]}" if label[0] else spell(label[1])
