"""Checks that an edit does what it says. Each takes one tiny batch, and leaves the run exactly as it was."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import devices
from common.distributed import World

# Of the typical size of a value. Rounding in fp32 stays a hundred times below it, on any device.
TOLERANCE = 1e-3
DRIFT_TOLERANCE = 1e-6  # replicas apply the same gradients, so only unlike hardware lets them differ at all
FINGERPRINT_PIECE = 1 << 20  # numbers; a whole embedding in float64 could take gigabytes

DECODING_DIFFERS = (
    "step-by-step decoding and teacher forcing give different logits (by {gap:.2g}), so this model would score far "
    "below what it has learned. The likely causes: a layer looks at future tokens in training, as by a mask, a "
    "convolution or a mean over time; or positions are wrong in the cache, as when they come from `arange` and not "
    "from `query_positions` and `key_values.positions`; or an edit reached only one of the two paths. "
    "If they are meant to differ, give --self_check false"
)


@contextlib.contextmanager
def exactly(model: Any) -> Iterator[None]:
    """The model computes in plain fp32 without dropout. Its modes and all random streams are put back afterwards."""
    device = next(model.parameters()).device
    modes = {module: module.training for module in model.modules()}
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.autocast(device.type, enabled=False),
        torch.backends.cudnn.flags(enabled=False) if device.type == "cuda" else contextlib.nullcontext(),
        devices.tf32(False),
    ):
        model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def gap(ours: Tensor, reference: Tensor) -> float:
    """The largest difference, if that is more than rounding; else 0. Values that are not finite are no evidence."""
    if ours.shape != reference.shape:
        return float("inf")
    ours = ours.detach().cpu().double()
    reference = reference.detach().cpu().double()
    finite = ours.isfinite() & reference.isfinite()
    if not finite.any():
        return 0.0
    largest = float((ours - reference)[finite].abs().max())
    return largest if largest > TOLERANCE * max(1.0, float(reference[finite].abs().median())) else 0.0


def fast_path_gap(model: Any, flag: str, loss: Callable[[], Mapping[str, Tensor]]) -> float:
    """How far the sums that `loss` returns, and their gradients, differ with `model.args.<flag>` on and off."""
    params = [param for param in model.parameters() if param.requires_grad]
    outcomes = []
    for is_on in (False, True):  # it is on again in the end
        setattr(model.args, flag, is_on)
        with exactly(model), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            total = torch.stack(list(loss().values())).sum()
            grads = torch.autograd.grad(total, params, materialize_grads=True) if total.requires_grad else ()
        norms = torch.stack([grad.norm() for grad in grads]) if grads else total.new_zeros(1)
        outcomes.append((total, norms))
    (plain_total, plain_norms), (fast_total, fast_norms) = outcomes
    # Each gradient is compared by its own size, but for those that are little more than the largest one's rounding.
    scale = plain_norms.clamp(min=1e-2 * float(plain_norms.max()) + 1e-8)
    return max(gap(fast_total, plain_total), gap(fast_norms / scale, plain_norms / scale))


def fingerprint(weights: Mapping[str, Tensor]) -> Tensor:
    """(tensors, 2) on the host: each one's sum, and the sum of its magnitudes."""
    sums = []
    for tensor in weights.values():
        pieces = (piece.double() for piece in tensor.detach().flatten().split(FINGERPRINT_PIECE))
        sums.append(torch.stack([torch.stack([piece.sum(), piece.abs().sum()]) for piece in pieces]).sum(0))
    return torch.stack(sums).cpu() if sums else torch.zeros(0, 2)


def unlike_rows(one: Tensor, other: Tensor) -> list[int]:
    """The tensors in which two fingerprints differ."""
    return ((one - other).abs().amax(1) > DRIFT_TOLERANCE * other[:, 1]).nonzero()[:, 0].tolist()


def drifted_weights(model: nn.Module, world: World) -> list[str]:
    """The names of those that are not the same in all processes. Collective."""
    if world.size == 1:
        return []
    weights = model.state_dict()
    first, *others = world.gather(fingerprint(weights))
    rows = {row for other in others for row in unlike_rows(other, first)}
    return [name for row, name in enumerate(weights) if row in rows]


@torch.no_grad()
def make_probe(model: Any) -> dict[str, Any] | None:
    """What a stored model carries: a made-up input, the model's output for it, and which weights gave that."""
    if not hasattr(model, "probe"):
        return None
    with exactly(model):
        inputs = model.probe_input()
        output = model.probe(inputs).float().cpu()
    return {"input": inputs, "output": output, "weights": fingerprint(dict(sorted(model.state_dict().items())))}


@torch.no_grad()
def probe_gap(model: Any, probe: dict[str, Any]) -> float:
    """How far this code's output is from the stored one. 0 if someone has changed the weights themselves since."""
    if unlike_rows(fingerprint(dict(sorted(model.state_dict().items()))), probe["weights"]):
        return 0.0
    with exactly(model):
        return gap(model.probe(probe["input"]), probe["output"])
