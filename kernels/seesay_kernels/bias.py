"""A learned bias that depends on how far a key is from its query."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class RelativeBias(NamedTuple):
    """Adds `table[head, R + clamp(key position - query position, -R, R)]` to each score."""

    table: Tensor  # [H, 2R + 1]
    query_positions: Tensor  # integers, [B or 1, Lq]
    key_positions: Tensor  # integers, [B or 1, Lk]


def t5_buckets(bidirectional: bool, buckets: int = 32, max_distance: int = 128) -> Tensor:
    """T5's bucket for each distance from `-max_distance` to `max_distance`.

    Farther keys share the outermost buckets, so `embedding(t5_buckets(...)).T` is a whole table.
    """
    distance = torch.arange(-max_distance, max_distance + 1)
    if bidirectional:
        buckets //= 2
        side, distance = (distance > 0) * buckets, distance.abs()
    else:
        side, distance = torch.zeros_like(distance), (-distance).clamp(min=0)
    exact = buckets // 2  # nearer than this, each distance has a bucket of its own
    share = torch.log(distance.clamp(min=exact) / exact) / math.log(max_distance / exact)
    coarse = (exact + (share * (buckets - exact)).long()).clamp(max=buckets - 1)
    return side + torch.where(distance < exact, distance, coarse)
