"""Attention over packed sequences, so that no other layer ever sees padding.

Shapes: N real tokens, B sequences, T the longest of them, H heads, E head size, P projections side by side,
K hypotheses of a sequence.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.dropout import dropout, is_plain_cpu, kept_mask

# On a CPU, batched products beat the flash kernel until the score matrices outgrow the cache.
LONGEST_PLAIN_ATTENTION = 256
NARROWEST_SOFTMAX = 16  # below the width of a vector register, it is six times slower


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Memory(NamedTuple):
    keys: Tensor  # (B, H, T, E)
    values: Tensor
    # (B, 1, 1 or queries, T), True where a query may look; or floats to add to the scores; None is causal
    mask: Tensor | None

    def select(self, rows: Tensor) -> "Memory":
        mask = None if self.mask is None else self.mask.index_select(0, rows)
        return Memory(self.keys.index_select(0, rows), self.values.index_select(0, rows), mask)


class Packed:
    """Sequences laid end to end, with the maps between that layout (N, ...) and the padded one (B, H, T, E)."""

    def __init__(
        self, sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device, causal: bool = False
    ) -> None:
        lengths = np.array([len(sequence) for sequence in sequences])
        real = np.arange(lengths.max()) < lengths[:, None]
        rows, columns = real.nonzero()
        token_at = np.zeros(real.shape, np.int64)  # padding borrows token 0, and is masked
        token_at[real] = np.arange(len(rows))
        ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int64, len(rows))
        self.ids = to_device(ids, device)  # (N,)
        self.rows = to_device(rows.copy(), device)  # (N,) the sequence of each token
        self.positions = to_device(columns.copy(), device)  # (N,) its place in that sequence
        self.real = to_device(real, device)  # (B, T)
        self.lengths = torch.from_numpy(lengths)  # (B,) on the host
        self.causal = causal
        self._token_at = to_device(token_at, device)
        self._maps: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def split_heads(self, x: Tensor, heads: int, parts: int = 1) -> tuple[Tensor, ...]:
        """(N, P * H * E) -> P tensors (B, H, T, E). Padding holds arbitrary finite values: mask it as a key."""
        to_padded, to_packed = self._row_maps(heads, parts)
        size = x.size(1) // (parts * heads)
        return tuple(
            part.view(self.real.size(0), heads, self.real.size(1), size)
            for part in _Pad.apply(x.reshape(-1, size), to_padded, to_packed)
        )

    def padded(self, x: Tensor) -> Tensor:
        """(N, width) -> (B, T, width), with padding as in `split_heads`."""
        return self.split_heads(x, 1)[0][:, 0]

    def merge_heads(self, x: Tensor) -> Tensor:
        """(B, H, T, E) -> (N, H * E)."""
        _, heads, _, size = x.shape
        to_padded, to_packed = self._row_maps(heads, 1)
        real = self.real[:, None, :].expand(-1, heads, -1).reshape(-1, 1)
        return _Pack.apply(x.reshape(-1, size), to_padded[0], to_packed, real).view(-1, heads * size)

    def memory(self, keys: Tensor, values: Tensor) -> Memory:
        """These tokens' keys and values, as their readers may see them."""
        return Memory(keys, values, None if self.causal else self.real[:, None, None, :])

    def _row_maps(self, heads: int, parts: int) -> tuple[Tensor, Tensor]:
        """Where each head-sized row comes from, when padding (P, B * H * T) and when packing (N * P * H,)."""
        if (heads, parts) in self._maps:
            return self._maps[heads, parts]
        count, longest = self.real.shape
        head = torch.arange(heads, device=self.ids.device)
        part = torch.arange(parts, device=self.ids.device)
        to_padded = (self._token_at[None, :, None, :] * parts + part[:, None, None, None]) * heads + head[:, None]
        block = (part[:, None] * count + self.rows[:, None, None]) * heads + head  # (N, P, H)
        maps = to_padded.flatten(1), (block * longest + self.positions[:, None, None]).flatten()
        if not torch.compiler.is_compiling():  # compiled code fuses this arithmetic instead
            self._maps[heads, parts] = maps
        return maps


class Beams:
    """The newest token of each hypothesis of a search, (B * K,), in the place of `Packed`.

    Each call of `memory` within a step has its own cache, so every step must make the same calls. Caches are never
    reordered. A sequence keeps those of all its hypotheses side by side, and `ancestry` lets each hypothesis see only
    its own forebears, so one product serves all K.
    """

    def __init__(self, first_ids: Tensor, prompt: Packed | None = None, cache: Sequence[Memory] = ()) -> None:
        """Start with one hypothesis each, (B,). After a `prompt`, `cache` has what its `memory` gave, call by call."""
        seen = first_ids.new_zeros(len(first_ids), 0, dtype=torch.bool) if prompt is None else prompt.real
        self.ids, self.positions = first_ids, seen.sum(1)
        self.ancestry = F.pad(seen, (0, 1), value=True)[:, None]  # (B, K, cached)
        self._past, self._present = list(cache), list[Memory]()

    def split_heads(self, x: Tensor, heads: int, parts: int = 1) -> tuple[Tensor, ...]:
        return x.view(*self.ancestry.shape[:2], parts, heads, -1).permute(2, 0, 3, 1, 4).unbind()  # (B, H, K, E)

    def merge_heads(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(len(self.ids), -1)

    def memory(self, keys: Tensor, values: Tensor) -> Memory:
        if self._past:
            past = self._past.pop(0)
            keys, values = torch.cat([past.keys, keys], dim=2), torch.cat([past.values, values], dim=2)
        self._present.append(Memory(keys, values, self.ancestry[:, None]))
        return self._present[-1]

    def advance(self, parents: Tensor, ids: Tensor, kept: Tensor | None) -> None:
        """Extend the hypotheses `parents` (B, K) by `ids` (B, K). If given, only the sequences `kept` go on."""
        itself = torch.eye(ids.size(1), dtype=torch.bool, device=ids.device).expand(len(ids), -1, -1)
        self.ancestry = torch.cat([self.ancestry.take_along_dim(parents[:, :, None], dim=1), itself], dim=2)
        positions = self.positions.view(len(ids), -1)[:, :1].expand_as(ids) + 1
        self._past, self._present = self._present, []
        if kept is not None:
            ids, positions, self.ancestry = ids[kept], positions[kept], self.ancestry[kept]
            self._past = [memory.select(kept) for memory in self._past]
        self.ids, self.positions = ids.flatten(), positions.flatten()


# Each real row moves to exactly one place, so both gradients are gathers too; autograd would use slow scatter-adds.
class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, to_padded: Tensor, to_packed: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(to_packed)
        return tuple(rows.index_select(0, index) for index in to_padded)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (to_packed,) = ctx.saved_tensors
        return (torch.cat(grads) if len(grads) > 1 else grads[0]).index_select(0, to_packed), None, None


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, to_padded: Tensor, to_packed: Tensor, real: Tensor) -> Tensor:
        ctx.save_for_backward(to_padded, real)
        return rows.index_select(0, to_packed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        to_padded, real = ctx.saved_tensors
        return grad.index_select(0, to_padded).mul_(real.to(grad.dtype)), None, None, None


def attend(queries: Tensor, memory: Memory, drop: float = 0.0, causal: bool = True) -> Tensor:
    """softmax(Q K^T / sqrt(E)) V on (B, H, T, E), by the device's fastest kernel. Each query must see some key.

    If not `causal`, a memory without a mask is seen whole.
    """
    keys, values, mask = memory
    causal, scale = causal and mask is None, queries.size(3) ** -0.5
    if queries.device.type != "cpu" or keys.size(2) > LONGEST_PLAIN_ATTENTION:
        return F.scaled_dot_product_attention(queries, keys, values, mask, drop, is_causal=causal)
    if causal:
        mask = torch.ones(queries.size(2), keys.size(2), dtype=torch.bool).tril()
    bias = mask if mask is None or mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
    if queries.requires_grad and is_plain_cpu(queries) and not torch.is_autocast_enabled("cpu"):
        return _Attend.apply(queries, keys, values, bias, drop)  # as below, only faster
    scores = queries @ keys.mT  # (B, H, queries, keys)
    scores = scores * scale if bias is None else torch.add(bias.to(scores.dtype), scores, alpha=scale)
    return dropout(scores.softmax(-1), drop) @ values


class _Attend(torch.autograd.Function):
    """Small products are three times slower with the second matrix transposed, which autograd would not avoid."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, drop: float) -> Tensor:
        shape, length, ctx.scale = queries.shape, keys.size(2), queries.size(3) ** -0.5
        queries, keys, values = (each.flatten(0, 1) for each in (queries, keys, values))  # (B * H, T, E)
        scores = _product(queries, _as_columns(keys), ctx.scale)
        if bias is not None or length < NARROWEST_SOFTMAX:
            added = F.pad(
                scores.new_zeros(length) if bias is None else bias, (0, scores.size(2) - length), value=-torch.inf
            )
            scores.unflatten(0, shape[:2]).add_(added)
        weights = scores.softmax(2)
        mask, ctx.gain = kept_mask(weights, drop) if drop else (None, 1.0)
        kept = weights if mask is None else mask.mul_(weights)
        ctx.save_for_backward(queries, keys, values, weights, kept)
        return _product(kept[..., :length], values, ctx.gain).unflatten(0, shape[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, weights, kept = ctx.saved_tensors
        batch, length, grad = grad.shape[:2], keys.size(1), grad.flatten(0, 1)
        # With g = kept * d kept, d scores = g - weights * sum(g).
        of_scores = _product(grad, _as_columns(values), ctx.gain).mul_(kept)
        of_scores = of_scores.addcmul_(weights, of_scores.sum(2, keepdim=True), value=-1)[..., :length]
        grads = (
            _product(of_scores, keys, ctx.scale),
            _product(of_scores.mT, queries, ctx.scale),
            _product(kept[..., :length].mT, grad, ctx.gain),
            of_scores if ctx.needs_input_grad[3] else None,  # autograd sums it to the bias's shape
        )
        return *(None if each is None else each.unflatten(0, batch) for each in grads), None


def _product(left: Tensor, right: Tensor, factor: float) -> Tensor:
    return left.new_empty(*left.shape[:2], right.size(2)).baddbmm_(left, right, beta=0, alpha=factor)


def _as_columns(x: Tensor) -> Tensor:
    """(n, T, E) -> (n, E, T), contiguous, and with zeros up to the narrowest softmax."""
    missing = NARROWEST_SOFTMAX - x.size(1)
    return F.pad(x.mT, (0, missing)) if missing > 0 else x.mT.contiguous()
