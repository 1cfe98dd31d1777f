"""What both backends are given, and the tensors that they fill."""

from typing import NamedTuple

from torch import Tensor

DECODING_QUERIES = 16  # up to so many queries for each batch item take the decoding path


class Problem(NamedTuple):
    q: Tensor  # [B, H, Lq, D]
    k: Tensor  # [B, H or a divisor, Lk, D]
    v: Tensor
    table: Tensor | None  # [H, 2R + 1], contiguous
    spans: Tensor  # these three are the adjacency
    others: Tensor
    bits: Tensor
    query_positions: Tensor | None  # [B or 1, Lq], contiguous
    key_positions: Tensor | None
    seed: Tensor | None  # None without dropout
    scale: float
    dropout: float


def empty_token_major(like: Tensor) -> Tensor:
    """[B, H, L, D] stored as [B, L, H, D], so that joining the heads copies nothing."""
    _, heads, length, size = like.shape
    return like.new_empty_strided(like.shape, (length * heads * size, size, heads * size, 1))
