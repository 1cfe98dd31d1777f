"""Adjacency attention on a CPU: PyTorch's fused kernel on dense rectangles.

Mask and bias are worked out once for all layers, as a number for each head and nearby pair of
tokens. There is no dropout, and no gradient for the bias.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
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

MOST_TILES = 40  # that a strip meets on average, so that memory stays linear in the length
MOST_TILES_IN_TRAINING = 8  # where every layer keeps a copy of each rectangle's keys
EVERY = slice(None)
NOTHING = slice(0, 1), slice(0, 1), torch.full((1, 1, 1, 1), -math.inf)  # a rectangle with no edge

Cut = tuple[slice, slice | Tensor, Tensor]  # queries, keys, and who sees whom among them

_sdpa = partial(F.scaled_dot_product_attention, enable_gqa=True)
_prepared = WeakIdKeyDictionary()  # by adjacency, for as long as it lives


class Rectangle(NamedTuple):
    """Neighbouring queries with the keys that they see, as one dense problem."""

    queries: slice
    keys: slice | Tensor
    offsets: Tensor  # [B or 1, H or 1, queries, keys]: added to the scores


def fits(sees: Adjacency | KeyLengths, bias: RelativeBias | None) -> bool:
    if (training := torch.is_grad_enabled()) and bias and bias.table.requires_grad:
        return False
    most = MOST_TILES_IN_TRAINING if training else MOST_TILES
    return isinstance(sees, KeyLengths) or 0 < len(sees.others) <= most * sees.spans.numel() // 3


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
    if rectangles[0].queries is EVERY:
        return _sdpa(q, k, v, rectangles[0].offsets, scale=scale).to(dtype)
    queries, keys, offsets = zip(*rectangles, strict=True)
    problems = zip(_parts(q, queries), _parts(k, keys), _parts(v, keys), offsets, strict=True)
    # Token-major, so that joining the heads copies nothing.
    out = torch.cat([_sdpa(*each, scale=scale).transpose(1, 2) for each in problems], 1).to(dtype)
    if out.shape[1] < q.shape[2]:  # some queries see nothing
        out = out.new_zeros(q.transpose(1, 2).shape).index_copy(1, _indices(queries), out)
    return out.transpose(1, 2)


@torch.inference_mode(False)  # or a later training step could not use what is cached
@torch.no_grad()
def _rectangles(sees: Adjacency | KeyLengths, bias: RelativeBias | tuple[()]) -> list[Rectangle]:
    """The bias is compared by value: its table may be a weight that training changes in place."""
    then, rectangles = _prepared.get(sees, (None, []))
    if then is None or len(then) != len(bias) or not all(map(torch.equal, then, bias)):
        parts = _joined(_cut(sees))
        rectangles = [Rectangle(q, k, _offsets(q, k, seen, bias or None)) for q, k, seen in parts]
        rectangles = rectangles or [Rectangle(*NOTHING)]
        _prepared[sees] = [part.clone() for part in bias], rectangles
    return rectangles


def _cut(adjacency: Adjacency | KeyLengths) -> Iterator[Cut]:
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


def _joined(cuts: Iterable[Cut]) -> list[Cut]:
    """Neighbours that see the same run of keys become one, as in cross-attention."""
    joined: list[Cut] = []
    for queries, keys, sees in cuts:
        match joined:
            case [*_, (above, slice() as run, seen)] if above.stop == queries.start and run == keys:
                joined[-1] = slice(above.start, queries.stop), run, torch.cat([seen, sees], 1)
            case _:
                joined.append((queries, keys, sees))
    return joined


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


def _parts(x: Tensor, rows: Sequence[slice | Tensor]) -> Iterable[Tensor]:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return (x[:, :, each] if isinstance(each, slice) else _gather(x, each) for each in rows)
    # All at once, since each part's gradient would be as large as `x`.
    sizes = [each.stop - each.start if isinstance(each, slice) else len(each) for each in rows]
    return _gather(x, _indices(rows)).split(sizes, 2)


def _indices(rows: Sequence[slice | Tensor]) -> Tensor:
    return torch.cat([torch.arange(r.start, r.stop) if isinstance(r, slice) else r for r in rows])


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    return x.transpose(1, 2).index_select(1, rows).transpose(1, 2)
