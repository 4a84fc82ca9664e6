"""New models from the weights of stored ones: their mean, or one with smaller or larger vocabularies."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from common.cli import roles
from common.cli.errors import InputError
from common.cli.roles import Role
from common.logs import log
from common.storage import paths
from tasks.nmt.checkpoint_io import StoredModel
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import WORD_START, Vocabulary

SIDE_OF = {"source_embedding": 0, "target_embedding": 1, "classifier": 1}  # the modules with a row for each id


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
    """Keep only the specials, the tags and the ids that occur in the pairs; other tokens become unknown."""
    source, target = model.vocabularies
    in_sources = {*range(source.specials), *source.tags.values()}
    in_targets = set(range(target.specials))
    for pair in pairs:
        in_sources.update(pair.source)
        in_targets.update(pair.target)
    if model.settings["share_emb"]:
        in_sources = in_targets = in_sources | in_targets
    source_ids = sorted(in_sources)
    target_ids = sorted(in_targets)
    log.info("kept %d source and %d target ids", len(source_ids), len(target_ids))

    kept_rows = source_ids, target_ids
    weights = dict(model.weights)
    for name, tensor in model.weights.items():
        module = name.split(".")[0]
        if module in SIDE_OF:
            weights[name] = tensor[kept_rows[SIDE_OF[module]]]
    vocabularies = [_restricted(source, source_ids), _restricted(target, target_ids)]
    return replace(model.with_weights(weights), vocabularies=vocabularies)


def _restricted(vocabulary: Vocabulary, kept_ids: list[int]) -> Vocabulary:
    """Only these tokens, numbered anew."""
    was_forbidden = set(vocabulary.forbidden)
    forbidden = [new_id for new_id, old_id in enumerate(kept_ids) if old_id in was_forbidden]
    tags = {tag: kept_ids.index(old_id) for tag, old_id in vocabulary.tags.items()}
    return replace(
        vocabulary, tokens=[vocabulary.tokens[old_id] for old_id in kept_ids], forbidden=forbidden, tags=tags
    )


def grown(model: StoredModel, vocabularies: Sequence[Vocabulary]) -> dict[str, Tensor]:
    """The weights for vocabularies that have more ids after the model's own.

    A new piece starts as the mean of the old ones that spell it. A tag, or what they cannot spell, starts as the mean
    of all.
    """
    spellings = [_old_spellings(old, new) for old, new in zip(model.vocabularies, vocabularies, strict=True)]
    weights = dict(model.weights)
    for name, tensor in model.weights.items():
        module = name.split(".")[0]
        if module in SIDE_OF:
            mean = tensor.mean(0)
            new_rows = [tensor[ids].mean(0)[None] if ids else mean[None] for ids in spellings[SIDE_OF[module]]]
            weights[name] = torch.cat([tensor, *new_rows])
    return weights


def _old_spellings(old: Vocabulary, new: Vocabulary) -> list[list[int]]:
    """For each new id, the old ones of its longest parts, from the left."""
    spellings = []
    for index in range(len(old), len(new)):
        rest = new.tokens[index] if new.spm and index not in new.tags.values() else ""
        ids = []
        while rest:
            part = next((rest[:end] for end in range(len(rest), 0, -1) if rest[:end] in old.ids), rest[0])
            if part in old.ids and part != WORD_START:
                ids.append(old.ids[part])
            rest = rest[len(part) :]
        spellings.append(ids)
    return spellings
