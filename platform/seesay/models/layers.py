"""Layers that the models share: attention over packed tokens, and the scaling of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from seesay.dialog import Dialog
from seesay_kernels import Adjacency, KeyLengths, RelativeBias, adjacency_attention, t5_buckets

Sees = Adjacency | KeyLengths

SAMPLE_DIALOGS = 512  # that `Standardize` is fitted to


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
        out = adjacency_attention(q, k, v, sees, self.heads.scale, bias=bias, dropout=dropout)
        return self.output(out.transpose(1, 2).flatten(2))


class LayerCache(NamedTuple):
    """Earlier tokens' keys and values, for a step that brings one token for each batch item."""

    keys: Tensor  # [B, H, capacity, D]
    values: Tensor
    positions: Tensor  # [B]: where the new token goes


class SelfAttention(Attention):
    def __init__(self, width: int, heads: Heads, dropout: float) -> None:
        super().__init__(width, heads, 3, dropout)

    def forward(
        self, x: Tensor, sees: Sees, bias: RelativeBias, cache: LayerCache | None = None
    ) -> Tensor:
        q, k, v = self.heads.split(self.project(x))
        if cache is not None:
            positions = cache.positions[:, None, None, None].expand_as(k)
            k, v = cache.keys.scatter_(2, positions, k), cache.values.scatter_(2, positions, v)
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


class Standardize(nn.Module):
    """Brings a frozen vision model's channels, whose scales differ, to mean 0 and variance 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def fit(self, dialogs: Sequence[Dialog], feature: str) -> None:
        rows = torch.from_numpy(np.concatenate([d.features[feature] for d in dialogs])).float()
        std, mean = torch.std_mean(rows, dim=0, correction=0)
        self.mean.copy_(mean)
        # A channel that is all but constant in the sample must not be blown up later.
        self.std.copy_(std.clamp(min=max(0.05 * float(std.mean()), 1e-6)))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows.float() - self.mean) / self.std
