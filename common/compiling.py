"""`torch.compile`, set up so that one graph serves batches of every length."""

import contextlib
import importlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def compile_each(layers: Iterable[nn.Module]) -> None:
    """In place, so that names in the state dict stay as they are. Layers of one class share their graphs."""
    # Else two sizes that happen to be equal in the first batch are taken to be one, and the next batch compiles anew.
    shapes: Any = importlib.import_module("torch.fx.experimental._config")
    shapes.use_duck_shape = False
    for layer in layers:
        layer.compile(dynamic=True)


def eager(compiled: bool) -> contextlib.AbstractContextManager[Any]:
    """For evaluation and search, whose layouts would each need graphs of their own."""
    return torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext()
