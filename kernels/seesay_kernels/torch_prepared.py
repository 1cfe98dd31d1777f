"""Adjacency attention for inference on a CPU, with mask and bias worked out once for all layers.

It has no backward pass and no dropout, and keeps a number for each head and nearby pair of tokens.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seesay_kernels.adjacency import Adjacency
from seesay_kernels.bias import RelativeBias
from seesay_kernels.bits import TILE, tile_count, unpack
from seesay_kernels.problem import empty_token_major

EVERY = slice(None)


class Pane(NamedTuple):
    """Neighbouring queries with the keys that they see, as one dense problem."""

    queries: slice
    keys: slice | Tensor
    offsets: Tensor  # [B or 1, H or 1, queries, keys]: added to the scores


class PreparedAttention:
    def __init__(self, sees: Adjacency | Tensor, bias: RelativeBias | None = None) -> None:
        self.bias = bias
        if isinstance(sees, Adjacency) and sees.shape[0] != 1:
            sees = sees.to_dense()
        parts = _cut(sees) if isinstance(sees, Adjacency) else [(EVERY, EVERY, sees)]
        self.panes = [Pane(q, k, _offsets(q, k, seen, bias)) for q, k, seen in parts]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        dtype, q, k, v = q.dtype, q.float(), k.float(), v.float()
        if len(self.panes) == 1 and self.panes[0].queries is EVERY:
            out = F.scaled_dot_product_attention(q, k, v, self.panes[0].offsets, scale=scale)
            return out.to(dtype)
        out = empty_token_major(q).zero_()
        for queries, keys, offsets in self.panes:
            out[:, :, queries] = F.scaled_dot_product_attention(
                q[:, :, queries], _rows(k, keys), _rows(v, keys), offsets, scale=scale
            )
        return out.to(dtype)


def _cut(adjacency: Adjacency) -> Iterator[tuple[slice, slice | Tensor, Tensor]]:
    """Strips of queries, cut again wherever one packed sequence ends and the next begins."""
    strips = adjacency.spans[0, : tile_count(adjacency.query_count)].tolist()
    for strip, (start, _, end) in enumerate(strips):
        if start == end:
            continue
        top = strip * TILE
        tiles, order = adjacency.others[start:end].sort()
        places = (tiles[:, None] * TILE + torch.arange(TILE)).flatten()
        sees = unpack(adjacency.bits[start:end][order].T).flatten(1)[: adjacency.query_count - top]
        first, last = places[sees.byte().argmax(1)], (places * sees).amax(1).cummax(0).values
        cuts = (first[1:] > last[:-1]).nonzero()[:, 0] + 1
        for low, high in pairwise([0, *(cuts.tolist() if len(cuts) < 8 else ()), len(sees)]):
            seen = sees[low:high].any(0)
            if len(keys := places[seen]):
                run = slice(int(keys[0]), int(keys[-1]) + 1)
                whole = run.stop - run.start == len(keys)
                yield (
                    slice(top + low, top + high),
                    run if whole else keys,
                    sees[None, low:high, seen],
                )


def _offsets(
    queries: slice, keys: slice | Tensor, sees: Tensor, bias: RelativeBias | None
) -> Tensor:
    offsets = torch.where(sees, 0.0, -math.inf)[:, None]
    if bias is None:
        return offsets
    reach = bias.table.shape[1] // 2
    distances = bias.key_positions[:, None, keys] - bias.query_positions[:, queries, None]
    columns = (distances.clamp_(-reach, reach) + reach).long()
    table = bias.table.float().expand(len(columns), -1, -1)
    found = table.gather(2, columns.flatten(1)[:, None].expand(-1, table.shape[1], -1))
    return found.unflatten(2, columns.shape[1:]) + offsets


def _rows(x: Tensor, rows: slice | Tensor) -> Tensor:
    if isinstance(rows, slice):
        return x[:, :, rows]
    return x.transpose(1, 2).index_select(1, rows).transpose(1, 2)
