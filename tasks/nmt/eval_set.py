"""What `eval` scores: each `--input`, or dev sets that are named now, or else the very dev sets of the model's run."""

import copy
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.cli import config
from common.cli.errors import InputError
from common.cli.flags import warn_of_idle
from common.storage import paths, stored
from tasks.nmt import dev, predict_io, tags
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.data import locating
from tasks.nmt.data.dataset import Dataset
from tasks.nmt.data.locating import DATA_FILES, DEV_FILES
from tasks.nmt.dev import DevSet

DEV_FLAGS = *DEV_FILES, "dev_set"
ADVICE = "give --input and --reference"


def choose(args: Namespace, ensemble: Sequence[StoredModel]) -> list[DevSet]:
    """The sets are encoded with the first model's vocabularies."""
    model = ensemble[0]
    settings = model.settings_under(args)
    dev_flags = sorted(args.typed.intersection(DEV_FLAGS))
    if args.reference and not args.input:
        raise InputError("--reference needs --input")
    if args.input and dev_flags:
        raise InputError(f"--input and --{dev_flags[0]} both name what to score; give one of them")
    if args.tag and not args.input:
        raise InputError("--tag needs --input; a dev set has --dev_tags")

    if args.input:
        warn_of_idle(args, [(True, "dev_size dev_tags data_dir train_src train_tgt", "--input is scored")])
        dev_sets = []
        for source, references, tag in inputs(settings):
            files = predict_io.pair_files(source, references, model.vocabularies, settings, tag)
            dev_sets.append(dev.read(files, model.vocabularies, tag))
    elif "dev_src" in dev_flags or "dev_data" in dev_flags:
        dev_sets = _named_dev_sets(args, settings, model)
    else:
        dev_sets = _dev_sets_of_run(args, model, ensemble[1:])
    for dev_set in dev_sets:
        dev.log_forbidden(dev_set, model.vocabularies[1])
    return dev.named(dev_sets)


def inputs(args: Namespace) -> list[tuple[str, list[str], str | None]]:
    """Each set's source, references and tag. With several tags, one source is translated under each."""
    count = max(len(args.input), len(args.tag or ()))
    sources = tags.for_each(args.input, count, "input", "tags")
    return list(zip(sources, predict_io.references_by_input(args, count), tags.of_inputs(args, count), strict=True))


def each_alone(args: Namespace) -> list[Namespace]:
    """For `test`, which keeps each set's scores under a name of its own: a command line for each."""
    if args.translations:
        raise InputError("test keeps its translations with the scores, in RUN/test/; --translations is for eval")
    count = max(len(args.input or ()), len(args.tag or ()))
    if count < 2 or not args.input:
        return [args]
    if args.test_name:
        raise InputError("--test_name names one set; test them one at a time")
    sources = tags.for_each(args.input, count, "input", "tags")
    references = predict_io.references_by_input(args, count)
    set_tags = tags.for_each(args.tag or [None], count, "tag", "inputs")
    paths = [[source, (of_source or [source])[0]] for source, of_source in zip(sources, references, strict=True)]
    commands = []
    for index, name in enumerate(dev.distinct_names(paths, set_tags)):
        stem = Path(sources[index]).name.split(".")[0]
        alone = copy.copy(args)
        alone.input = [sources[index]]
        alone.reference = references[index] or None
        alone.tag = args.tag and [set_tags[index]]
        alone.test_name = (name if name.startswith(stem) else f"{stem}-{name}").replace("+", "-")
        commands.append(alone)
    return commands


def _named_dev_sets(args: Namespace, settings: Namespace, model: StoredModel) -> list[DevSet]:
    if (args.dev_tgt and not args.dev_src) or (args.dev_src and args.dev_data):
        raise InputError("give both --dev_src and --dev_tgt, or else Neutron's --dev_data")
    settings.dev_tags = args.dev_tags
    dev_sets = []
    for files, tag in locating.dev_sets(settings, locating.paths_of(args, DEV_FILES), settings.corpus_tags or [None]):
        source, *references = (file.path for file in files)
        predict_io.pair_files(source, references, model.vocabularies, settings, tag)  # for its checks
        dev_sets.append(dev.read(files, model.vocabularies, tag))
    return dev_sets


def _dev_sets_of_run(args: Namespace, model: StoredModel, other_models: Sequence[StoredModel]) -> list[DevSet]:
    """Or another set of the run's data folder, if the flags ask for one."""
    settings = _data_settings(args, model)
    try:
        dataset = Dataset(settings, first_format=model.first_format)
        if not dataset.holds_out and _asks_for_another_set(args, settings, model):
            dataset.enforced = True  # no earlier score of this set needs format 1's ways
        else:
            _check_unchanged(dataset, args, model)
        for other in other_models:
            if dataset.holds_out and _split_of(other) != _split_of(model):
                raise InputError(f"{other.path} may have been trained on what {model.path} held out; {ADVICE}")
        return dataset.dev_sets(model.vocabularies)
    except InputError as error:
        if "--input" in str(error):  # it has its advice already
            raise
        raise InputError(f"the run's dev set is not to be had ({error}); {ADVICE}") from error


def _data_settings(args: Namespace, model: StoredModel) -> Namespace:
    """The settings by which the run found its data, under those that the user gave."""
    settings = model.settings_under(args)
    config.inherit(settings, model.settings, ["encoding", "columns"])
    if args.data_dir or "dev_set" in args.typed:  # the run's own dev files give way
        for name in DEV_FILES:
            setattr(settings, name, getattr(args, name))
        if not settings.data_dir:
            raise InputError("--dev_set needs --data_dir")
    if paths.has_hidden([getattr(settings, name) for name in ("data_dir", *DATA_FILES)]):
        raise InputError(f"{model.path}: lies outside its run folder, so its dev set is not to be had; {ADVICE}")
    return settings


def _split_of(model: StoredModel) -> list[Any]:
    """What decides which pairs a run held out."""
    return [model.settings.get("dev_size"), *map(model.digests.get, DATA_FILES)]


def _asks_for_another_set(args: Namespace, settings: Namespace, model: StoredModel) -> bool:
    if "dev_set" in args.typed:
        return True
    locating_flags = set(DEV_FLAGS)
    if settings.data_dir:
        locating_flags |= {"data_dir", "src_lang", "tgt_lang"}
    for name in locating_flags & args.given:
        if paths.hidden(getattr(settings, name)) != paths.hidden(model.settings.get(name)):
            return True
    return False


def _check_unchanged(dataset: Dataset, args: Namespace, model: StoredModel) -> None:
    """Refuse if the files or flags would now give another dev set than the run had."""
    warn_of_idle(args, [(not dataset.holds_out, ["dev_size"], "there is a dev set")])
    digests: dict[str, str | None] = {}
    if model.digests:  # an average made in format 1 has none
        for name in dataset.dev_inputs:
            if name in dataset.files:
                digests[name] = dataset.digest(name)
            elif name in DATA_FILES:
                digests[name] = None
    choosing_flags = ["dev_size", "demo_pairs"] if dataset.holds_out else []
    stored.check_own_validation(model, args, choosing_flags, digests)
