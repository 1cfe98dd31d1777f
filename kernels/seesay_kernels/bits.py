"""Boolean tiles as int64 words. A word is a row of a tile, and bit j is its column j."""

import torch
from torch import Tensor

TILE = 64


def tile_count(length: int) -> int:
    return (length + TILE - 1) // TILE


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
    # Put each 8×8 block in one word, flip it in three swaps, then swap the blocks' places.
    blocks = _permute_bytes(tiles, 1, 3, 2)
    for shift, mask in ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0xF0F0F0F0)):
        swapped = (blocks ^ (blocks >> shift)) & mask
        blocks = blocks ^ swapped ^ (swapped << shift)
    return _permute_bytes(blocks, 2, 3, 1)


def _permute_bytes(tiles: Tensor, *axes: int) -> Tensor:
    octets = tiles.contiguous().view(torch.int8).view(-1, 8, 8, 8).permute(0, *axes)
    return octets.reshape(-1, TILE * 8).view(torch.int64)
