"""New models from the weights of stored ones: their mean, or one with smaller vocabularies."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace

from common.cli import roles
from common.cli.errors import InputError
from common.cli.roles import Role
from common.logs import log
from common.storage import paths
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import Vocabulary


def average(models: Sequence[StoredModel], args: Namespace) -> StoredModel:
    """The mean of each tensor, summed in float64, with the first model's settings."""
    first, *others = models
    for other in others:
        _check_same_architecture(first, other, args)
    means = {}
    for name, tensor in first.weights.items():
        total = tensor.double()
        for other in others:
            total = total + other.weights[name].double()
        means[name] = (total / len(models)).to(tensor.dtype)
    return first.with_weights(means, step=max(model.content["step"] for model in models))


def _check_same_architecture(first: StoredModel, other: StoredModel, args: Namespace) -> None:
    """A flag without a role may be a part of the model too."""
    message = f"{first.path} and {other.path} have different architectures"
    for name in sorted(first.settings.keys() & other.settings.keys() & vars(args).keys()):
        may_be_architecture = roles.has(args, name, Role.FIXED) or name not in args.roles
        if may_be_architecture and paths.hidden(first.settings[name]) != paths.hidden(other.settings[name]):
            raise InputError(f"{message}: --{name} is {first.settings[name]} and {other.settings[name]}")
    if _shapes(first) != _shapes(other):
        raise InputError(message)


def _shapes(model: StoredModel) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in model.weights.items()}


def prune(model: StoredModel, pairs: Iterable[Pair]) -> StoredModel:
    """Keep only the specials and the ids that occur in the pairs; other tokens become unknown."""
    source, target = model.vocabularies
    in_sources = set(range(source.specials))
    in_targets = set(range(target.specials))
    for pair in pairs:
        in_sources.update(pair.source)
        in_targets.update(pair.target)
    if model.settings["share_emb"]:
        in_sources = in_targets = in_sources | in_targets
    source_ids = sorted(in_sources)
    target_ids = sorted(in_targets)
    log.info("kept %d source and %d target ids", len(source_ids), len(target_ids))

    kept_rows = {"source_embedding": source_ids, "target_embedding": target_ids, "classifier": target_ids}
    weights = dict(model.weights)
    for name, tensor in model.weights.items():
        module = name.split(".")[0]
        if module in kept_rows:
            weights[name] = tensor[kept_rows[module]]
    vocabularies = [_restricted(source, source_ids), _restricted(target, target_ids)]
    return replace(model.with_weights(weights), vocabularies=vocabularies)


def _restricted(vocabulary: Vocabulary, kept_ids: list[int]) -> Vocabulary:
    """Only these tokens, numbered anew."""
    was_forbidden = set(vocabulary.forbidden)
    forbidden = [new_id for new_id, old_id in enumerate(kept_ids) if old_id in was_forbidden]
    return replace(vocabulary, tokens=[vocabulary.tokens[old_id] for old_id in kept_ids], forbidden=forbidden)
