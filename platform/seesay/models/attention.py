"""Attention layers over packed tokens, shared by T5 and the cross-modulation blocks."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from seesay_kernels import Adjacency, RelativeBias, adjacency_attention, t5_buckets
from seesay_kernels.torch_prepared import PreparedAttention

Sees = Adjacency | Tensor  # or bool [B or 1, Lq, Lk]

_prepared = WeakIdKeyDictionary()  # by adjacency, for as long as it lives


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sees: Sees,
    scale: float | None = None,
    *,
    bias: RelativeBias | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`adjacency_attention`. For inference on a CPU, layers share the work on `sees` and `bias`."""
    if dropout or not q.is_cpu or torch.is_grad_enabled() or q.dtype == torch.float64:
        return adjacency_attention(q, k, v, sees, scale, bias=bias, dropout=dropout)
    prepared = _prepared.get(sees)
    if prepared is None or prepared.bias is not bias:
        prepared = _prepared[sees] = PreparedAttention(sees, bias)
    return prepared(q, k, v, scale)


@dataclass(frozen=True)
class Heads:
    count: int
    size: int
    scale: float | None = None  # 1/√size unless given

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """[B, L, n × H × D] → n of [B, H, L, D]"""
        parts = x.unflatten(2, (-1, self.count, self.size)).unbind(2)
        return tuple(part.transpose(1, 2) for part in parts)


class Attention(nn.Module):
    """What both kinds share. `project` gives q, k and v if `parts` is 3, and q alone if 1."""

    def __init__(self, width: int, heads: Heads, parts: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.project = nn.Linear(width, parts * heads.count * heads.size, bias=False)
        self.output = nn.Linear(heads.count * heads.size, width, bias=False)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sees: Sees, bias: RelativeBias | None = None
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        out = attention(q, k, v, sees, self.heads.scale, bias=bias, dropout=dropout)
        return self.output(out.transpose(1, 2).flatten(2))


class Cache(NamedTuple):
    """Earlier tokens' keys and values, for a step that brings one token for each batch item."""

    keys: Tensor  # [B, H, capacity, D]
    values: Tensor
    places: Tensor  # [B]: where the new token goes


class SelfAttention(Attention):
    def __init__(self, width: int, heads: Heads, dropout: float) -> None:
        super().__init__(width, heads, 3, dropout)

    def forward(
        self, x: Tensor, sees: Sees, bias: RelativeBias, cache: Cache | None = None
    ) -> Tensor:
        q, k, v = self.heads.split(self.project(x))
        if cache is not None:
            places = cache.places[:, None, None, None].expand_as(k)
            k, v = cache.keys.scatter_(2, places, k), cache.values.scatter_(2, places, v)
        return self.attend(q, k, v, sees, bias)


class CrossAttention(Attention):
    def __init__(self, width: int, heads: Heads, dropout: float) -> None:
        super().__init__(width, heads, 1, dropout)
        self.project_source = nn.Linear(width, 2 * heads.count * heads.size, bias=False)

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, ...]:
        return self.heads.split(self.project_source(source))

    def forward(self, x: Tensor, k: Tensor, v: Tensor, sees: Sees) -> Tensor:
        (q,) = self.heads.split(self.project(x))
        return self.attend(q, k, v, sees)


class PositionBias(nn.Module):
    """T5's learned bias for each head and bucket of distances."""

    buckets: Tensor

    def __init__(
        self, heads: int, bidirectional: bool, buckets: int = 32, reach: int = 128
    ) -> None:
        super().__init__()
        self.table = nn.Embedding(buckets, heads)
        self.register_buffer("buckets", t5_buckets(bidirectional, buckets, reach), persistent=False)

    def forward(self, query_positions: Tensor, key_positions: Tensor) -> RelativeBias:
        table = self.table(self.buckets).T.contiguous().float()
        return RelativeBias(table, query_positions, key_positions)
