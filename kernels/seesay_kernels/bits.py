"""Boolean tiles as int64 words. A word is a row of a tile, and bit j is its column j."""

import torch
from torch import Tensor

TILE = 64


def tile_count(length: int) -> int:
    return (length + TILE - 1) // TILE


def lowest(counts: Tensor) -> Tensor:
    """Words with their lowest `counts` bits set: none if that is below 0, all if it is above 63."""
    return ~(-1 << counts.clamp(0, TILE))  # PyTorch defines a shift by 64 to give 0


def pack(flags: Tensor) -> Tensor:
    """bool [..., 64 n] → int64 [..., n]"""
    # The product gathers the low bits of a word's eight bytes into its top byte.
    octets = (flags.contiguous().view(torch.int64) * 0x0102040810204080) >> 56
    return octets.to(torch.int8).view(torch.int64)


def unpack(words: Tensor, count: int = TILE) -> Tensor:
    """int64 [...] → bool [..., count], from the lowest bit"""
    return words[..., None] & (1 << torch.arange(count, device=words.device)) != 0


def transpose(tiles: Tensor) -> Tensor:
    """Swap the rows and columns of each tile: int64 [T, 64] → int64 [T, 64]"""
    rows = tiles.T.clone(memory_format=torch.contiguous_format)  # long inner loops are faster
    # Swap the upper right and lower left quarters of each tile, then of each quarter, and so on.
    half, left_columns = TILE // 2, 0xFFFFFFFF
    while half:
        upper, lower = rows.view(TILE // 2 // half, 2, half, len(tiles)).unbind(1)
        change = (upper >> half).bitwise_xor_(lower).bitwise_and_(left_columns)
        lower ^= change
        upper ^= change << half
        half //= 2
        left_columns ^= left_columns << half
    return rows.T
