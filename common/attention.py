"""Attention over packed sequences, so that no other layer ever sees padding.

Shapes: N real tokens; B sequences; H heads; E head size; Q queries and S keys of a sequence.
In training, Q counts a sequence's positions. In search it counts its hypotheses, which are all at one position, and S
runs over the past tokens of all of them. So take positions from `query_positions` and `KeyValues.positions`, never
from `arange`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.devices import to_device
from common.dropout import dropout

# The flash kernel of a CPU has no dropout. Plain products are as fast until the scores outgrow the cache.
LONGEST_PLAIN_ATTENTION = 256


class KeyValues(NamedTuple):
    """What queries attend to. In search, this is the KV cache."""

    keys: Tensor  # (B, H, S, E)
    values: Tensor  # (B, H, S, E)
    positions: Tensor  # (B, S) the place of each key in its sequence
    mask: Tensor | None = None  # (B, 1, 1 or Q, S), True where a query may look; None hides nothing
    causal: bool = False  # query i also sees no key after key i

    def select(self, rows: Tensor) -> "KeyValues":
        """Those of some of the sequences."""
        keys = self.keys.index_select(0, rows)
        values = self.values.index_select(0, rows)
        mask = None if self.mask is None else self.mask[rows]
        return KeyValues(keys, values, self.positions[rows], mask, self.causal)


def attend(queries: Tensor, key_values: KeyValues, drop: float = 0.0, bias: Tensor | None = None) -> Tensor:
    """softmax(Q K^T / sqrt(E) + bias) V, (B, H, Q, E) -> (B, H, Q, E). Each query must see some key.

    `bias` broadcasts to (B, H, Q, S). Padding and the future stay hidden, whatever it holds.
    """
    keys, values, _, mask, causal = key_values
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError("a mask holds booleans; give numbers to `attend` as its `bias`")
    if bias is not None and bias.dtype == torch.bool:
        raise TypeError("a bias holds numbers; put booleans in the `mask` of the keys and values")
    plain = queries.is_cpu and keys.size(2) <= LONGEST_PLAIN_ATTENTION
    if not plain and bias is None and not (causal and mask is not None):
        return F.scaled_dot_product_attention(queries, keys, values, mask, drop, is_causal=causal)

    if causal:
        past = torch.ones(queries.size(2), keys.size(2), dtype=torch.bool, device=queries.device).tril()
        mask = past if mask is None else mask & past
    if mask is not None:
        bias = torch.where(mask, 0.0 if bias is None else bias, -torch.inf)
    if bias is not None:
        bias = bias.to(queries.dtype)
    if not plain:
        return F.scaled_dot_product_attention(queries, keys, values, bias, drop)

    with torch.autocast("cpu", enabled=False):  # these shapes never repeat, which makes 16 bits slow (cpu_bf16.py)
        exact = torch.promote_types(queries.dtype, torch.float32)
        scale = queries.size(3) ** -0.5
        scores = queries.to(exact) @ keys.to(exact).mT  # (B, H, Q, S)
        scores = scores * scale if bias is None else torch.add(bias, scores, alpha=scale)
        return (dropout(scores.softmax(-1), drop) @ values.to(exact)).to(values.dtype)


class Packed:
    """Sequences laid end to end, with the maps between that layout (N, ...) and the padded one (B, H, Q, E)."""

    def __init__(
        self, sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device, causal: bool = False
    ) -> None:
        lengths = np.array([len(sequence) for sequence in sequences])
        real = np.arange(lengths.max()) < lengths[:, None]
        rows, positions = real.nonzero()
        token_at = np.zeros(real.shape, np.int64)  # padding borrows token 0, and is masked
        token_at[real] = np.arange(len(rows))
        ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int64, len(rows))
        self.ids = to_device(ids, device)  # (N,)
        self.rows = to_device(rows.copy(), device)  # (N,) the sequence of each token
        self.positions = to_device(positions.copy(), device)  # (N,) its place in that sequence
        self.real = to_device(real, device)  # (B, Q)
        self.query_positions = to_device(np.indices(real.shape)[1], device)  # (B, Q)
        self.lengths = torch.from_numpy(lengths)  # (B,) on the host
        self.causal = causal
        self._token_at = to_device(token_at, device)  # (B, Q)
        self._maps: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def split_heads(self, x: Tensor, heads: int, parts: int = 1) -> tuple[Tensor, ...]:
        """(N, parts * H * E) -> `parts` tensors (B, H, Q, E). Padding holds finite values: mask it as a key."""
        sequences, longest = self.real.shape
        head_size = x.size(1) // (parts * heads)
        padded_parts = _Pad.apply(x.reshape(-1, head_size), *self._row_maps(heads, parts))
        return tuple(part.view(sequences, heads, longest, head_size) for part in padded_parts)

    def padded(self, x: Tensor) -> Tensor:
        """(N, width) -> (B, Q, width), with padding as in `split_heads`."""
        return self.split_heads(x, 1)[0][:, 0]

    def merge_heads(self, x: Tensor) -> Tensor:
        """(B, H, Q, E) -> (N, H * E)"""
        _, heads, _, head_size = x.shape
        to_padded, to_packed = self._row_maps(heads, 1)
        real = self.real[:, None, :].expand(-1, heads, -1).reshape(-1, 1)
        return _Pack.apply(x.reshape(-1, head_size), to_padded[0], to_packed, real).view(-1, heads * head_size)

    def key_values(self, keys: Tensor, values: Tensor) -> KeyValues:
        """These tokens' keys and values (B, H, S, E), with what hides padding or the future."""
        mask = None if self.causal else self.real[:, None, None, :]  # padding lies in every real token's future
        return KeyValues(keys, values, self.query_positions, mask, self.causal)

    def _row_maps(self, heads: int, parts: int) -> tuple[Tensor, Tensor]:
        """Where each head-sized row comes from, when padding (parts, B * H * Q) and when packing (N * parts * H,)."""
        if (heads, parts) in self._maps:
            return self._maps[heads, parts]
        sequences, longest = self.real.shape
        head = torch.arange(heads, device=self.ids.device)
        part = torch.arange(parts, device=self.ids.device)
        to_padded = (self._token_at[None, :, None, :] * parts + part[:, None, None, None]) * heads + head[:, None]
        block = (part[:, None] * sequences + self.rows[:, None, None]) * heads + head  # (N, parts, H)
        maps = to_padded.flatten(1), (block * longest + self.positions[:, None, None]).flatten()
        if not torch.compiler.is_compiling():  # compiled code fuses this arithmetic instead
            self._maps[heads, parts] = maps
        return maps


class Beams:
    """The newest token of each hypothesis of a search, in the place of `Packed`: N = B * Q.

    Each call of `key_values` within a step has its own cache, so every step must make the same calls. Caches are never
    reordered. A sequence keeps those of all its hypotheses side by side, and `ancestry` lets each hypothesis see only
    its own past, so one product serves them all.
    """

    def __init__(self, first_ids: Tensor, prompt: Packed | None = None, cache: Sequence[KeyValues] = ()) -> None:
        """Start with one hypothesis each, (B,). After a `prompt`, `cache` is what its `key_values` gave, in order."""
        seen = first_ids.new_zeros(len(first_ids), 0, dtype=torch.bool) if prompt is None else prompt.real
        self.ids = first_ids  # (N,)
        self.query_positions = seen.sum(1, keepdim=True)  # (B, Q)
        self.ancestry = F.pad(seen, (0, 1), value=True)[:, None]  # (B, Q, S)
        self._past = list(cache)
        self._present: list[KeyValues] = []

    @property
    def positions(self) -> Tensor:
        return self.query_positions.flatten()  # (N,)

    @property
    def rows(self) -> Tensor:
        return torch.arange(len(self.ids), device=self.ids.device) // self.ancestry.size(1)  # (N,)

    def split_heads(self, x: Tensor, heads: int, parts: int = 1) -> tuple[Tensor, ...]:
        return x.view(*self.query_positions.shape, parts, heads, -1).permute(2, 0, 3, 1, 4).unbind()

    def merge_heads(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(len(self.ids), -1)

    def key_values(self, keys: Tensor, values: Tensor) -> KeyValues:
        """The cache, with the newest tokens' keys and values (B, H, Q, E) added."""
        positions = self.query_positions
        if self._past:
            past = self._past.pop(0)
            keys = torch.cat([past.keys, keys], dim=2)
            values = torch.cat([past.values, values], dim=2)
            positions = torch.cat([past.positions, positions], dim=1)
        self._present.append(KeyValues(keys, values, positions, self.ancestry[:, None]))
        return self._present[-1]

    def advance(self, parents: Tensor, ids: Tensor, kept: Tensor | None) -> None:
        """Extend the hypotheses `parents` (B, Q) by `ids` (B, Q). If given, only the sequences `kept` go on."""
        inherited = self.ancestry.take_along_dim(parents[:, :, None], dim=1)
        itself = torch.eye(ids.size(1), dtype=torch.bool, device=ids.device).expand(len(ids), -1, -1)
        self.ancestry = torch.cat([inherited, itself], dim=2)
        self.query_positions = self.query_positions[:, :1].expand_as(ids) + 1
        self._past = self._present
        self._present = []
        if kept is not None:
            ids = ids[kept]
            self.ancestry = self.ancestry[kept]
            self.query_positions = self.query_positions[kept]
            self._past = [cache.select(kept) for cache in self._past]
        self.ids = ids.flatten()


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
