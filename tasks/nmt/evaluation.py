"""What `eval` scores: `--input`, or a dev set that is named now, or else the very dev set of the model's run."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from common.cli.errors import InputError
from common.cli.flags import warn_of_idle
from common.data import cache
from common.storage import paths, stored
from tasks.nmt import dev, inputs, streams
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.data import Data
from tasks.nmt.dev import DevSet

NAMING = *inputs.DEV_FILES, "dev_set"
WAY_ON = "give --input and --reference"


def chosen_set(args: Namespace, ensemble: Sequence[StoredModel]) -> DevSet:
    model = ensemble[0]
    if args.reference and not args.input:
        raise InputError("--reference needs --input")
    if args.input and (rivals := sorted(args.typed.intersection(NAMING))):
        raise InputError(f"--input and --{rivals[0]} both name what to score; give one of them")
    if args.input:
        warn_of_idle(args, [(True, ["dev_size", "data_dir", "train_src", "train_tgt"], "--input is scored")])
        dev_set = _named(args.input, args.reference or [], args, model)
    elif args.typed & {"dev_src", "dev_data"}:
        if bool(args.dev_src) != bool(args.dev_tgt) or (args.dev_src and args.dev_data):
            raise InputError("give both --dev_src and --dev_tgt, or else Neutron's --dev_data")
        dev_set = _named(args.dev_src or args.dev_data, [args.dev_tgt] if args.dev_tgt else [], args, model)
    else:
        dev_set = _of_the_run(args, model, ensemble[1:])
    dev.note_forbidden(dev_set, model.vocabularies[1])
    return dev_set


def _named(source: str, targets: Sequence[str], args: Namespace, model: StoredModel) -> DevSet:
    streams.check_pair_files(source, targets, model.vocabularies)
    return dev.read(source, targets, model.vocabularies, args.encoding)


def _of_the_run(args: Namespace, model: StoredModel, others: Sequence[StoredModel]) -> DevSet:
    settings = model.settings_under(args)
    if "encoding" not in args.given:
        settings.encoding = model.settings.get("encoding", "utf-8")
    if args.data_dir or "dev_set" in args.typed:  # the run's own dev files give way
        vars(settings).update({name: getattr(args, name) for name in inputs.DEV_FILES})
        if not settings.data_dir:
            raise InputError("--dev_set needs --data_dir")
    if paths.has_hidden([getattr(settings, name) for name in ("data_dir", *inputs.DATA_FILES)]):
        raise InputError(f"{model.path}: lies outside its run folder, so its dev set is not to be had; {WAY_ON}")
    try:
        data = Data(settings, model.first_format)
        if data.holds_out or not _names_another(args, settings, model):
            _check_unchanged(data, args, model)
        else:
            data.enforced = True
        for other in others:
            if data.holds_out and _split(other) != _split(model):
                raise InputError(f"{other.path} may have been trained on what {model.path} held out; {WAY_ON}")
        return data.dev(model.vocabularies)
    except InputError as error:
        if "--input" in str(error):
            raise
        raise InputError(f"the run's dev set is not to be had ({error}); {WAY_ON}") from error


def _split(model: StoredModel) -> list:
    """What decides which pairs a run held out."""
    return [model.settings.get("dev_size"), *map(model.digests.get, inputs.DATA_FILES)]


def _names_another(args: Namespace, settings: Namespace, model: StoredModel) -> bool:
    finding = args.given.intersection((*NAMING, "data_dir", "src_lang", "tgt_lang") if settings.data_dir else NAMING)
    changed = (paths.hidden(getattr(settings, name)) != paths.hidden(model.settings.get(name)) for name in finding)
    return "dev_set" in args.typed or any(changed)


def _check_unchanged(data: Data, args: Namespace, model: StoredModel) -> None:
    warn_of_idle(args, [(not data.holds_out, ["dev_size"], "there is a dev set")])
    digests: dict[str, str | None] = {}
    if model.digests:  # an average made in format 1 has none
        digests = dict.fromkeys(name for name in data.dev_inputs if name in inputs.DATA_FILES)
    for name in digests.keys() & data.files.keys():
        digests[name] = cache.digest(data.files[name], Path(data.args.cache_dir))
    choosing = ["dev_size", "demo_pairs"] if data.holds_out else []
    stored.check_own_validation(model, args, choosing, digests)
