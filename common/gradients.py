"""What stands between `backward` and `optimizer.step()`. On a GPU, none of it makes the host wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from common.cli.errors import RunError
from common.devices import dtype_of
from common.distributed import World

MOST_SKIPS_IN_A_ROW = 30  # enough for the fp16 loss scale to fall from 2^16 to far below 1


@torch.no_grad()
def all_reduce(model: nn.Module, world: World) -> None:
    """Sum each `.grad` over the processes, and give them all the first one's buffers, as DDP does.

    It looks at the parameters anew each time. One that has no gradient in any process keeps None.
    """
    if world.size == 1:
        return
    params = list(model.parameters())
    processes_with_grad = world.sum(torch.tensor([param.grad is not None for param in params], dtype=torch.int32))
    params = [param for param, processes in zip(params, processes_with_grad.tolist(), strict=True) if processes]
    if params:
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
        summed = world.sum(torch.cat([grad.flatten() for grad in grads]))
        for param, grad in zip(params, summed.split([param.numel() for param in params]), strict=True):
            param.grad = grad.view_as(param).to(param.dtype)
            if not param.is_contiguous():  # as in channels_last; fused optimisers take it that both have one layout
                param.grad = torch.empty_like(param).copy_(param.grad)
    tensors = model.state_dict(keep_vars=True).values()
    world.broadcast([tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)])


def make_scaler(precision: str, device: torch.device) -> torch.amp.GradScaler:
    """It scales the loss under fp16, and else does nothing."""
    scaler = torch.amp.GradScaler(device.type, enabled=dtype_of(precision, device) == torch.float16)
    scaler.scale(torch.zeros((), device=device))  # it starts on first use, which a process with no shard never makes
    return scaler


def _skips_by_itself(optimizer: torch.optim.Optimizer) -> bool:
    if isinstance(optimizer, torch.optim.SGD):  # fused, it leaves its momentum uninitialised if it skips its first step
        return False
    return bool(optimizer.defaults.get("fused")) or hasattr(optimizer, "found_inf")


class SkippedUpdates:
    """Leaves out the updates whose gradients are not finite. The norm is global, so all processes skip together."""

    def __init__(self, device: torch.device) -> None:
        self._skips = torch.zeros(2, device=device)  # in all, and in a row

    def allows(self, optimizers: Sequence[torch.optim.Optimizer], grad_norm: Tensor) -> bool:
        """Whether to call `optimizer.step()`.

        On a GPU the answer would mean a wait. There, fused optimisers and Muon are told to skip by themselves, through
        `found_inf`, as `GradScaler` tells them.
        """
        skip = (~grad_norm.isfinite()).float()
        self._skips += skip
        self._skips[1] *= skip
        if skip.is_cpu:
            self.total()
        elif all(map(_skips_by_itself, optimizers)):
            for optimizer in optimizers:
                optimizer.found_inf = skip  # type: ignore[attr-defined]
            return True
        return not skip

    def total(self) -> int:
        """How many updates were skipped so far. Raises if the gradients have stopped being finite for good."""
        in_all, in_a_row = self._skips.tolist()
        if in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"the gradients of the last {in_a_row:.0f} updates were not finite, and none of them was applied. "
                "The last checkpoint is intact. Check the loss, lower the learning rate, or use --precision fp32"
            )
        return int(in_all)

    def state_dict(self) -> dict[str, Any]:
        self.total()  # a run that has diverged must not replace its checkpoint
        return {"skips": self._skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips.copy_(state["skips"])
