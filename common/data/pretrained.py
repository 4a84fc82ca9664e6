"""Hugging Face models: fetched by name or from a folder once, and from then on rebuilt from a checkpoint, offline."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from common.cli.errors import InputError, require
from common.logs import log

T = TypeVar("T")


def library(extra: str) -> ModuleType:
    transformers = require("transformers", extra)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


class Source(NamedTuple):
    """Where `from_pretrained` looks."""

    flag: str
    name: str  # a folder, or a model on the hub
    options: dict[str, Any]


def fetch(flag: str, given: str, extra: str, read: Callable[[ModuleType, Source], T]) -> T:
    """`read(transformers, source)` for a folder, or the hub's `name` or `name@revision`.

    What has been downloaded is used without asking the hub, since a compute node's connections may never be answered.
    """
    transformers = library(extra)
    from safetensors import SafetensorError  # which comes with it

    is_folder = os.path.isdir(given)
    name, _, revision = (given, "", "") if is_folder else given.partition("@")
    options = {"revision": revision or "main", "trust_remote_code": False}
    failures = OSError, ValueError, KeyError, ImportError, RuntimeError, SafetensorError
    if not is_folder:
        with contextlib.suppress(*failures), _offline():
            return read(transformers, Source(flag, name, options | {"local_files_only": True}))
    try:
        return read(transformers, Source(flag, name, options))
    except InputError:
        raise
    except failures as error:
        cause = str(error).strip().partition("\n")[0]
        if not isinstance(error, OSError):
            raise InputError(f"{flag} {given}: cannot be loaded as a bare network by `AutoModel` ({cause})") from error
        raise InputError(
            f"{flag} {given}: cannot be loaded as a folder or from the Hugging Face hub ({cause}). "
            "Where there is no network, first run `prepare` on a machine that has one"
        ) from error


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """`local_files_only` is not enough: the hub's client makes requests of its own."""
    constants: Any = importlib.import_module("huggingface_hub.constants")
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def revision_of(source: Source) -> dict[str, str]:
    """For the checkpoint: the hub's commit that was just read. A folder has none."""
    if os.path.isdir(source.name):
        return {}
    hub = importlib.import_module("huggingface_hub")
    config = hub.try_to_load_from_cache(source.name, "config.json", revision=source.options["revision"])
    if not isinstance(config, str):
        return {}
    commit = Path(config).parent.name  # snapshots/<commit>/config.json
    log.info("using %s %s@%s", source.flag, source.name, commit)
    return {"revision": commit}


def load_model(transformers: ModuleType, source: Source, **options: Any) -> tuple[Any, list[str]]:
    """The pretrained network, and the names of the weights that its file lacks. Only a pooler's may be lacking."""
    flag, name, _ = source
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for those weights
        network, report = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **source.options, **options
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
