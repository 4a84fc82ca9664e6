"""Muon (Jordan et al. 2024), scaled to share a learning rate with Adam (Liu et al. 2025, arXiv 2502.16982)."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from common.precision import has_bf16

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


def adamw_and_muon(
    params: Iterable[Tensor], hidden: Iterable[Tensor], weight_decay: float, **adam: Any
) -> list[torch.optim.Optimizer]:
    """Muon for the matrices among `hidden`, if any, and AdamW for the rest. Only matrices decay."""
    for_muon = dict.fromkeys(param for param in hidden if param.ndim == 2 and param.requires_grad)
    rest = [param for param in params if param.requires_grad and param not in for_muon]
    groups = [
        {"params": [param for param in rest if param.ndim == 2], "weight_decay": weight_decay},
        {"params": [param for param in rest if param.ndim != 2], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, **adam)
    return [adamw, Muon(list(for_muon), lr=0.0, weight_decay=weight_decay)] if for_muon else [adamw]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, with decoupled weight decay. For hidden matrices; give the rest to Adam.

    Unlike `torch.optim.Muon` it stays in fp32 on a CPU, treats matrices of one shape together, and shares them out
    among the processes, which must all hold the same gradients.
    """

    found_inf: Tensor | None = None  # as for PyTorch's fused optimisers: where it is 1, `step` changes nothing

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float = 0.95, weight_decay: float = 0.0) -> None:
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
            go = stacks[0][0].new_ones(()) if self.found_inf is None else 1 - self.found_inf
            directions = [self._advance_momentum(params, go, group["momentum"]) for params in stacks]
            for params, updates in zip(stacks, _orthogonalize_together(directions), strict=True):
                wide = [_wide(param) for param in params]
                updates *= go * (-group["lr"] * ADAM_UPDATE_RMS * updates.size(2) ** 0.5)
                torch._foreach_mul_(params, 1 - go * (group["lr"] * group["weight_decay"]))
                torch._foreach_add_(wide, updates.unbind())

    def _advance_momentum(self, params: list[Tensor], go: Tensor, momentum: float) -> Tensor:
        for param in params:
            if "momentum" not in self.state[param]:
                self.state[param]["momentum"] = torch.zeros_like(_wide(param), memory_format=torch.contiguous_format)
        buffers = [self.state[param]["momentum"] for param in params]
        grads = torch.stack([_wide(param.grad) for param in params if param.grad is not None]).nan_to_num_(0, 0, 0)
        averages = torch.stack(buffers).lerp_(grads, go * (1 - momentum))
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
        mine = slice((dist.get_rank() - dealt) % dist.get_world_size(), None, dist.get_world_size())
        result[mine] = orthogonalize(stack[mine])
        dealt += len(stack)
    dist.all_reduce(flat)
    return results
