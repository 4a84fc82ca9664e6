"""Stored models, ours or Int2Int's, and the settings that they bring."""

import functools
import itertools
import math
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common.cli import config, flags
from common.cli.errors import InputError
from common.cli.roles import Role
from common.data.lines import read_lines
from common.logs import log
from common.storage import paths, stored
from common.storage.stored import Checkpoint
from tasks.seq2seq import data, metrics, optimizer_spec, task_list
from tasks.seq2seq.encoding import Encoding
from tasks.seq2seq.int2int import checkpoint as int2int

# What a reload takes beside the flags whose role is INHERITED.
OPERANDS = "minint", "maxint", "modulus", "dim1", "dim2", "max_len", "max_output_len", "max_class"
OF_A_RUN_THAT_GOES_ON = "optimizer", "seed", "max_len", "max_output_len", "eval_size"
# If the user changes one of the first flags, the model's values of the second were for something else.
OUTDATED_BY = {
    ("operation", "data_types"): ("operation", "data_types", "input_layout", "output_layout"),
    ("tasks",): ("task_types",),
    ("eval_data",): ("eval_size",),
    ("minint", "maxint", "dim1", "dim2"): ("max_len",),
}


def first_format(checkpoint: Checkpoint) -> int | None:
    """That of the run's first launch; None for a model of Int2Int's."""
    return checkpoint.content.get("first_format")


def read(name: str | Path | None, parser: flags.Parser, script: str) -> Checkpoint:
    """A checkpoint, or the best one of a run folder."""
    path = int2int.best_in(Path(name)) if name and Path(name).is_dir() else name
    return with_model(stored.read(path, script, "seq2seq", functools.partial(int2int.convert, parser=parser)))


def with_model(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.weights:
        raise InputError(f"{checkpoint.path}: belongs to an export of data, and holds no model")
    return checkpoint


def check_vocabulary(checkpoint: Checkpoint, encoding: Encoding) -> None:
    vocabulary = checkpoint.content["vocabulary"]
    if vocabulary != encoding.tokens:
        settings = ", ".join(f"{name} {checkpoint.settings[name]}" for name in ("operation", "base", "data_types"))
        odd_token = min(set(vocabulary) ^ set(encoding.tokens))
        raise InputError(
            f"{checkpoint.path}: has a vocabulary of {len(vocabulary)} tokens ({settings}), but these flags give one "
            f"of {len(encoding)} (base {encoding.base}, {encoding.source}:{encoding.target}); "
            f"only one has {odd_token!r}"
        )


def patience_of(criterion: str, best: float | None, epochs_without_gain: int) -> dict[str, Any]:
    """The fields of the training state, from the best value of the metric that `--stopping_criterion` names."""
    is_falling = criterion.strip().startswith("_") or not metrics.metric_of(criterion.strip()).higher_is_better
    sign = -1 if is_falling else 1
    gain = -math.inf if best is None else sign * best
    return {"criterion": criterion, "patience": {"best": gain, "epochs_without_gain": epochs_without_gain}}


def migrate(saved: Checkpoint | None) -> None:
    """Formats 1 and 2 kept the epoch and patience in the tally, and an export had neither tally nor gradients."""
    if not saved or saved.content["format_version"] >= 3:
        return
    state = saved.content["state"]
    if "exporter" in state:
        state["tally"] = {"validated_step": saved.content["step"]}
        state["gradients"] = {"optimizers": [], "scaler": {}, "skips": None}
    else:
        state |= {name: state["tally"][name] for name in ("epoch", "epoch_began", "last_line")}
        state |= patience_of(*state["tally"]["patience"])


def differ(args: Namespace, checkpoint: Checkpoint, names: Collection[str]) -> bool:
    return any(paths.hidden(getattr(args, name)) != paths.hidden(checkpoint.settings.get(name)) for name in names)


def _outdated(args: Namespace, checkpoint: Checkpoint) -> set[str]:
    changed = [causes for causes in OUTDATED_BY if differ(args, checkpoint, args.given.intersection(causes))]
    return {name for causes in changed for name in OUTDATED_BY[causes]}


def take_settings(args: Namespace, checkpoint: Checkpoint) -> None:
    """For using the model: its own settings, under those that the user gave."""
    vars(args).update(vars(stored.settings_for(checkpoint, args, not_restored=_outdated(args, checkpoint))))


def inherit_for_reload(args: Namespace, checkpoint: Checkpoint, whole: bool) -> list[str]:
    """Take settings from the model that training starts from, `whole` or only its weights. Returns their names.

    A launch line that names its problem keeps its defaults; one that does not takes more from the model.
    """
    names_problem = args.given & {"operation", "data_types", "train_data", "tasks"}
    if whole and not names_problem:
        wanted = [*config.settings_of(args, Role.RESTORED)]
        wanted.remove("cache_dir")
    else:
        wanted = [*config.settings_of(args, Role.INHERITED)]
        wanted += OF_A_RUN_THAT_GOES_ON if whole else ()
        wanted += () if names_problem else OPERANDS
        if args.train_data and _has_tokens(args):  # it has a layout of its own
            wanted = [name for name in wanted if name not in ("input_layout", "output_layout")]
    not_taken = args.given | _outdated(args, checkpoint)
    taken = [name for name in wanted if name in checkpoint.settings and name not in not_taken]

    before = dict(vars(args))
    config.inherit(args, checkpoint.settings, taken)
    if whole:
        args.optimizer = optimizer_spec.keep_warmup(args.optimizer, checkpoint.settings["optimizer"])
    changed = [f"{name} {getattr(args, name)}" for name in taken if getattr(args, name) != before[name]]
    log.info("Reloading %s%s", checkpoint.path, f", with its {', '.join(changed)}" if changed else "")
    return taken


def _has_tokens(args: Namespace) -> bool:
    return any("\t" in line for line in itertools.islice(read_lines(args.train_data, args.encoding), 20))


def check_own_data(args: Namespace, checkpoint: Checkpoint) -> None:
    """For a model that is scored on its run's own sets: refuse if the files that give them are gone or changed."""
    for task_args in task_list.settings_of_tasks(args).values():
        _check_own_files(task_args, checkpoint)
    if "encoding" not in args.given:
        args.encoding = checkpoint.settings.get("encoding", "utf-8")


def _check_own_files(args: Namespace, checkpoint: Checkpoint) -> None:
    names = list(data.eval_files(args).values())
    generates = not names or args.stratified_size
    avoided_train_data = args.train_data and "train_data" not in args.given and (first_format(checkpoint) or 0) > 1
    needs_train_data = generates and avoided_train_data
    if needs_train_data:
        names.append(args.train_data)
    for name in names:
        if not Path(name).is_file():
            raise InputError(
                f"{checkpoint.path}: its run's file {name} is not here; name the data to score with --input"
            )
    if first_format(checkpoint):
        digests = data.eval_digests(args)
        if needs_train_data:
            digests |= data.digests_of({"train_data": args.train_data}, args)
        stored.check_own_validation(checkpoint, args, (), digests)
