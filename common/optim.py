"""Muon (Jordan et al. 2024), scaled to share a learning rate with Adam (Liu et al. 2025, arXiv 2502.16982)."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from common.devices import has_bf16

# The quintic a s + b s^3 + c s^5, applied five times, takes singular values in (0.002, 1] to about 1.
QUINTIC = 3.4445, -4.7750, 2.0315
ITERATIONS = 5
ADAM_UPDATE_RMS = 0.2


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration on a stack (M, rows, columns) with rows <= columns."""
    a, b, c = QUINTIC
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if has_bf16(x.device) else x
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = polynomial @ x
    return x.to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, with decoupled weight decay. For hidden matrices; give the rest to Adam.

    Unlike `torch.optim.Muon` it stays in fp32 on a CPU, treats matrices of one shape together, and shares them out
    among the processes, which must all hold the same gradients.
    """

    # As with PyTorch's fused optimisers, `step` changes nothing if `found_inf` is 1, and the host need not look.
    found_inf: Tensor | None = None

    def __init__(self, params: Iterable[Any], lr: float, momentum: float = 0.95, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape: dict[tuple[int, ...], list[Tensor]] = {}
            for param in group["params"]:
                if param.grad is not None:
                    by_shape.setdefault(tuple(sorted(param.shape)), []).append(param)
            stacks = list(by_shape.values())
            if not stacks:
                continue
            applied = stacks[0][0].new_ones(()) if self.found_inf is None else 1 - self.found_inf  # 1 or 0
            directions = [self._advance_momentum(params, applied, group["momentum"]) for params in stacks]
            for params, updates in zip(stacks, _orthogonalize_together(directions), strict=True):
                # An orthogonal matrix has the RMS 1 / sqrt(columns).
                updates *= applied * (-group["lr"] * ADAM_UPDATE_RMS * updates.size(2) ** 0.5)
                torch._foreach_mul_(params, 1 - applied * (group["lr"] * group["weight_decay"]))
                torch._foreach_add_([_wide(param) for param in params], updates.unbind())

    def _advance_momentum(self, params: list[Tensor], applied: Tensor, momentum: float) -> Tensor:
        """Returns the Nesterov directions, (M, rows, columns)."""
        for param in params:
            if "momentum" not in self.state[param]:
                self.state[param]["momentum"] = torch.zeros_like(_wide(param), memory_format=torch.contiguous_format)
        buffers = [self.state[param]["momentum"] for param in params]
        grads = torch.stack([_wide(param.grad) for param in params if param.grad is not None]).nan_to_num_(0, 0, 0)
        averages = torch.stack(buffers).lerp_(grads, applied * (1 - momentum))
        torch._foreach_copy_(buffers, averages.unbind())
        return grads.lerp_(averages, momentum)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.size(0) > matrix.size(1) else matrix


def _orthogonalize_together(stacks: list[Tensor]) -> list[Tensor]:
    """Each process does its share of every stack; one sum hands everyone all the results."""
    if not dist.is_initialized():
        return [orthogonalize(stack) for stack in stacks]
    sizes = [stack.numel() for stack in stacks]
    flat = stacks[0].new_zeros(sum(sizes))
    results = [part.view_as(stack) for part, stack in zip(flat.split(sizes), stacks, strict=True)]
    dealt = 0
    for result, stack in zip(results, stacks, strict=True):
        local = slice((dist.get_rank() - dealt) % dist.get_world_size(), None, dist.get_world_size())
        result[local] = orthogonalize(stack[local])
        dealt += len(stack)
    dist.all_reduce(flat)
    return results
