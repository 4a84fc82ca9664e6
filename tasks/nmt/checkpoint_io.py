"""Stored models, ours or Neutron's, as weights with their settings and vocabularies."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common import checks
from common.cli import config
from common.cli.errors import InputError
from common.logs import log
from common.storage import checkpoints, files, paths, stored
from common.storage.stored import Checkpoint
from tasks.nmt import vocabulary_io
from tasks.nmt.neutron import files as neutron_files
from tasks.nmt.neutron import model as neutron_model
from tasks.nmt.vocabulary import Vocabulary, of_ids

SHAPELESS = "nhead", "computation_order"  # weights fit a model with any value of these, and work with only one
# Format 1 stored one value for each, and not a list.
LISTS = "train_src", "train_tgt", "dev_src", "dev_tgt", "test_data", "data_dir", "tgt_lang"


@dataclass
class StoredModel(Checkpoint):
    """A checkpoint with its source and target vocabularies."""

    vocabularies: list[Vocabulary] = field(default_factory=list)

    @property
    def digests(self) -> dict[str, str | None]:
        """Of the data that it was trained with."""
        return self.content.get("data", {})

    @property
    def first_format(self) -> int:
        """The checkpoint format in which its run began."""
        return self.content.get("first_format", checkpoints.FORMAT_VERSION)

    def settings_under(self, args: Namespace) -> Namespace:
        """The model's own settings, overridden by those that the user gave."""
        if self.first_format == 1 and self.settings.get("bleu_tokenize") == "13a":  # then the default, even for Chinese
            return stored.settings_for(self, args, not_restored=["bleu_tokenize"])
        return stored.settings_for(self, args)

    def with_weights(self, weights: dict[str, Tensor], **content: Any) -> "StoredModel":
        """A copy with other weights, and perhaps other entries."""
        return replace(self, content=self.content | content | {"model": weights})


def metadata(vocabularies: Sequence[Vocabulary]) -> dict[str, Any]:
    """What every .pth holds besides its weights and settings."""
    return {"vocabularies": [vocabulary.to_dict() for vocabulary in vocabularies]}


def migrate(saved: Checkpoint | None) -> None:
    """Formats 1 and 2 kept patience and the epoch's loss in the tally."""
    if saved and saved.content["format_version"] < 3:
        state = saved.content["state"]
        tally = state["tally"]
        state["patience"] = {"epochs_without_gain": tally["epochs_without_gain"], "gained": tally["gained"]}
        state["epoch_tally"] = tally["in_epoch"]


def starting_point(args: Namespace, saved: Checkpoint | None, script: str) -> StoredModel | None:
    """The run's own checkpoint, else `--init_from`."""
    resumed = _with_vocabularies(saved) if saved else None
    return stored.starting_point(args, resumed, lambda path: read(path, args, script))


def read(path: str | Path, args: Namespace, script: str) -> StoredModel:
    """A checkpoint, a run folder or a Neutron `.h5`. Vocabulary flags give words to a model that has none."""
    if neutron_files.is_h5(path):
        model = _read_neutron(path, args)
    else:
        model = _with_vocabularies(stored.read(path, script, "nmt"))
        for name in (*SHAPELESS, "use_unk"):  # not even `--init_from` may change these
            if name in args.given and getattr(args, name) != model.settings[name]:
                raise InputError(f"{path}: was trained with {name} {model.settings[name]}, not {getattr(args, name)}")

    given_source, given_target = vocabulary_io.read_given(stored.settings_for(model, args, not_restored=args.given))
    source, target = model.vocabularies
    model.vocabularies = [
        _reconciled(source, given_source, "source", path, args),
        _reconciled(target, given_target, "target", path, args),
    ]
    return model


def read_all(args: Namespace, script: str) -> list[StoredModel]:
    """All that `--model` names, which must agree in their vocabularies."""
    if not args.model:
        raise InputError(f"{args.verb} needs --model: a run folder, a .pth checkpoint or a Neutron .h5 file")
    models = [read(path, args, script) for path in args.model]
    first, *others = models
    if others and args.verb in ("export", "prune"):
        raise InputError(f"{args.verb} takes one model; average several first")
    for other in others:
        if not encode_alike(first.vocabularies, other.vocabularies):
            raise InputError(f"{first.path} and {other.path} have different vocabularies")
    return models


def encode_alike(first: Sequence[Vocabulary], second: Sequence[Vocabulary]) -> bool:
    """Whether two models give the same ids to every text."""
    if first is second:  # which spares a single model the hashing
        return True
    return all(one.fingerprint == other.fingerprint for one, other in zip(first, second, strict=True))


def write(path: str, checkpoint: StoredModel, model: nn.Module, args: Namespace, script: str) -> None:
    """Write a .pth that stands on its own. `model` was built from `checkpoint`, and `args` are its whole settings."""
    if path == "-" or Path(path).suffix.lower() == ".h5" or Path(path).is_dir():
        raise InputError("name a .pth file to write as --output")
    paths.note_written(path, "--output")
    files.make_folder(Path(path).parent)
    settings = config.settings_of(args)
    settings["encoding"] = checkpoint.settings.get("encoding", "utf-8")  # of its run's files, not of this command's
    settings["columns"] = checkpoint.settings.get("columns")
    content = {
        "script": Path(script).name,
        "task": "nmt",
        "config": settings,
        "step": checkpoint.content["step"],
        "data": checkpoint.digests,
        "first_format": checkpoint.first_format,
        "model": checkpoints.weights_of(model),
        "probe": checks.make_probe(model),
        "script_digest": checkpoint.content.get("script_digest", "unknown"),
    }
    checkpoints.save(Path(path), content | metadata(checkpoint.vocabularies))
    log.info("wrote %s", path)


def _with_vocabularies(checkpoint: Checkpoint) -> StoredModel:
    for name in LISTS:
        if isinstance(checkpoint.settings.get(name), str):
            checkpoint.settings[name] = [checkpoint.settings[name]]
    vocabularies = [Vocabulary.from_dict(state) for state in checkpoint.content["vocabularies"]]
    return StoredModel(checkpoint.path, checkpoint.content, checkpoint.resumed, vocabularies)


def _read_neutron(path: str | Path, args: Namespace) -> StoredModel:
    """Such a file has no words, so numbers stand in for them."""
    weights, settings, forbidden = neutron_model.read_model(path, args)
    missing = [f"--{name}" for name in SHAPELESS if name not in args.given or getattr(args, name) is None]
    if missing:
        raise InputError(
            f"{path}: does not record {' or '.join(missing)}, and a wrong guess would spoil every translation. Give "
            f"what its cnfg/ had; Neutron's defaults are --nhead {max(1, settings['isize'] // 64)} "
            "--computation_order v1"
        )
    source = of_ids(len(weights["source_embedding.weight"]), args.use_unk)
    target = of_ids(len(weights["target_embedding.weight"]), args.use_unk)
    target.forbidden = forbidden
    return StoredModel(path, {"model": weights, "config": settings, "step": 0}, vocabularies=[source, target])


def _reconciled(
    carried: Vocabulary, given: Vocabulary | None, side: str, path: str | Path, args: Namespace
) -> Vocabulary:
    """The vocabulary of one side, from the one that the model carries and the one that flags name."""
    if given is None:
        if "tokenizer" in args.typed and args.tokenizer not in ("auto", carried.kind):
            raise InputError(f"--tokenizer {args.tokenizer}: {path} reads its {side} as {carried.kind}; leave it out")
        return carried
    if len(carried) != len(given):
        raise InputError(f"{path}: has {len(carried)} {side} ids, but the {side} vocabulary given has {len(given)}")
    if carried.kind != "ids" and carried.tokens != given.tokens:
        raise InputError(f"{path}: carries its own {side} vocabulary, which differs from the one given")
    if carried.spm is not None:
        return carried
    return replace(given, forbidden=carried.forbidden)
