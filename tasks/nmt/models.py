"""Stored models, ours or Neutron's, as weights with their settings and vocabularies."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.cli import config
from common.cli.errors import InputError
from common.logs import log
from common.storage import checkpoints, files, paths, stored
from tasks.nmt import inputs, neutron, vocabulary
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import Vocabulary

UNTOLD = "nhead", "computation_order"  # no weight's shape shows these
NEVER_INHERITED = {"nbest", *inputs.VOCABULARY_FILES}


@dataclass
class Stored:
    path: str
    weights: dict[str, Tensor]
    settings: dict[str, Any]
    vocabularies: list[Vocabulary]
    step: int = 0
    digests: dict[str, str | None] = field(default_factory=dict)  # of the data that it was trained with
    first_format: int = checkpoints.FORMAT_VERSION
    resumed: bool = False

    def settings_under(self, args: Namespace) -> Namespace:
        """The model's own settings, overridden by those that the user gave."""
        settings = {"cache_dir": args.cache_dir} | self.settings
        if self.first_format == 1 and settings.get("bleu_tokenize") == "13a":  # then the default, for any script
            settings["bleu_tokenize"] = "auto"
        return stored.settings_under({"config": settings}, args, NEVER_INHERITED)


def carried(vocabularies: Sequence[Vocabulary]) -> dict[str, Any]:
    """What every .pth holds besides its weights and settings."""
    return {"vocabularies": [each.to_dict() for each in vocabularies]}


def of_checkpoint(content: dict[str, Any], path: str | Path) -> Stored:
    stored.of_task(content, path, "nmt")
    vocabularies = [Vocabulary.from_dict(state) for state in content["vocabularies"]]
    model = Stored(str(path), content["model"], content["config"], vocabularies, content["step"])
    return replace(model, digests=content.get("data", {}), first_format=content["first_format"])


def read(path: str | Path, args: Namespace, script: str) -> Stored:
    """A checkpoint, a run folder or a Neutron `.h5`. Vocabulary flags give words to a model that has none."""
    if neutron.is_h5(path):
        model = _read_neutron(path, args)
    else:
        model = of_checkpoint(checkpoints.load_model(path, script), path)
        for name in (name for name in (*UNTOLD, "use_unk") if name in args.given):
            if getattr(args, name) != model.settings[name]:
                raise InputError(f"{path}: was trained with {name} {model.settings[name]}, not {getattr(args, name)}")
    given = inputs.given_vocabularies(model.settings_under(args))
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


def _read_neutron(path: str | Path, args: Namespace) -> Stored:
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
    return Stored(str(path), weights, settings, [source, replace(target, forbidden=forbidden)])


def read_all(args: Namespace, script: str) -> list[Stored]:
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


def starting_point(
    args: Namespace, saved: dict[str, Any] | None, folder: Path, architecture: Sequence[str], script: str
) -> Stored | None:
    """The run's own checkpoint, else `init_from`. A run begun by the latter inherits its architecture.

    It also inherits `dev_size`: a larger one would hold out pairs that the model has been trained on.
    """
    start = None
    if saved:
        start = replace(of_checkpoint(saved, folder), resumed=True)
    elif args.init_from:
        start = read(args.init_from, args, script)
        log.info("starting at step 0 from the weights of %s", args.init_from)
    if start and args.init_from:
        config.inherit(args, start.settings, [*architecture, "dev_size"])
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
    paths.note_written(path, "--output")
    files.make_folder(Path(path).parent)
    settings = config.settings_of(args) | {"encoding": model.settings.get("encoding", "utf-8")}  # of its run's files
    header = {"script": Path(script).name, "task": "nmt", "config": settings, "step": model.step}
    header |= {"data": model.digests, "first_format": model.first_format}
    checkpoints.save(Path(path), header | carried(model.vocabularies) | {"model": checkpoints.weights_of(built)})
    log.info("wrote %s", path)
