"""The names of the scores, which way each is up, and those that choose models and stop a run."""

import difflib
import re
from argparse import Namespace

from common.cli.errors import InputError
from common.evaluation import Metric
from common.storage.stored import Checkpoint
from tasks.seq2seq import classes, data, mixture, task_list
from tasks.seq2seq.task_list import TASK

ACCURACIES = "acc", "acc_d1", "acc_d2", "acc_d3"
MEANS_OVER_TASKS = "xe_loss", "acc"
VALID_LOSS = f"valid_{TASK}_xe_loss"


def scored_inputs(args: Namespace, saved: Checkpoint | None) -> list[str]:
    """For `Run.check`: the evaluation files of this launch and of the stored run."""
    stored_files = [name for name in saved.content["data"] if name.startswith("eval_data")] if saved else []
    return [*stored_files, *mixture.eval_digests(args)]


def metric_of(key: str) -> Metric:
    """Losses and a checker's kinds of error should fall, and all else rise."""
    return Metric(key, higher_is_better=not key.endswith("xe_loss") and "_acc_error" not in key)


def checker_names(args: Namespace) -> list[str]:
    """Of the further scores that a checker returns."""
    scores = [f"acc_eval{index + 1}" for index in range(args.n_eval_metrics)]
    errors = [f"acc_error{index + 1}" for index in range(args.n_error_metrics)]
    return scores + errors


def keys_of(args: Namespace) -> list[str]:
    """The keys that an evaluation will give, but for those of classes."""
    tasks = task_list.settings_of_tasks(args)
    keys = [key for name, task_args in tasks.items() for key in _keys_of_task(name, task_args)]
    return keys if TASK in tasks else [*keys, *(f"valid_{TASK}_{name}" for name in MEANS_OVER_TASKS)]


def _keys_of_task(task: str, args: Namespace) -> list[str]:
    names = ["xe_loss", "perfect", "correct", "well_formed", *ACCURACIES, *checker_names(args)]
    if args.beam_eval:
        names += [f"beam_{name}" for name in ACCURACIES]
    if args.architecture == "decoder_only":
        names.append("sequence_xe_loss")
    keys = [f"{set_name}_{task}_{name}" for set_name in data.set_names(args) for name in names]
    if args.stratified_size:
        keys.append(f"stratified_{task}_classes_learned")
    return keys


def parse_metric(text: str, args: Namespace, flag: str) -> Metric:
    """A key. Int2Int's underscore before it, for lower is better, is needed only for a checker's own scores."""
    key = text.strip().removeprefix("_")
    known = keys_of(args)
    without_class = re.sub(rf"(?<=_acc)_({classes.SPELT})$", "", key)
    if key not in known and without_class not in known:
        with_task = key.replace(f"_{TASK}", "").replace("_", f"_{TASK}_", 1)
        (nearest,) = difflib.get_close_matches(with_task, known, n=1, cutoff=0)
        hint = "it needs --beam_eval" if "beam_" in key and not args.beam_eval else f"did you mean {nearest}?"
        raise InputError(f"--{flag}: this run has no metric {key!r}; {hint}")
    metric = metric_of(key)
    if key == text.strip() or not metric.higher_is_better:
        return metric
    if "_acc_eval" not in key:
        raise InputError(f"--{flag} _{key}: would take the worst model for the best; leave out the underscore")
    return Metric(key, higher_is_better=False)


class Selection:
    """What `--validation_metrics` and `--stopping_criterion` ask for."""

    def __init__(self, args: Namespace) -> None:
        listed = [text for text in (args.validation_metrics or "").split(",") if text.strip()]
        self.kept = [parse_metric(text, args, "validation_metrics") for text in listed]  # each has a best-<key>.pth
        self.headline = self.kept[0] if self.kept else metric_of(f"valid_{TASK}_acc")  # it chooses best.pth
        self.criterion: Metric | None = None
        self.allowed_epochs = 0  # without a gain in the criterion
        self.criterion_text, _, allowed = str(args.stopping_criterion or "").rpartition(",")
        if args.stopping_criterion:
            if not (self.criterion_text and allowed.strip().isdecimal()):
                raise InputError(f"--stopping_criterion {args.stopping_criterion}: expected <metric>,<epochs>")
            self.criterion = parse_metric(self.criterion_text, args, "stopping_criterion")
            self.allowed_epochs = int(allowed)

    @property
    def all_metrics(self) -> list[Metric]:
        return [*self.kept, self.criterion] if self.criterion else self.kept

    @property
    def choosing_best(self) -> Metric:
        """Under this name a run notes the headline's gain, with the loss to break ties."""
        sign = "" if self.headline.higher_is_better else "_"
        return Metric(f"best.pth by {sign}{self.headline.name}", higher_is_better=True)
