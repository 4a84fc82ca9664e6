"""What `eval` scores: `--input`, or a dev set that is named now, or else the very dev set of the model's run."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from common.cli.errors import InputError
from common.cli.flags import warn_of_idle
from common.storage import paths, stored
from tasks.nmt import dev, predict_io
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.data.dataset import Dataset
from tasks.nmt.data.locating import DATA_FILES, DEV_FILES
from tasks.nmt.dev import DevSet

DEV_FLAGS = *DEV_FILES, "dev_set"
ADVICE = "give --input and --reference"


def choose(args: Namespace, ensemble: Sequence[StoredModel]) -> DevSet:
    """The set is encoded with the first model's vocabularies."""
    model = ensemble[0]
    dev_flags = sorted(args.typed.intersection(DEV_FLAGS))
    if args.reference and not args.input:
        raise InputError("--reference needs --input")
    if args.input and dev_flags:
        raise InputError(f"--input and --{dev_flags[0]} both name what to score; give one of them")

    if args.input:
        warn_of_idle(args, [(True, ["dev_size", "data_dir", "train_src", "train_tgt"], "--input is scored")])
        dev_set = _read(args.input, args.reference or [], args, model)
    elif "dev_src" in dev_flags or "dev_data" in dev_flags:
        if bool(args.dev_src) != bool(args.dev_tgt) or (args.dev_src and args.dev_data):
            raise InputError("give both --dev_src and --dev_tgt, or else Neutron's --dev_data")
        references = [args.dev_tgt] if args.dev_tgt else []
        dev_set = _read(args.dev_src or args.dev_data, references, args, model)
    else:
        dev_set = _dev_set_of_run(args, model, ensemble[1:])
    dev.log_forbidden(dev_set, model.vocabularies[1])
    return dev_set


def _read(source: str, references: Sequence[str], args: Namespace, model: StoredModel) -> DevSet:
    predict_io.check_pair_files(source, references, model.vocabularies)
    return dev.read(source, references, model.vocabularies, args.encoding)


def _dev_set_of_run(args: Namespace, model: StoredModel, other_models: Sequence[StoredModel]) -> DevSet:
    """Or another set of the run's data folder, if the flags ask for one."""
    settings = _data_settings(args, model)
    try:
        dataset = Dataset(settings, model.first_format)
        if not dataset.holds_out and _asks_for_another_set(args, settings, model):
            dataset.enforced = True  # no earlier score of this set needs format 1's ways
        else:
            _check_unchanged(dataset, args, model)
        for other in other_models:
            if dataset.holds_out and _split_of(other) != _split_of(model):
                raise InputError(f"{other.path} may have been trained on what {model.path} held out; {ADVICE}")
        return dataset.dev_set(model.vocabularies)
    except InputError as error:
        if "--input" in str(error):  # it has its advice already
            raise
        raise InputError(f"the run's dev set is not to be had ({error}); {ADVICE}") from error


def _data_settings(args: Namespace, model: StoredModel) -> Namespace:
    """The settings by which the run found its data, under those that the user gave."""
    settings = model.settings_under(args)
    if "encoding" not in args.given:
        settings.encoding = model.settings.get("encoding", "utf-8")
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
                digests[name] = dataset.digest(dataset.files[name])
            elif name in DATA_FILES:
                digests[name] = None
    choosing_flags = ["dev_size", "demo_pairs"] if dataset.holds_out else []
    stored.check_own_validation(model, args, choosing_flags, digests)
