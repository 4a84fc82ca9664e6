"""The entries of `--tasks`, and the settings of each. A run without that flag has one task, Int2Int's `arithmetic`."""

import copy
import difflib
import math
import os
import re
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import InputError
from tasks.seq2seq.operations import BUILT_IN

TASK = "arithmetic"
MOST_TASKS = 1000
NAMED_FLAGS = "eval_data", "checker", "classes"  # each is given as NAME=VALUE,NAME=VALUE
# What a task's data settles. A checkpoint has them for each task.
SETTLED = "input_layout", "output_layout", "input_columns", "output_columns", "n_inputs", "train_share"
FOR_GCD = {
    "outcome_distribution": "natural",
    "later_outcome_distribution": None,
    "outcome_max_prime": None,
    "stratified_size": 0,
}
FOR_GENERATED = {"train_size": None, "train_share": None}


class Entry(NamedTuple):
    name: str
    weight: float
    operation: str  # `data` for a file
    train_data: str | None


def has_tasks(args: Namespace) -> bool:
    return args.tasks not in (None, TASK)


def entries(text: str) -> list[Entry]:
    """Of `gcd=2,my_ops.py:collatz,curves.csv`."""
    listed = [_entry(part.strip()) for part in text.split(",") if part.strip()]
    names = [entry.name for entry in listed]
    if not 0 < len(names) <= MOST_TASKS:
        raise InputError(f"--tasks takes from 1 to {MOST_TASKS:,} tasks, between commas")
    for name in names:
        if name == TASK or names.count(name) > 1:
            raise InputError(f"--tasks: the name {name} is taken; rename that function or file")
    return listed


def _entry(part: str) -> Entry:
    source, weight = part, 1.0
    if match := re.fullmatch(r"(.+?)\s*=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", part):
        source, weight = match[1], float(match[2])
    if not 0 < weight < math.inf:
        raise InputError(f"--tasks {part}: a weight is a number above 0")
    known = [name for name, (function, _) in BUILT_IN.items() if function]
    if source.lower() in known:
        return Entry(source.lower(), weight, source.lower(), None)
    if ".py:" in source.lower():
        return Entry(source.rpartition(":")[2], weight, source, None)
    if re.fullmatch(r"\w+", source) and not os.path.isfile(source):
        near = difflib.get_close_matches(source.lower(), known, n=1)
        hint = f"did you mean {near[0]}?" if near else f"the operations are {', '.join(known)}"
        raise InputError(f"--tasks: {source} is no operation, file or my_ops.py:function; {hint}")
    return Entry(re.sub(r"\W", "_", Path(source).name.split(".")[0]) or "data", weight, "data", source)


def paths_in(text: str) -> list[str]:
    """The files that a value of --tasks names."""
    listed = entries(text) if text != TASK else []
    return list(filter(None, (entry.train_data or entry.operation.rpartition(":")[0] for entry in listed)))


def named_values(text: str) -> dict[str, str]:
    """Of NAME=VALUE,NAME=VALUE, in which a value may hold commas. One without a name has the empty one."""
    pairs = (re.fullmatch(r"\s*(?:(\w+)\s*=)?(.*)", part, re.DOTALL) for part in re.split(r",(?=\s*\w+\s*=)", text))
    return {pair[1] or "": pair[2].strip() for pair in pairs if pair}


def or_by_task(paths_in_value: Callable[[str], list[str]]) -> Callable[[str], list[str]]:
    """For a flag's `reads`: the paths in its value, whether or not that names tasks."""

    def paths(text: str) -> list[str]:
        return [path for value in dict.fromkeys([text, *named_values(text).values()]) for path in paths_in_value(value)]

    return paths


def by_task(args: Namespace, flag: str, names: Collection[str]) -> dict[str, str]:
    text = getattr(args, flag)
    values = named_values(text) if text else {}
    if not values.keys() <= {*names}:
        raise InputError(f"--{flag} {text}: give it for each task as NAME=VALUE; the tasks are {', '.join(names)}")
    return values


def settings_of_tasks(args: Namespace, settled: Mapping[str, Mapping[str, Any]] | None = None) -> dict[str, Namespace]:
    """By name; only those of `--task`, if that is given. `settled` is what a checkpoint has of them."""
    if not has_tasks(args):
        if args.task not in (None, TASK):
            raise InputError(f"--task {args.task}: this model was trained on one problem, without --tasks")
        return {TASK: args}
    listed = entries(args.tasks)
    names = [entry.name for entry in listed]
    if args.task not in (None, *names):
        raise InputError(f"--task {args.task}: the tasks are {', '.join(names)}")
    named = {flag: by_task(args, flag, names) for flag in (*NAMED_FLAGS, "task_types")}
    settings = {}
    for entry in (entry for entry in listed if args.task in (None, entry.name)):
        own = {flag: value for flag, value in (settled or {}).get(entry.name, {}).items() if flag not in args.typed}
        own |= {flag: named[flag].get(entry.name) for flag in NAMED_FLAGS}
        own |= {"operation": entry.operation, "train_data": entry.train_data}
        own |= {"task": entry.name, "data_types": named["task_types"].get(entry.name)}
        if entry.name != "gcd" and "gcd" in names:
            own |= FOR_GCD
            own["switch_after"] = args.later_operand_distribution and args.switch_after
        if entry.train_data:
            own |= FOR_GENERATED
        if not own["checker"] and named["checker"]:
            own |= {"n_eval_metrics": 0, "n_error_metrics": 0}
        settings[entry.name] = _with(args, own)
    return settings


def _with(args: Namespace, own: dict[str, Any]) -> Namespace:
    task_args = copy.copy(args)
    vars(task_args).update(own)
    # A user's code runs only if the user names it, and not because a stored model does.
    task_args.given = args.given | {"operation"} if "tasks" in args.given else args.given - {"operation"}
    return task_args


def the_one(args: Namespace, settled: Mapping[str, Mapping[str, Any]] | None, purpose: str) -> Namespace:
    """The settings of the task that a command is about."""
    settings = settings_of_tasks(args, settled)
    if len(settings) > 1:
        raise InputError(f"{purpose} needs --task, as this model has several: {', '.join(settings)}")
    (task_args,) = settings.values()
    return task_args
