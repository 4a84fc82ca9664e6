"""Stored models, ours or Neutron's, as weights with their settings and vocabularies."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.cli import config
from common.cli.errors import InputError
from common.logs import log
from common.storage import checkpoints, files, paths, stored
from common.storage.stored import Checkpoint
from tasks.nmt import inputs, neutron, vocabulary
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import Vocabulary

UNTOLD = "nhead", "computation_order"  # no weight's shape shows these


@dataclass
class StoredModel(Checkpoint):
    vocabularies: list[Vocabulary] = field(default_factory=list)

    @property
    def digests(self) -> dict[str, str | None]:
        """Of the data that it was trained with."""
        return self.content.get("data", {})

    @property
    def first_format(self) -> int:
        return self.content.get("first_format", checkpoints.FORMAT_VERSION)

    def settings_under(self, args: Namespace) -> Namespace:
        """The model's own settings, overridden by those that the user gave."""
        was_default = self.first_format == 1 and self.settings.get("bleu_tokenize") == "13a"  # then for any script
        return stored.settings_for(self, args, not_restored=["bleu_tokenize"] if was_default else [])

    def with_weights(self, weights: dict[str, Tensor], **content: Any) -> "StoredModel":
        return replace(self, content=self.content | content | {"model": weights})


def metadata(vocabularies: Sequence[Vocabulary]) -> dict[str, Any]:
    """What every .pth holds besides its weights and settings."""
    return {"vocabularies": [known.to_dict() for known in vocabularies]}


def with_vocabularies(checkpoint: Checkpoint) -> StoredModel:
    vocabularies = [Vocabulary.from_dict(state) for state in checkpoint.content["vocabularies"]]
    return StoredModel(checkpoint.path, checkpoint.content, checkpoint.resumed, vocabularies)


def migrate(saved: Checkpoint | None) -> None:
    """Formats 1 and 2 kept patience and the epoch's loss in the tally."""
    if saved and saved.content["format_version"] < 3:
        state = saved.content["state"]
        state["patience"] = {name: state["tally"][name] for name in ("epochs_without_gain", "gained")}
        state["epoch_tally"] = state["tally"]["in_epoch"]


def read(path: str | Path, args: Namespace, script: str) -> StoredModel:
    """A checkpoint, a run folder or a Neutron `.h5`. Vocabulary flags give words to a model that has none."""
    if neutron.is_h5(path):
        model = _read_neutron(path, args)
    else:
        model = with_vocabularies(stored.read(path, script, "nmt"))
        for name in (name for name in (*UNTOLD, "use_unk") if name in args.given):
            if getattr(args, name) != model.settings[name]:
                raise InputError(f"{path}: was trained with {name} {model.settings[name]}, not {getattr(args, name)}")
    given = inputs.given_vocabularies(stored.settings_for(model, args, not_restored=args.given))
    for side, (name, old, new) in enumerate(zip(("source", "target"), model.vocabularies, given, strict=True)):
        if new is None:
            if "tokenizer" in args.typed and args.tokenizer not in ("auto", old.kind):
                raise InputError(f"--tokenizer {args.tokenizer}: {path} reads its {name} as {old.kind}; leave it out")
        elif len(old) != len(new):
            raise InputError(f"{path}: has {len(old)} {name} ids, but the {name} vocabulary given has {len(new)}")
        elif old.kind != "ids" and old.tokens != new.tokens:
            raise InputError(f"{path}: carries its own {name} vocabulary, which differs from the one given")
        elif old.spm is None:
            model.vocabularies[side] = replace(new, forbidden=old.forbidden)
    return model


def _read_neutron(path: str | Path, args: Namespace) -> StoredModel:
    weights, settings, forbidden = neutron.read_model(path, args)
    if untold := [f"--{name}" for name in UNTOLD if name not in args.given or getattr(args, name) is None]:
        raise InputError(
            f"{path}: does not record {' or '.join(untold)}, and a wrong guess would spoil every translation. Give "
            f"what its cnfg/ had; Neutron's defaults are --nhead {max(1, settings['isize'] // 64)} "
            "--computation_order v1"
        )
    source, target = (
        vocabulary.of_ids(len(weights[f"{s}_embedding.weight"]), args.use_unk) for s in ("source", "target")
    )
    content = {"model": weights, "config": settings, "step": 0}
    return StoredModel(path, content, vocabularies=[source, replace(target, forbidden=forbidden)])


def read_all(args: Namespace, script: str) -> list[StoredModel]:
    """All that `--model` names, which must agree in their vocabularies."""
    if not args.model:
        raise InputError(f"{args.verb} needs --model: a run folder, a .pth checkpoint or a Neutron .h5 file")
    first, *others = (read(path, args, script) for path in args.model)
    if others and args.verb in ("export", "prune"):
        raise InputError(f"{args.verb} takes one model; average several first")
    for other in others:
        if not encode_alike(first.vocabularies, other.vocabularies):
            raise InputError(f"{first.path} and {other.path} have different vocabularies")
    return [first, *others]


def encode_alike(first: Sequence[Vocabulary], other: Sequence[Vocabulary]) -> bool:
    return first is other or [known.fingerprint for known in first] == [known.fingerprint for known in other]


def starting_point(args: Namespace, saved: Checkpoint | None, script: str) -> StoredModel | None:
    """The run's own checkpoint, else `init_from`."""
    own_model = with_vocabularies(saved) if saved else None
    return stored.starting_point(args, own_model, lambda path: read(path, args, script))


def average(models: Sequence[StoredModel]) -> StoredModel:
    first = models[0]
    for other in models[1:]:
        shapes = [{name: tensor.shape for name, tensor in each.weights.items()} for each in (first, other)]
        told = [name for name in UNTOLD if name in first.settings and name in other.settings]
        if shapes[0] != shapes[1] or any(first.settings[name] != other.settings[name] for name in told):
            raise InputError(f"{first.path} and {other.path} have different architectures")
    means = {
        name: torch.stack([model.weights[name].double() for model in models]).mean(0).to(tensor.dtype)
        for name, tensor in first.weights.items()
    }
    return first.with_weights(means, step=max(model.content["step"] for model in models))


def prune(model: StoredModel, pairs: Iterable[Pair], shared: bool) -> StoredModel:
    """Keep only the specials and the ids that occur in the pairs; other tokens become unknown."""
    used = [set(range(each.specials)) for each in model.vocabularies]
    for pair in pairs:
        used[0].update(pair.source)
        used[1].update(pair.target)
    kept = [sorted(used[0] | used[1])] * 2 if shared else [sorted(each) for each in used]
    rows = {"source_embedding": kept[0], "target_embedding": kept[1], "classifier": kept[1]}
    weights = {name: tensor[rows.get(name.split(".")[0], ...)] for name, tensor in model.weights.items()}
    vocabularies = []
    for ids, old in zip(kept, model.vocabularies, strict=True):
        forbidden = set(old.forbidden)
        still_forbidden = [new for new, each in enumerate(ids) if each in forbidden]
        vocabularies.append(replace(old, tokens=[old.tokens[each] for each in ids], forbidden=still_forbidden))
    log.info("kept %d source and %d target ids", *map(len, kept))
    return replace(model.with_weights(weights), vocabularies=vocabularies)


def write(path: str, model: StoredModel, built: nn.Module, args: Namespace, script: str) -> None:
    """Store `model`, whose weights and complete settings are those of `built`."""
    if path == "-" or Path(path).suffix.lower() == ".h5" or Path(path).is_dir():
        raise InputError("name a .pth file to write as --output")
    paths.note_written(path, "--output")
    files.make_folder(Path(path).parent)
    settings = config.settings_of(args) | {"encoding": model.settings.get("encoding", "utf-8")}  # of its run's files
    header = {"script": Path(script).name, "task": "nmt", "config": settings, "step": model.content["step"]}
    header |= {"data": model.digests, "first_format": model.first_format}
    checkpoints.save(Path(path), header | metadata(model.vocabularies) | {"model": checkpoints.weights_of(built)})
    log.info("wrote %s", path)
