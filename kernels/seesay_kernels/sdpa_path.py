"""Adjacency attention for inference on a CPU: PyTorch's fused kernel on dense rectangles.

Mask and bias are worked out once for all layers, as a number for each head and nearby pair of
tokens. There is no backward pass and no dropout.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seesay_kernels.adjacency import Adjacency, KeyLengths
from seesay_kernels.bias import RelativeBias
from seesay_kernels.bits import TILE, tile_count, unpack
from seesay_kernels.problem import empty_token_major

MOST_TILES = 40  # that a strip meets on average, so that memory stays linear in the length
EVERY = slice(None)

_sdpa = partial(F.scaled_dot_product_attention, enable_gqa=True)
_prepared = WeakIdKeyDictionary()  # by adjacency, for as long as it lives


class Rectangle(NamedTuple):
    """Neighbouring queries with the keys that they see, as one dense problem."""

    queries: slice
    keys: slice | Tensor
    offsets: Tensor  # [B or 1, H or 1, queries, keys]: added to the scores


def fits(sees: Adjacency | KeyLengths) -> bool:
    return isinstance(sees, KeyLengths) or len(sees.others) <= MOST_TILES * sees.spans.numel() // 3


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sees: Adjacency | KeyLengths,
    scale: float,
    bias: RelativeBias | None,
) -> Tensor:
    dtype, q, k, v = q.dtype, q.float(), k.float(), v.float()
    rectangles = _rectangles(sees, bias or ())
    if len(rectangles) == 1 and rectangles[0].queries is EVERY:
        return _sdpa(q, k, v, rectangles[0].offsets, scale=scale).to(dtype)
    out = empty_token_major(q).zero_()
    for queries, keys, offsets in rectangles:
        out[:, :, queries] = _sdpa(
            q[:, :, queries], _rows(k, keys), _rows(v, keys), offsets, scale=scale
        )
    return out.to(dtype)


def _rectangles(sees: Adjacency | KeyLengths, bias: RelativeBias | tuple[()]) -> list[Rectangle]:
    """The bias is compared by value: its table may be a weight that training changes in place."""
    then, rectangles = _prepared.get(sees, (None, []))
    if then is None or len(then) != len(bias) or not all(map(torch.equal, then, bias)):
        parts = _cut(sees)
        rectangles = [Rectangle(q, k, _offsets(q, k, seen, bias or None)) for q, k, seen in parts]
        _prepared[sees] = [part.clone() for part in bias], rectangles
    return rectangles


def _cut(adjacency: Adjacency | KeyLengths) -> Iterator[tuple[slice, slice | Tensor, Tensor]]:
    """Strips of queries, cut again wherever one packed sequence ends and the next begins."""
    if isinstance(adjacency, KeyLengths) or adjacency.shape[0] != 1:
        yield EVERY, EVERY, adjacency.to_dense()
        return
    strips = adjacency.spans[0, : tile_count(adjacency.query_count)].tolist()
    for strip, (start, _, end) in enumerate(strips):
        if start == end:
            continue
        top = strip * TILE
        tiles, order = adjacency.others[start:end].sort()
        indices = (tiles[:, None] * TILE + torch.arange(TILE)).flatten()
        sees = unpack(adjacency.bits[start:end][order].T).flatten(1)[: adjacency.query_count - top]
        first, last = indices[sees.byte().argmax(1)], (indices * sees).amax(1).cummax(0).values
        cuts = (first[1:] > last[:-1]).nonzero()[:, 0] + 1
        for low, high in pairwise([0, *(cuts.tolist() if len(cuts) < 8 else ()), len(sees)]):
            seen = sees[low:high].any(0)
            if len(keys := indices[seen]):
                run = slice(int(keys[0]), int(keys[-1]) + 1)
                whole = run.stop - run.start == len(keys)
                rows = slice(top + low, top + high)
                yield rows, run if whole else keys, sees[None, low:high, seen]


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
