"""Export to CTranslate2."""

import hashlib
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import checks
from common.cli.errors import InputError, require
from common.data import cache
from common.storage import files, paths
from tasks.nmt.text import Pair
from tasks.nmt.vocabulary import EOS, PAD, SOS, SPECIALS, UNK, Vocabulary

# Our sublayers in each stack, with CTranslate2's names for them.
SUBLAYERS = {
    "encoder": {"self_attention": "self_attention", "feed_forward": "ffn"},
    "decoder": {"self_attention": "self_attention", "cross_attention": "attention", "feed_forward": "ffn"},
}
# CTranslate2's matrices in each sublayer, each as those of ours that are stacked to make it.
MATRICES = {
    "self_attention": [["query", "key_value"], ["out"]],
    "cross_attention": [["query"], ["key_value"], ["out"]],
    "feed_forward": [["up"], ["down"]],
}
FORBIDDEN_BIAS = -1e4
# What CTranslate2 reads in a folder, and our two SentencePiece models.
FILES = (
    "model.bin", "config.json", "source.spm", "target.spm",
    "shared_vocabulary.json", "source_vocabulary.json", "target_vocabulary.json",
    "shared_vocabulary.txt", "source_vocabulary.txt", "target_vocabulary.txt",
)  # fmt: skip
EDITED = "only the unedited architecture can be exported; this one differs at"
RECEIPT = ".exported.json"  # the checksums of the files that an export wrote, and that the next may replace


class Sample(NamedTuple):
    """What our model computes, for the exported one to reproduce."""

    pairs: Sequence[Pair]
    log_probs: Tensor  # (N,) of each target token, with <eos>


def to_ctranslate2(
    weights: dict[str, Tensor],
    args: Namespace,
    vocabularies: Sequence[Vocabulary],
    positions: Tensor,
    sample: Sample,
    output: str,
) -> None:
    """Write a model folder. `positions` (length, D) is the table of position encodings."""
    specs = require("ctranslate2", "ctranslate2").specs
    folder = Path(output)
    if output == "-" or folder.is_file():
        raise InputError("name a folder to write as --output")
    _check_replaceable(folder)
    pre_norm = args.computation_order == "v2"
    if not (pre_norm or args.norm_output) or args.attn_hsize != args.isize:
        raise InputError("CTranslate2 cannot hold order v1 without norm_output, or an attn_hsize other than isize")

    spec = specs.TransformerSpec.from_config(
        tuple(args.nlayer),
        args.nhead,
        pre_norm=pre_norm,
        no_final_norm=not args.norm_output,
        layernorm_embedding=not pre_norm,
    )
    unplaced = {name: tensor.detach().cpu().numpy().copy() for name, tensor in weights.items()}
    try:
        unplaced["classifier.bias"][vocabularies[1].forbidden] = FORBIDDEN_BIAS
        spec.encoder.embeddings[0].weight = unplaced.pop("source_embedding.weight")
        spec.decoder.embeddings.weight = unplaced.pop("target_embedding.weight")
        _set_linear(spec.decoder.projection, unplaced, ["classifier"])
        for name, stack in [("encoder", spec.encoder), ("decoder", spec.decoder)]:
            stack.position_encodings.encodings = positions.numpy()
            _set_stack(stack, name, unplaced, pre_norm, args.norm_output)
    except KeyError as error:
        raise InputError(f"{EDITED} {error}") from error
    if unplaced:
        raise InputError(f"{EDITED} {next(iter(unplaced))!r}")
    spec.config.layer_norm_epsilon = 1e-6
    _set_vocabularies(spec, *vocabularies)
    spec.validate()
    spec.optimize()

    with tempfile.TemporaryDirectory() as draft:
        spec.save(draft)
        _check_reproduces(draft, vocabularies, sample)
        for side, vocabulary in zip(("source", "target"), vocabularies, strict=True):
            if vocabulary.spm:
                Path(draft, f"{side}.spm").write_bytes(vocabulary.spm)
        files.make_folder(folder)
        _publish(Path(draft), folder)


def _check_reproduces(draft: str, vocabularies: Sequence[Vocabulary], sample: Sample) -> None:
    """An edit that adds no weights, such as another activation, shows only in what the model computes."""
    source_words, target_words = map(_spellings, vocabularies)
    translator = require("ctranslate2", "ctranslate2").Translator(draft, compute_type="float32")
    results = translator.score_batch(
        [[source_words[index] for index in pair.source] for pair in sample.pairs],
        [[target_words[index] for index in pair.target] for pair in sample.pairs],
    )
    log_probs = torch.tensor([log_prob for result in results for log_prob in result.log_probs])
    if gap := checks.gap(log_probs, sample.log_probs):
        raise InputError(
            f"CTranslate2 would not reproduce this model: log-probabilities differ by {gap:.2g}. It knows only the "
            "unedited architecture, so translate with `predict`"
        )


def _set_stack(stack: Any, name: str, unplaced: dict[str, np.ndarray], pre_norm: bool, norm_output: bool) -> None:
    """Move the weights of the encoder or the decoder from `unplaced` into CTranslate2's `stack`."""
    our_norms = []
    their_norms = []
    for index, layer in enumerate(stack.layer):
        for our_name, their_name in SUBLAYERS[name].items():
            sublayer = getattr(layer, their_name)
            prefix = f"{name}.{index}.{our_name}"
            linears = [sublayer.linear_0, sublayer.linear_1] if their_name == "ffn" else sublayer.linear
            for linear, parts in zip(linears, MATRICES[our_name], strict=True):
                _set_linear(linear, unplaced, [f"{prefix}.block.{part}" for part in parts])
            our_norms.append(f"{prefix}.norm")
            their_norms.append(sublayer.layer_norm)

    if norm_output:
        our_norms.append(f"{name}_norm")
        if pre_norm:
            their_norms.append(stack.layer_norm)
        else:  # order v1 is post-norm with every norm one place earlier, so the first belongs to the embeddings
            their_norms.insert(0, stack.layernorm_embedding)
    for our_name, norm in zip(our_norms, their_norms, strict=True):
        norm.gamma = unplaced.pop(f"{our_name}.weight")
        norm.beta = unplaced.pop(f"{our_name}.bias")


def _set_linear(linear: Any, unplaced: dict[str, np.ndarray], names: list[str]) -> None:
    """One of CTranslate2's matrices, from those of ours that have these `names`."""
    linear.weight = np.concatenate([unplaced.pop(f"{name}.weight") for name in names])
    if f"{names[0]}.bias" in unplaced:
        linear.bias = np.concatenate([unplaced.pop(f"{name}.bias") for name in names])


def _set_vocabularies(spec: Any, source: Vocabulary, target: Vocabulary) -> None:
    spec.config.bos_token = SPECIALS[SOS]
    spec.config.decoder_start_token = SPECIALS[SOS]
    spec.config.eos_token = SPECIALS[EOS]
    spec.config.unk_token = SPECIALS[UNK if source.use_unk else PAD]
    spec.config.add_source_bos = True
    spec.config.add_source_eos = True
    spec.register_source_vocabulary(_spellings(source))
    spec.register_target_vocabulary(_spellings(target))


def _spellings(vocabulary: Vocabulary) -> list[str]:
    """A word spelled like a special or a tag would be that to CTranslate2, so it gets a trailing space."""
    spellings = list(vocabulary.tokens)
    for index in (*range(vocabulary.specials), *vocabulary.tags.values()):
        token = vocabulary.tokens[index]
        if token in vocabulary.ids:
            spellings[vocabulary.ids[token]] = f"{token} "
    return spellings


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _check_replaceable(folder: Path) -> None:
    """Refuse to replace a file that no export wrote."""
    exported_checksums = cache.recall(folder / RECEIPT) or []
    for name in FILES:
        path = folder / name
        paths.note_written(path, "the exported")
        is_exported = path.is_file() and _checksum(path) in exported_checksums
        if path.exists() and not is_exported:
            raise InputError(f"{path}: would be lost, and is not as an earlier export left it; name another --output")


def _publish(draft: Path, folder: Path) -> None:
    """The receipt comes first and lists old files and new, so that an export that is cut short can be repeated."""
    old_and_new = [folder / name for name in FILES] + [draft / name for name in FILES]
    cache.remember(folder / RECEIPT, sorted({_checksum(path) for path in old_and_new if path.exists()}))
    for name in FILES:
        if (draft / name).exists():
            with files.atomic(folder / name) as partial:
                shutil.copyfile(draft / name, partial)
        else:
            (folder / name).unlink(missing_ok=True)
