"""Stored models, ours or Neutron's, as weights with their settings and vocabularies."""

import copy
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from common import checkpoints, config, files
from common.errors import InputError
from common.logs import log
from tasks.nmt import data, neutron, vocabulary
from tasks.nmt.vocabulary import Vocabulary

UNTOLD = "nhead", "computation_order"  # a Neutron model file does not show these
NEVER_INHERITED = {"device", "precision", "micro_batch", "nbest", *data.VOCABULARY_FILES}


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
    return {"vocabularies": [each.__getstate__() for each in vocabularies]}


def of_checkpoint(content: dict[str, Any], path: str | Path) -> Stored:
    if content.get("task") != "nmt":
        raise InputError(f"{path}: is no translation model; it was trained by {content['script']}")
    vocabularies = [Vocabulary(**state) for state in content["vocabularies"]]
    return Stored(str(path), content["model"], content["config"], vocabularies, content["step"])


def read(path: str | Path, args: Namespace, script: str) -> Stored:
    """A checkpoint, a run folder or a Neutron `.h5`. Vocabulary flags give words to a model that has none."""
    stored = (
        _read_neutron(path, args) if neutron.is_h5(path) else of_checkpoint(checkpoints.load_model(path, script), path)
    )
    given = data.given_vocabularies(stored.settings_under(args))
    for side, (own, new) in enumerate(zip(stored.vocabularies, given or (), strict=False)):
        name = ("source", "target")[side]
        if len(own) != len(new):
            raise InputError(f"{path}: has {len(own)} {name} ids, but the {name} vocabulary given has {len(new)}")
        if own.kind != "ids" and own.tokens != new.tokens:
            raise InputError(f"{path}: carries its own {name} vocabulary, which differs from the one given")
        if own.spm is None:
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
        if unused := sorted(set(data.LEARNING_SETTINGS) & args.given):
            log.warning("the vocabulary comes with those weights, so %s has no effect", ", ".join(unused))
    if start and args.init_from:
        config.inherit(args, start.settings, architecture)
    return start


def write(path: str, weights: dict[str, Tensor], args: Namespace, parts: Sequence[Stored], script: str) -> None:
    """Store a model made from `parts`."""
    if path == "-" or Path(path).suffix.lower() == ".h5" or Path(path).is_dir():
        raise InputError("name a .pth file to write as --output")
    files.make_folder(Path(path).parent)
    step = max(each.step for each in parts)
    header = {"script": Path(script).name, "task": "nmt", "config": config.settings_of(args), "step": step}
    checkpoints.save(Path(path), header | carried(parts[0].vocabularies) | {"model": weights})
    log.info("wrote %s from %d models", path, len(parts))
