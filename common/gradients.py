"""The gradients of one update: summed over processes in a single exchange, clipped, and applied if finite.

Nothing here makes the host wait for the device, except `skipped_updates`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import RunError
from common.distributed import World

MOST_SKIPS_IN_A_ROW = 30  # enough for the fp16 loss scale to fall from 2^16 to far below 1


class Gradients:
    """Among several processes every `.grad` is a view of one flat buffer, to which one with no share adds zeros.

    A single process needs no buffer, and saves the passes that clear it and add to it.
    """

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], world: World, precision: str) -> None:
        self.optimizers, self.world = optimizers, world
        self.params = [param for each in optimizers for group in each.param_groups for param in group["params"]]
        self.size = sum(param.numel() for param in self.params)
        self.flat = self.params[0].new_zeros(self.size) if world.size > 1 else None
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=precision == "fp16")
        self.skips = torch.zeros(2, device=world.device)  # in all, and in a row

    def zero(self) -> None:
        if self.flat is None:
            for param in self.params:
                param.grad = None
            return
        parts = self.flat.zero_().split([param.numel() for param in self.params])
        for param, part in zip(self.params, parts, strict=True):
            param.grad = part.view_as(param)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on: scaled up under fp16, else unchanged."""
        return self.scaler.scale(loss)

    def exchange(self) -> None:
        if self.flat is not None:
            self.world.sum(self.flat)
        for param in self.params:
            if param.grad is None:  # an unused parameter is treated alike by one process and by several
                param.grad = torch.zeros_like(param)
        self.scale(self.skips[:0])  # the scaler starts on first use, which a process with no share has not made
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)

    def clip(self, max_norm: float | None, only: Iterable[Tensor] | None = None) -> Tensor:
        """Clip all gradients, or those of some parameters. Return their norm from before. None or 0 does not clip."""
        grads = [param.grad for param in (self.params if only is None else only) if param.grad is not None]
        grads = grads if self.flat is None or only is not None else [self.flat]
        if self.skips.is_cpu:  # where dot products are much faster than norms, and looking costs nothing
            norm = torch.stack([torch.dot(each, each) for each in map(torch.flatten, grads)]).sum().sqrt()
            if max_norm and norm <= max_norm:
                return norm
        else:
            norm = torch.nn.utils.get_total_norm(grads)
        if max_norm:
            torch._foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def step(self, norm: Tensor, lr: float) -> None:
        """Step the optimisers, unless the norm is not finite; since it is global, all processes skip together.

        A parameter group may have an `lr_factor` of its own.
        """
        skip = (~norm.isfinite()).float()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_factor", 1.0)
            if optimizer.defaults.get("fused") or hasattr(optimizer, "found_inf"):
                optimizer.found_inf = skip  # type: ignore[attr-defined]
                optimizer.step()
            elif not skip:
                optimizer.step()
        self.scaler.update()
        self.skips += skip
        self.skips[1] *= skip
        if self.skips.is_cpu:
            self.skipped_updates()

    def skipped_updates(self) -> int:
        """How many updates were skipped so far. Raises if the gradients have stopped being finite for good."""
        total, in_a_row = self.skips.tolist()
        if in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"the gradients of the last {in_a_row:.0f} updates were not finite, and none of them was applied. "
                "The last checkpoint is intact. Check the loss, lower the learning rate, or use --precision fp32"
            )
        return int(total)

    def state_dict(self) -> dict[str, Any]:
        self.skipped_updates()  # a run that has diverged must not replace its checkpoint
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"optimizers": optimizers, "scaler": self.scaler.state_dict(), "skips": self.skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            # Only moments are restored: settings come from the flags, which `--resume force` may have changed.
            settings = optimizer.state_dict()["param_groups"]
            if [group["params"] for group in settings] != [group["params"] for group in saved["param_groups"]]:
                raise ValueError("the optimiser now trains other parameters")
            if settings[0].get("amsgrad") and not saved["param_groups"][0].get("amsgrad"):
                raise ValueError("AMSGrad has no saved maxima")
            optimizer.load_state_dict({"state": saved["state"], "param_groups": settings})
        if state["scaler"] and self.scaler.is_enabled():
            self.scaler.load_state_dict(state["scaler"])
        self.skips.copy_(state["skips"])
