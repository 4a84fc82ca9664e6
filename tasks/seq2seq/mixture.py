"""The data of all of a run's tasks together, and the stream of its updates."""

import copy
import itertools
import os
from argparse import Namespace
from collections.abc import Generator as Stream
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from common.batches import keyed_rng, shard
from common.cli import signals, user_code
from common.cli.errors import InputError
from common.distributed import World
from tasks.seq2seq import data, task_list
from tasks.seq2seq.encoding import Example
from tasks.seq2seq.operations import BUILT_IN
from tasks.seq2seq.problem import Generator

GPU_WORKERS = 4


def own_code(args: Namespace) -> set[Path]:
    tasks = task_list.settings_of_tasks(args).values()
    return {path for task_args in tasks for path in data.own_code(task_args).values()}


def digests(args: Namespace) -> dict[str, str | None]:
    tasks = task_list.settings_of_tasks(args).values()
    return {name: digest for task_args in tasks for name, digest in data.digests(task_args).items()}


def eval_digests(args: Namespace) -> dict[str, str | None]:
    tasks = task_list.settings_of_tasks(args).values()
    return {name: digest for task_args in tasks for name, digest in data.eval_digests(task_args).items()}


def _check_flags(args: Namespace) -> None:
    names_operation = data.is_chosen(args, "operation") and args.operation != "data"
    for is_wrong, message in [
        (names_operation, "--tasks names all the problems; leave out --operation"),
        (args.train_data, "--tasks names all the problems; put the file of --train_data among them"),
        (args.data_types, "with --tasks, give the types as --task_types NAME=IN:OUT"),
        (args.export_data, "--export_data writes one problem; name it as --operation"),
        (args.batch_load, "--tasks draws at random, and --batch_load reads in order"),
        (args.epoch_size is None, "--tasks needs a number as --epoch_size"),
    ]:
        if is_wrong:
            raise InputError(message)
    for name, task_args in task_list.settings_of_tasks(args).items():
        if task_args.train_data and not task_args.eval_data:
            raise InputError(f"the task {name} is a file, and needs one to be scored on: --eval_data {name}=valid.csv")


def _settle_types(args: Namespace) -> None:
    """Of all tasks, since they share one vocabulary."""
    all_tasks = copy.copy(args)
    all_tasks.task = None
    types = {}
    for name, task_args in task_list.settings_of_tasks(all_tasks).items():
        if user_code.file_of(task_args.operation) and not task_args.data_types:
            Generator(task_args, "--task_types")  # which infers them
        types[name] = BUILT_IN[name][1] if task_args.operation in BUILT_IN else task_args.data_types or "any:any"
        if task_args.data_types not in (None, types[name]):
            raise InputError(f"--task_types: {name} has the types {types[name]}; leave it out")
    args.task_types = ",".join(f"{name}={text}" for name, text in types.items())


class Mixture:
    """`tasks` has each one's `Data`, whose arguments these are. `settled` is what a checkpoint has of them."""

    def __init__(
        self,
        args: Namespace,
        training: bool = True,
        stored_format: int | None = None,
        settled: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self.args = args
        self._shares = None
        if task_list.has_tasks(args):
            if training:
                _check_flags(args)
            _settle_types(args)
            weights = np.array([entry.weight for entry in task_list.entries(args.tasks)])
            self._shares = weights / weights.sum()
        elif args.task_types:
            raise InputError("--task_types is for --tasks; one problem has --data_types")
        settings = task_list.settings_of_tasks(args, settled)
        self.tasks = {name: data.Data(task_args, training, stored_format) for name, task_args in settings.items()}
        self.first = next(iter(self.tasks.values()))
        self.encoding = self.first.encoding  # all have the same tokens

    def prepare(self, world: World) -> None:
        for task in self.tasks.values():
            task.prepare(world)

    def output_limit(self, world: World) -> int:
        return max(task.output_limit(world) for task in self.tasks.values())

    @property
    def updates_per_epoch(self) -> int:
        return self.first.updates_per_epoch

    def metadata(self) -> dict[str, Any]:
        """For every .pth."""
        if self._shares is None:
            return {"vocabulary": self.encoding.tokens, "n_inputs": self.first.n_inputs}
        settled = {}
        for name, task in self.tasks.items():
            settled[name] = {flag: getattr(task.args, flag) for flag in task_list.SETTLED}
            if task.args.n_inputs is None:
                settled[name]["n_inputs"] = task.n_inputs
        return {"vocabulary": self.encoding.tokens, "tasks": settled}

    def update(self, step: int, world: World) -> list[Example]:
        """One process's shard of the update that follows `step`. Each example's task is drawn by the weights."""
        if self._shares is None:
            return self.first.update(step, world)
        count = self.args.batch_size * self.args.accumulate_gradients
        task_of = keyed_rng(self.args.seed, "tasks", step).choice(len(self._shares), count, p=self._shares)
        slots = shard(range(count), world.rank, world.size)
        examples = []
        for number, task in enumerate(self.tasks.values()):
            examples += task.examples(step, [slot for slot in slots if task_of[slot] == number])
        return examples

    def updates(self, first_step: int, world: World) -> Stream[list[Example], None, None]:
        """`update` for each step in turn, generated ahead by workers if there are any. Close it to end them."""
        workers = self.args.num_workers
        if workers is None:  # on a CPU they would take their time from the model
            workers = 0 if world.device.type == "cpu" else min(GPU_WORKERS, os.cpu_count() or 1)
        reads_files = any(task.args.train_data for task in self.tasks.values())
        if reads_files or not workers or not hasattr(os, "fork"):
            yield from (self.update(step, world) for step in itertools.count(first_step))
            return
        loader = DataLoader(
            _Updates(self, world),
            batch_size=None,
            sampler=itertools.count(first_step),
            num_workers=min(workers, os.cpu_count() or 1),
            collate_fn=_unchanged,
            worker_init_fn=signals.ignore,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # else it takes its seed from the stream of the first update's dropout
        )
        for result in loader:
            if isinstance(result, Exception):
                raise result
            yield result


class _Updates(Dataset):
    def __init__(self, mixture: Mixture, world: World) -> None:
        self.mixture = mixture
        self.world = world

    def __getitem__(self, step: int) -> list[Example] | Exception:
        try:
            return self.mixture.update(step, self.world)
        except ValueError as error:  # the loader would wrap its message in a traceback
            return error


def _unchanged(result: Any) -> Any:
    return result
