"""Stored models, ours or Neutron's, as weights with their settings and vocabularies."""

import copy
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common import checkpoints, config, files, run_folder
from common.errors import InputError
from common.logs import log
from tasks.nmt import inputs, neutron, vocabulary
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import Vocabulary

UNTOLD = "nhead", "computation_order"  # no weight's shape shows these
NEVER_INHERITED = {"device", "precision", "micro_batch", "compile", "nbest", *inputs.VOCABULARY_FILES}


@dataclass
class Stored:
    path: str
    weights: dict[str, Tensor]
    settings: dict[str, Any]
    vocabularies: list[Vocabulary]
    step: int = 0
    resumed: bool = False

    def settings_under(self, args: Namespace) -> Namespace:
        """The model's own settings, overridden by those that the user gave."""
        merged = copy.copy(args)
        config.inherit(merged, self.settings, self.settings.keys() - NEVER_INHERITED)
        return merged


def carried(vocabularies: Sequence[Vocabulary]) -> dict[str, Any]:
    """What every .pth holds besides its weights and settings."""
    return {"vocabularies": [each.to_dict() for each in vocabularies]}


def of_checkpoint(content: dict[str, Any], path: str | Path) -> Stored:
    if content.get("task") != "nmt":
        raise InputError(f"{path}: is no translation model; it was trained by {content['script']}")
    vocabularies = [Vocabulary.from_dict(state) for state in content["vocabularies"]]
    return Stored(str(path), content["model"], content["config"], vocabularies, content["step"])


def read(path: str | Path, args: Namespace, script: str) -> Stored:
    """A checkpoint, a run folder or a Neutron `.h5`. Vocabulary flags give words to a model that has none."""
    if neutron.is_h5(path):
        stored = _read_neutron(path, args)
    else:
        stored = of_checkpoint(checkpoints.load_model(path, script), path)
        for name in (name for name in (*UNTOLD, "use_unk") if name in args.given):
            if getattr(args, name) != stored.settings[name]:
                raise InputError(f"{path}: was trained with {name} {stored.settings[name]}, not {getattr(args, name)}")
    given = inputs.given_vocabularies(stored.settings_under(args))
    for side, (name, own, new) in enumerate(zip(("source", "target"), stored.vocabularies, given, strict=True)):
        if new is None:
            if "tokenizer" in args.typed and args.tokenizer not in ("auto", own.kind):
                log.warning("--tokenizer has no effect: the %s vocabulary of %s is of %s", name, path, own.kind)
        elif len(own) != len(new):
            raise InputError(f"{path}: has {len(own)} {name} ids, but the {name} vocabulary given has {len(new)}")
        elif own.kind != "ids" and own.tokens != new.tokens:
            raise InputError(f"{path}: carries its own {name} vocabulary, which differs from the one given")
        elif own.spm is None:
            stored.vocabularies[side] = replace(new, forbidden=own.forbidden)
    return stored


def _read_neutron(path: str | Path, args: Namespace) -> Stored:
    weights, settings, forbidden = neutron.read_model(path, args)
    if untold := [f"--{name}" for name in UNTOLD if name not in args.given]:
        log.warning("%s does not record %s; taking Neutron's default", path, " or ".join(untold))
    source, target = (
        vocabulary.of_ids(len(weights[f"{s}_embedding.weight"]), args.use_unk) for s in ("source", "target")
    )
    return Stored(str(path), weights, settings, [source, replace(target, forbidden=forbidden)])


def read_all(args: Namespace, script: str) -> list[Stored]:
    """All that `--model` names, which must agree in their vocabularies."""
    if not args.model:
        raise InputError(f"{args.verb} needs --model: a run folder, a .pth checkpoint or a Neutron .h5 file")
    first, *others = (read(path, args, script) for path in args.model)
    if others and args.verb in ("export", "prune"):
        raise InputError(f"{args.verb} takes one model; average several first")
    for other in others:
        if [each.fingerprint for each in other.vocabularies] != [each.fingerprint for each in first.vocabularies]:
            raise InputError(f"{first.path} and {other.path} have different vocabularies")
    return [first, *others]


def starting_point(
    args: Namespace, saved: dict[str, Any] | None, folder: Path, architecture: Sequence[str], script: str
) -> Stored | None:
    """The run's own checkpoint, else `init_from`. A run begun by the latter inherits its architecture."""
    start = None
    if saved:
        start = replace(of_checkpoint(saved, folder), resumed=True)
    elif args.init_from:
        start = read(args.init_from, args, script)
        log.info("starting at step 0 from the weights of %s", args.init_from)
    if start and args.init_from:
        config.inherit(args, start.settings, architecture)
    return start


def average(models: Sequence[Stored]) -> Stored:
    first = models[0]
    for other in models[1:]:
        shapes = [{name: tensor.shape for name, tensor in each.weights.items()} for each in (first, other)]
        told = [name for name in UNTOLD if name in first.settings and name in other.settings]
        if shapes[0] != shapes[1] or any(first.settings[name] != other.settings[name] for name in told):
            raise InputError(f"{first.path} and {other.path} have different architectures")
    weights = checkpoints.average([each.weights for each in models])
    return replace(first, weights=weights, step=max(each.step for each in models))


def prune(model: Stored, pairs: Iterable[Pair], shared: bool) -> Stored:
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
    return replace(model, weights=weights, vocabularies=vocabularies)


def write(path: str, model: Stored, built: nn.Module, args: Namespace, script: str) -> None:
    """Store `model`, whose weights and complete settings are those of `built`."""
    if path == "-" or Path(path).suffix.lower() == ".h5" or Path(path).is_dir():
        raise InputError("name a .pth file to write as --output")
    if Path(path).name in (*run_folder.CHECKPOINTS, "best.pth") and run_folder.is_run(Path(path).parent):
        raise InputError(f"{path}: belongs to the run in that folder; choose another name")
    files.make_folder(Path(path).parent)
    header = {"script": Path(script).name, "task": "nmt", "config": config.settings_of(args), "step": model.step}
    checkpoints.save(Path(path), header | carried(model.vocabularies) | {"model": checkpoints.weights_of(built)})
    log.info("wrote %s", path)
