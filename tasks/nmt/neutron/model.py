"""Neutron's `.h5` models, under the names of our weights."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.cli.errors import InputError
from tasks.nmt.neutron.files import open_h5

SOURCE_EMBEDDING = "enc.wemb.weight"
TARGET_EMBEDDING = "dec.wemb.weight"  # absent if it is the source's
CLASSIFIER_WEIGHT = "dec.classifier.weight"  # absent if it is the target embedding
CLASSIFIER_BIAS = "dec.classifier.bias"
FORBIDDEN_BELOW = -1e4  # Neutron forbids an id by its classifier bias
JOINT_PROJECTION = ".net.adaptor."  # the rows of Q, K and V in one matrix
# Neutron's names to ours, applied in order.
RENAMES = (
    (r"^enc\.wemb\.", "source_embedding."),
    (r"^dec\.wemb\.", "target_embedding."),
    (r"^dec\.classifier\.", "classifier."),
    (r"^(enc|dec)\.out_normer\.", r"\1oder_norm."),
    (r"^(enc|dec)\.nets\.", r"\1oder."),
    (r"\.(self_)?attn\.", ".self_attention."),
    (r"\.cross_attn\.", ".cross_attention."),
    (r"\.ff\.", ".feed_forward."),
    (r"\.normer\.", ".norm."),
    (r"\.net\.query_adaptor\.", ".block.query."),
    (r"\.net\.kv_adaptor\.", ".block.key_value."),
    (r"\.net\.outer\.", ".block.out."),
    (r"\.net\.0\.", ".block.up."),
    (r"\.net\.[23]\.", ".block.down."),  # its number depends on whether act_drop was 0
)


class NeutronModel(NamedTuple):
    weights: dict[str, Tensor]  # under our names
    settings: dict[str, Any]  # those that the weights' shapes tell
    forbidden: list[int]


def read_model(path: str | Path, args: Namespace) -> NeutronModel:
    """`args` describes the model only if the file numbers its parameters, as older ones do."""
    with open_h5(path, "model") as file:
        tensors = {name: torch.from_numpy(file[name][()]).float() for name in file}
        if "0" in tensors:
            tensors = _named_by_position(tensors, args, path)
        settings = _settings_from_shapes(tensors)
        is_forbidden = tensors[CLASSIFIER_BIAS] < FORBIDDEN_BELOW  # (V,)
    tensors[CLASSIFIER_BIAS][is_forbidden] = 0
    tensors.setdefault(TARGET_EMBEDDING, tensors[SOURCE_EMBEDDING])
    tensors.setdefault(CLASSIFIER_WEIGHT, tensors[TARGET_EMBEDDING])
    return NeutronModel(_under_our_names(tensors), settings, is_forbidden.nonzero()[:, 0].tolist())


def _settings_from_shapes(tensors: dict[str, Tensor]) -> dict[str, Any]:
    def depth(stack: str) -> int:
        return len({name.split(".")[2] for name in tensors if name.startswith(f"{stack}.nets.")})

    return {
        "isize": tensors[SOURCE_EMBEDDING].size(1),
        "ff_hsize": tensors["enc.nets.0.ff.net.0.weight"].size(0),
        "attn_hsize": tensors["enc.nets.0.attn.net.outer.weight"].size(1),
        "nlayer": [depth("enc"), depth("dec")],
        "share_emb": TARGET_EMBEDDING not in tensors,
        "bindDecoderEmb": CLASSIFIER_WEIGHT not in tensors,
        "norm_output": "enc.out_normer.weight" in tensors,
        "ease_optimization": "enc.nets.0.attn.net.outer.bias" not in tensors,
    }


def _under_our_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if JOINT_PROJECTION in name:
            query_rows = len(tensor) // 3
            weights[name.replace(JOINT_PROJECTION, ".block.query.")] = tensor[:query_rows]
            weights[name.replace(JOINT_PROJECTION, ".block.key_value.")] = tensor[query_rows:]
        else:
            weights[name] = tensor
    return weights


def _named_by_position(tensors: dict[str, Tensor], args: Namespace, path: str | Path) -> dict[str, Tensor]:
    names = _parameter_names(args)
    if len(names) != len(tensors):
        raise InputError(
            f"{path}: has {len(tensors)} numbered parameters, and the flags describe {len(names)}; "
            "give --nlayer, --share_emb, --bindDecoderEmb, --norm_output and --ease_optimization as in training"
        )
    return {name: tensors[str(index)] for index, name in enumerate(names)}


def _parameter_names(args: Namespace) -> list[str]:
    """Of the model that the flags describe, in the order in which Neutron numbers them."""

    def with_bias(module: str) -> list[str]:
        return [f"{module}.weight", f"{module}.bias"]

    def linear(module: str) -> list[str]:
        return [f"{module}.weight"] if args.ease_optimization else with_bias(module)

    def attention(sublayer: str, projections: list[str]) -> list[str]:
        names = []
        for projection in projections:
            names += linear(f"{sublayer}.net.{projection}")
        return names + with_bias(f"{sublayer}.normer")

    def feed_forward(sublayer: str) -> list[str]:
        return with_bias(f"{sublayer}.net.0") + linear(f"{sublayer}.net.3") + with_bias(f"{sublayer}.normer")

    names = [SOURCE_EMBEDDING]
    for index in range(args.nlayer[0]):
        names += attention(f"enc.nets.{index}.attn", ["adaptor", "outer"])
        names += feed_forward(f"enc.nets.{index}.ff")
    if args.norm_output:
        names += with_bias("enc.out_normer")

    if not args.share_emb:
        names.append(TARGET_EMBEDDING)
    for index in range(args.nlayer[-1]):
        names += attention(f"dec.nets.{index}.self_attn", ["adaptor", "outer"])
        names += attention(f"dec.nets.{index}.cross_attn", ["query_adaptor", "kv_adaptor", "outer"])
        names += feed_forward(f"dec.nets.{index}.ff")
    if not args.bindDecoderEmb:
        names.append(CLASSIFIER_WEIGHT)
    names.append(CLASSIFIER_BIAS)
    if args.norm_output:
        names += with_bias("dec.out_normer")
    return names
