"""What can be checked of a GPU's code paths without one.

Meta tensors take those paths, and have no values: whatever would make the host wait for a GPU raises on them.
"""

import contextlib

import pytest
import torch
from modes import MODES
from sl_helpers import VARIANTS
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common import devices, gradients, optim
from common.distributed import World
from common.logs import Tally

META = World(torch.device("meta"))
aten = torch.ops.aten
# These take host tensors by design.
MAY_MIX = {aten.copy_, aten._pack_padded_sequence, aten.lstm, aten.gru}
SL = MODES["sl"]
CASES = {
    **MODES,
    "seq2seq halting": MODES["seq2seq"]._replace(
        flags=f"{MODES['seq2seq'].flags} --enc_loop_idx 0 --enc_loops 2 --enc_act --gated"
    ),
    "sl lstm": SL._replace(flags=SL.flags.replace(VARIANTS["joint"], "--tactics_size 4 --distance_bias")),
    "caption own words": MODES["caption"]._replace(flags=f"{MODES['caption'].flags} --word_gate false"),
}


class OneDevice(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is aten._local_scalar_dense.default and arguments[0].is_meta:
            self.waits.append(operator)
            return 0
        devices = {each.device for each in tree_leaves((arguments, options)) if isinstance(each, Tensor) and each.ndim}
        assert len(devices) < 2 or operator.overloadpacket in MAY_MIX, f"{operator} mixes devices"
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("name", CASES)
def test_a_training_step_stays_on_the_device(name, monkeypatch):
    mode, calls, waits = CASES[name], [], []
    step = mode.module.train_step
    monkeypatch.setattr(mode.module, "train_step", lambda *arguments: calls.append(arguments) or step(*arguments))
    mode.train("--max_steps 2 --micro_batch 9999")
    state, examples, _ = calls[-1]

    def fetch(tensor):
        waits.extend([tensor.shape] * tensor.is_meta)
        return torch.rand(tensor.shape).to(tensor.dtype) if tensor.is_meta else tensor

    monkeypatch.setattr(Tensor, "cpu", fetch)
    monkeypatch.setattr(devices, "autocast", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    state.model.to(META.device).train()
    matrices = [param for param in state.model.parameters() if param.ndim == 2 and param.requires_grad]
    state.optimizers = [optim.Muon(matrices, 0.0)]
    state.schedulers = []
    state.skipped = gradients.SkippedUpdates(META.device)
    if name == "nmt":
        state.stream.device = META.device
        state.stream.sampler.losses = state.stream.sampler.losses.to(META.device)
        state.stream._update_losses = state.stream._update_losses.to(META.device)
    if name == "mrp":
        state.clip = mode.module.AutoClip(META.device)
    with OneDevice(waits):
        metrics = step(state, examples, META)
        norm = next(value for key, value in metrics.items() if key in ("grad_norm", "optim/grad_norm"))
        Tally("items").add(metrics, norm, 3)
    assert norm.is_meta
    # Hugging Face's look at its mask, the matching and its twins, and GradNorm's losses and norms.
    assert len(waits) == (4 if name == "mrp" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_new_lengths_do_not_recompile(mode, monkeypatch):
    graphs, compile_module = [], nn.Module.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        nn.Module, "compile", lambda self, **options: compile_module(self, backend=backend, fullgraph=True, **options)
    )
    mode.train("--compile", "--n_layers 2" * (mode is MODES["mrp"]))
    assert 1 <= len(graphs) <= 4  # for 24 batches; a size of 1 needs a graph of its own
