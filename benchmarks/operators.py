"""What one update asks of the host: calls of operators, and waits for the device. Both repeat on any machine.

    python benchmarks/operators.py [--compile] [nmt seq2seq sl caption mrp]

An update of one micro-batch, at the published depths and small widths, on the demos' data, in bf16. Calls are those
that the profiler sees at the top, and that would launch a kernel; with --compile, which takes minutes, each fused
kernel is one. Waits are counted on meta tensors, which take a GPU's code paths and have no values.
"""

import argparse
import contextlib
import importlib
import io
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import measure

sys.path.insert(0, str(measure.ROOT))
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common import attention, devices, gradients, optim
from common.distributed import World
from common.logs import Tally
from common.run import Run

DEPTHS = {
    "nmt": "--nlayer 6 --isize 32 --optimizer adam --drop 0.1",
    "seq2seq": "--n_enc_layers 4 --n_dec_layers 4",
    "sl": "--config base_2021 --inter_emb_size 16 --batch_size 16 --demo_games 4 --min_rating_percentile 0 "
    "--min_total_games 0",
    "caption": "--drop_prob_lm 0.5",
    "mrp": "--n_layers 3 --optimizer adamw --encoder_delay_steps 0 --frameworks amr",
}
WARMUP = 3
META = World(torch.device("meta"))
MAY_MIX_DEVICES = {"copy_", "_pack_padded_sequence", "lstm", "gru"}  # they take host tensors by design
# They only describe memory.
NO_KERNEL = """
    alias as_strided as_strided_ chunk detach detach_ empty empty_like empty_strided expand expand_as is_nonzero item
    lift_fresh _local_scalar_dense mT narrow new_empty new_empty_strided numpy_T permute _reshape_alias resolve_conj
    resolve_neg result_type select slice split split_with_sizes squeeze squeeze_ t transpose unbind unflatten
    _unsafe_view unsqueeze unsqueeze_ view view_as
"""
NO_KERNEL_OF_THEIR_OWN = "to reshape flatten contiguous type_as"


def train(script: ModuleType, flags: Sequence[str], steps: int) -> None:
    """The real command, without its validations."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Run, "needs_validation", return_value=False),
        mock.patch.object(script, "show_result"),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        limits = ["--device", "cpu", "--micro_batch", "99999", "--max_steps", str(steps), "--run_dir", folder]
        if script.main([*flags, *limits]):
            sys.exit(log.getvalue())


def kernel_calls(event: Any) -> int:
    name = event.name.removeprefix("aten::")
    if name in NO_KERNEL.split():
        return 0
    if name not in NO_KERNEL_OF_THEIR_OWN.split() and (event.name.startswith("aten::") or "cpp_fused" in name):
        casts = [child for child in event.cpu_children if child.name == event.name]  # autocast's, before the real call
        return sum(map(kernel_calls, event.cpu_children)) if casts else 1
    return sum(map(kernel_calls, event.cpu_children))


def count_calls(script: ModuleType, flags: Sequence[str]) -> int:
    train_step = script.train_step
    counts = []

    def profiled(state: Any, *arguments: Any) -> Any:
        if state.step < WARMUP:
            return train_step(state, *arguments)
        with torch.profiler.profile() as profile:
            metrics = train_step(state, *arguments)
        counts.append(sum(kernel_calls(event) for event in profile.events() or () if event.cpu_parent is None))
        return metrics

    inductor: Any = importlib.import_module("torch._inductor.config")
    optimizers = importlib.import_module("torch.optim.optimizer")
    lists = importlib.import_module("torch.utils._foreach_utils")
    with (
        mock.patch.object(script, "train_step", profiled),
        mock.patch.object(attention, "LONGEST_PLAIN_ATTENTION", 0),
        mock.patch.object(devices, "ReplacedLinear", contextlib.nullcontext),
        mock.patch.object(optimizers, "_get_foreach_kernels_supported_devices", return_value=["cpu"]),
        mock.patch.object(lists, "_get_foreach_kernels_supported_devices", return_value=["cpu"]),
        inductor.patch({"cpp.enable_kernel_profile": True}),
    ):
        train(script, [*flags, "--precision", "bf16"], WARMUP + 1)
    return counts[0]


class Waits(TorchDispatchMode):
    """Counts the reads of a meta tensor's value, and makes one up. It also refuses an operator that mixes devices."""

    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        name = operator.overloadpacket.__name__
        if name == "_local_scalar_dense" and arguments[0].is_meta:
            self.count += 1
            return 0
        if name == "_to_copy" and arguments[0].is_meta and options.get("device") == torch.device("cpu"):
            self.count += 1
            return torch.rand(arguments[0].shape).to(options.get("dtype", arguments[0].dtype))
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor) and leaf.ndim]
        if len({tensor.device for tensor in tensors}) > 1 and name not in MAY_MIX_DEVICES:
            raise RuntimeError(f"{operator} mixes devices")
        return operator(*arguments, **options)


@contextlib.contextmanager
def on_meta(script: Any, state: Any) -> Iterator[None]:
    """Meta tensors have neither autocast nor fused Adam; Muon stands in, as it skips an update in the same way."""
    state.model.to(META.device).train()
    matrices = [param for param in state.model.parameters() if param.ndim == 2 and param.requires_grad]
    state.optimizers = [optim.Muon(matrices, 1.0)]
    state.schedulers = []
    state.skipped = gradients.SkippedUpdates(META.device)
    if hasattr(state, "stream"):
        state.stream.device = META.device
        state.stream._update_losses = state.stream._update_losses.to(META.device)
    if hasattr(state, "clip"):
        state.clip = script.AutoClip(META.device)
    with (
        mock.patch.object(torch, "is_autocast_enabled", return_value=False),
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),
    ):
        yield


def count_waits(script: Any, flags: Sequence[str]) -> int:
    with (
        mock.patch.object(script, "train_step", wraps=script.train_step) as steps,
        mock.patch.object(script, "make_batches", wraps=script.make_batches) as builds,
    ):
        train(script, flags, 2)
    state = steps.call_args.args[0]
    with on_meta(script, state), Waits() as waits:
        batches = script.make_batches(*(META if isinstance(word, World) else word for word in builds.call_args.args))
        metrics = script.train_step(state, batches[:1], META)
        Tally("items").add(metrics, metrics.get("grad_norm", metrics.get("optim/grad_norm")), 1)
    return waits.count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=list(DEPTHS), metavar="script", help=", ".join(DEPTHS))
    parser.add_argument("--compile", action="store_true", help="also count the calls under --compile")
    args = parser.parse_args()
    if unknown := set(args.scripts) - set(DEPTHS):
        parser.error(f"no script named {unknown.pop()}")

    os.environ["KINETO_LOG_LEVEL"] = "6"  # else the profiler announces itself
    print(f"{'':9}{'waits':>7}{'calls':>8}{'compiled' if args.compile else '':>10}")
    for name in args.scripts:
        script = importlib.import_module(f"train_{name}")
        flags = f"{'' if '--config' in DEPTHS[name] else '--config demo'} {DEPTHS[name]}".split()
        compiled = count_calls(script, [*flags, "--compile"]) if args.compile else ""
        print(f"{name:9}{count_waits(script, flags):7}{count_calls(script, flags):8}{compiled:10}", flush=True)


if __name__ == "__main__":
    main()
