"""Hugging Face models: fetched by name or from a folder once, and from then on rebuilt from a checkpoint, offline."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from common.cli.errors import InputError, require


def library(extra: str) -> ModuleType:
    transformers = require("transformers", extra)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def fetching(flag: str, name: str, extra: str) -> Iterator[ModuleType]:
    """Yield `transformers`, and turn a failure to load `name` into one message."""
    transformers = library(extra)
    from safetensors import SafetensorError  # which comes with it

    try:
        yield transformers
    except (OSError, ValueError, KeyError, ImportError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{flag} {name}: cannot be loaded as a folder or from the Hugging Face hub ({cause}). "
            "Where there is no network, first run `prepare` on a machine that has one"
        ) from error


def load_model(flag: str, name: str, extra: str, **options: Any) -> tuple[Any, list[str]]:
    """The pretrained network, and the names of the weights that its file lacks. Only a pooler's may be lacking."""
    with fetching(flag, name, extra) as transformers, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for those weights
        network, report = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
        )
    missing = sorted(report["missing_keys"])
    if needed := [key for key in missing if "pooler" not in key]:
        unused = f", but has {min(report['unexpected_keys'])}" if report["unexpected_keys"] else ""
        raise InputError(
            f"{flag} {name}: its file lacks {len(needed)} of the network's weights, such as {needed[0]}{unused}; "
            "save the bare network with `save_pretrained`"
        )
    return network, missing


def rebuild(config: dict[str, Any], extra: str, **options: Any) -> nn.Module:
    """The network that a stored config describes, with random weights. The caller's random numbers are left alone."""
    transformers = library(extra)
    with torch.random.fork_rng(devices=[]):
        settings = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModel.from_config(settings, dtype=torch.float32, trust_remote_code=False, **options)
