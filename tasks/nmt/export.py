"""Export to CTranslate2."""

import hashlib
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common.cli.errors import InputError, require
from common.data import cache
from common.storage import files, paths
from tasks.nmt.vocabulary import EOS, SOS, SPECIALS, UNK, Vocabulary

SUBLAYERS = {
    "encoder": {"self_attention": "self_attention", "feed_forward": "ffn"},
    "decoder": {"self_attention": "self_attention", "cross_attention": "attention", "feed_forward": "ffn"},
}
# CTranslate2's matrices in each block, as ours stacked.
MATRICES = {
    "self_attention": [["query", "key_value"], ["out"]],
    "cross_attention": [["query"], ["key_value"], ["out"]],
    "feed_forward": [["up"], ["down"]],
}
NEVER = -1e4  # the classifier bias of a forbidden id
# What CTranslate2 reads in a folder, and our two SentencePiece models.
FILES = (
    "model.bin", "config.json", "source.spm", "target.spm",
    *(f"{side}_vocabulary.{ending}" for side in ("shared", "source", "target") for ending in ("json", "txt")),
)  # fmt: skip
RECEIPT = ".exported.json"  # the checksums of the files that an export wrote, and that the next may replace


def to_ctranslate2(
    weights: dict[str, Tensor], args: Namespace, vocabularies: Sequence[Vocabulary], positions: Tensor, output: str
) -> None:
    """Write a model folder. `positions` is the table of position encodings."""
    specs = require("ctranslate2", "ctranslate2").specs
    folder, pre_norm = Path(output), args.computation_order == "v2"
    if output == "-" or folder.is_file():
        raise InputError("name a folder to write as --output")
    _check_replaceable(folder)
    if not (pre_norm or args.norm_output) or args.attn_hsize != args.isize:
        raise InputError("CTranslate2 cannot hold order v1 without norm_output, or an attn_hsize other than isize")

    left = {name: tensor.detach().cpu().numpy().copy() for name, tensor in weights.items()}
    left["classifier.bias"][vocabularies[1].forbidden] = NEVER
    spec = specs.TransformerSpec.from_config(
        tuple(args.nlayer),
        args.nhead,
        pre_norm=pre_norm,
        no_final_norm=not args.norm_output,
        layernorm_embedding=not pre_norm,
    )
    try:
        spec.encoder.embeddings[0].weight = left.pop("source_embedding.weight")
        spec.decoder.embeddings.weight = left.pop("target_embedding.weight")
        _set_linear(spec.decoder.projection, left, ["classifier"])
        for name in SUBLAYERS:
            getattr(spec, name).position_encodings.encodings = positions.numpy()
            _set_stack(getattr(spec, name), name, left, pre_norm, args.norm_output)
        if left:
            raise KeyError(next(iter(left)))
    except KeyError as error:
        raise InputError(f"only the unedited architecture can be exported; this one differs at {error}") from error

    spec.config.bos_token = spec.config.decoder_start_token = SPECIALS[SOS]
    spec.config.eos_token, spec.config.unk_token = SPECIALS[EOS], SPECIALS[UNK if vocabularies[0].use_unk else 0]
    spec.config.add_source_bos = spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = 1e-6
    spec.register_source_vocabulary(_spellings(vocabularies[0]))
    spec.register_target_vocabulary(_spellings(vocabularies[1]))
    spec.validate()
    spec.optimize()
    files.make_folder(folder)
    with tempfile.TemporaryDirectory(prefix=files.PARTIAL, dir=folder) as draft:
        spec.save(draft)
        for side, vocabulary in zip(("source", "target"), vocabularies, strict=True):
            if vocabulary.spm:
                Path(draft, f"{side}.spm").write_bytes(vocabulary.spm)
        _publish(Path(draft), folder)


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _check_replaceable(folder: Path) -> None:
    exported = cache.recall(folder / RECEIPT) or []
    for path in (folder / name for name in FILES):
        paths.note_written(path, "the exported")
        if path.exists() and not (path.is_file() and _checksum(path) in exported):
            raise InputError(f"{path}: would be lost, and is not as an earlier export left it; name another --output")


def _publish(draft: Path, folder: Path) -> None:
    """The receipt comes first and lists old files and new, so that an export that is cut short can be repeated."""
    present = [path for name in FILES for path in (folder / name, draft / name) if path.exists()]
    cache.remember(folder / RECEIPT, sorted(set(map(_checksum, present))))
    for name in FILES:
        if (draft / name).exists():
            with files.atomic(folder / name) as partial:
                shutil.copyfile(draft / name, partial)
        else:
            (folder / name).unlink(missing_ok=True)


def _spellings(vocabulary: Vocabulary) -> list[str]:
    """A word spelled like a special would be the special to CTranslate2, so it gets a trailing space."""
    specials = vocabulary.tokens[: vocabulary.specials]
    return specials + [f"{token} " if token in specials else token for token in vocabulary.tokens[len(specials) :]]


def _set_stack(stack: Any, name: str, left: dict[str, np.ndarray], pre_norm: bool, norm_output: bool) -> None:
    our_norms, their_norms = [], []
    for index, layer in enumerate(stack.layer):
        for ours, theirs in SUBLAYERS[name].items():
            block, prefix = getattr(layer, theirs), f"{name}.{index}.{ours}"
            linears = [block.linear_0, block.linear_1] if theirs == "ffn" else block.linear
            for linear, parts in zip(linears, MATRICES[ours], strict=True):
                _set_linear(linear, left, [f"{prefix}.block.{part}" for part in parts])
            our_norms.append(f"{prefix}.norm")
            their_norms.append(block.layer_norm)
    if norm_output:
        # Order v1 is post-norm with every norm one place earlier: the first belongs to the embeddings.
        our_norms.append(f"{name}_norm")
        their_norms = [*their_norms, stack.layer_norm] if pre_norm else [stack.layernorm_embedding, *their_norms]
    for ours, norm in zip(our_norms, their_norms, strict=True):
        norm.gamma, norm.beta = left.pop(f"{ours}.weight"), left.pop(f"{ours}.bias")


def _set_linear(linear: Any, left: dict[str, np.ndarray], names: list[str]) -> None:
    linear.weight = np.concatenate([left.pop(f"{name}.weight") for name in names])
    if f"{names[0]}.bias" in left:
        linear.bias = np.concatenate([left.pop(f"{name}.bias") for name in names])
