"""Which keys each query sees, packed once for all layers and both passes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from seesay_kernels.bits import TILE, lowest, pack, tile_count, transpose, unpack


@dataclass(frozen=True, eq=False)
class Adjacency:
    """A boolean [B, Lq, Lk] matrix as lists of 64×64 tiles.

    A *strip* is 64 queries or 64 keys. Each strip lists the strips of the other kind that it
    meets: first in partial tiles, then in full ones. The query strips come before the key strips,
    so each tile is listed twice, the second time transposed.
    """

    spans: Tensor  # int32 [B, strips, 3]: where a strip's partial, full and empty entries start
    others: Tensor  # int32 [entries]: the strip that is met
    bits: Tensor  # int64 [entries, 64]: for each member of the strip, whom it meets there
    query_count: int
    key_count: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.spans.shape[0], self.query_count, self.key_count

    @property
    def device(self) -> torch.device:
        return self.bits.device

    def to(self, device: torch.device | str) -> Self:
        return replace(
            self,
            spans=self.spans.to(device),
            others=self.others.to(device),
            bits=self.bits.to(device),
        )

    @classmethod
    def from_dense(cls, sees: Tensor) -> Self:
        """From bool [B, Lq, Lk], True where a query sees a key. It never waits for the GPU."""
        if sees.dtype != torch.bool or sees.ndim != 3:
            raise ValueError(
                f"adjacency must be bool [B or 1, Lq, Lk], not {sees.dtype} {list(sees.shape)}"
            )
        spans, others, bits = _pack_dense(sees)
        return cls(spans, others, bits, sees.shape[1], sees.shape[2])

    @classmethod
    def from_edges(
        cls, queries: Tensor, keys: Tensor, query_count: int, key_count: int | None = None
    ) -> Self:
        """`queries[e]` sees `keys[e]`. Edges have a direction, and may repeat."""
        key_count = query_count if key_count is None else key_count
        queries = _indices("queries", queries, 0, query_count)
        keys = _indices("keys", keys, 0, key_count)
        if queries.shape != keys.shape:
            raise ValueError(f"{len(queries)} queries do not pair with {len(keys)} keys")
        edges = (queries * key_count + keys).unique()
        queries, keys = edges // key_count, edges % key_count
        return cls._from_words(queries, keys // TILE, 1 << keys % TILE, query_count, key_count)

    @classmethod
    def from_ranges(cls, starts: Tensor, ends: Tensor, key_count: int) -> Self:
        """Query i sees the keys from `starts[i]` up to, but not including, `ends[i]`."""
        starts = _indices("starts", starts, 0, key_count + 1)
        ends = _indices("ends", ends, 0, key_count + 1)
        if starts.shape != ends.shape:
            raise ValueError(f"{len(starts)} starts do not pair with {len(ends)} ends")
        query_count, down, across = len(starts), tile_count(len(starts)), tile_count(key_count)
        starts, ends = (F.pad(x, (0, -query_count % TILE)).view(down, TILE) for x in (starts, ends))

        blind = ends <= starts
        first = starts.masked_fill(blind, key_count).amin(1) // TILE
        last = (ends.masked_fill(blind, 0).amax(1) - 1) // TILE
        rows, columns = _runs(first, (last + 1 - first).clamp(min=0))
        corner = columns[:, None] * TILE
        bits = lowest(ends[rows] - corner) & ~lowest(starts[rows] - corner)
        tiles = _list_tiles(rows * across + columns, bits, 1, down, across)
        return cls(*tiles, query_count, key_count)

    @classmethod
    def from_segments(
        cls, query_ids: Tensor, key_ids: Tensor | None = None, *, causal: bool = False
    ) -> Self:
        """A query sees the keys with its id; if `causal`, only up to its own index.

        A negative id marks padding, which sees nothing and is not seen.
        """
        query_ids = _indices("query_ids", query_ids)
        key_ids = query_ids if key_ids is None else _indices("key_ids", key_ids)
        if (key_ids.diff() >= 0).all():  # as in packed text
            starts = torch.searchsorted(key_ids, query_ids.clamp(min=0))
            ends = torch.searchsorted(key_ids, query_ids, right=True)
            if causal:
                ends = ends.minimum(_arange(len(ends), ends) + 1)
            return cls.from_ranges(starts, ends, len(key_ids))

        # One word for each segment in each strip of keys, sorted by segment.
        strips = tile_count(len(key_ids))
        keys = (key_ids >= 0).nonzero()[:, 0]
        pairs, pair = (key_ids[keys] * strips + keys // TILE).unique(return_inverse=True)
        words = torch.zeros_like(pairs).index_add_(0, pair, 1 << keys % TILE)

        # Each query takes all the words of its segment.
        first = torch.searchsorted(pairs, query_ids * strips)
        counts = torch.searchsorted(pairs, (query_ids + 1) * strips) - first
        queries, taken = _runs(first, counts)
        words, key_strips = words[taken], pairs[taken] % strips
        if causal:
            words &= lowest(queries + 1 - key_strips * TILE)
        return cls._from_words(queries, key_strips, words, len(query_ids), len(key_ids))

    @classmethod
    def from_parents(cls, parents: Tensor, first_query: int = 0) -> Self:
        """A node of a forest sees itself and its ancestors. A root's parent is -1.

        The nodes before `first_query` are only keys, as those of a cached prefix are.
        """
        parents = _indices("parents", parents, -1, len(parents))
        size = len(parents)
        nodes = _arange(size, parents)
        if (parents >= nodes).any():
            raise ValueError("parents must come before their children")
        if not 0 <= first_query <= size:
            raise ValueError(f"first_query must be from 0 to {size}, not {first_query}")

        # By doubling: each node's ancestors in its own strip, and the nearest one outside.
        near, outside = 1 << nodes % TILE, parents
        for _ in range(TILE.bit_length() - 1):
            hop = torch.where(outside // TILE == nodes // TILE, outside, nodes)
            near, outside = near | near[hop], outside[hop]

        # Then all nodes climb together, a strip at a time.
        steps = [(nodes[first_query:] - first_query, nodes[first_query:])]
        while len(steps[-1][0]):
            climbers, ancestors = steps[-1]
            going_on = (outside[ancestors] >= 0).nonzero()[:, 0]
            steps.append((climbers[going_on], outside[ancestors[going_on]]))
        queries, ancestors = (torch.cat(ends) for ends in zip(*steps, strict=True))
        return cls._from_words(
            queries, ancestors // TILE, near[ancestors], size - first_query, size
        )

    @classmethod
    def _from_words(
        cls, queries: Tensor, key_strips: Tensor, words: Tensor, query_count: int, key_count: int
    ) -> Self:
        """Words for the same query and strip must share no bit: they are added."""
        down, across = tile_count(query_count), tile_count(key_count)
        tiles, tile = (queries // TILE * across + key_strips).unique(return_inverse=True)
        bits = words.new_zeros(len(tiles) * TILE).index_add_(0, tile * TILE + queries % TILE, words)
        spans, others, bits = _list_tiles(tiles, bits.view(-1, TILE), 1, down, across)
        return cls(spans, others, bits, query_count, key_count)

    def to_dense(self) -> Tensor:
        """bool [B, Lq, Lk]"""
        down, across = tile_count(self.query_count), tile_count(self.key_count)
        batch, strip = self.entry_strips()
        own = strip < down
        words = self.bits.new_zeros(self.shape[0], down, TILE, across)
        words[batch[own], strip[own], :, self.others[own]] = self.bits[own]
        return unpack(words.flatten(1, 2)[:, : self.query_count]).flatten(2)[..., : self.key_count]

    def entry_strips(self) -> tuple[Tensor, Tensor]:
        """For each entry, the batch item and the strip that list it."""
        starts = self.spans[..., 0].flatten().contiguous()
        strip = torch.searchsorted(starts, _arange(len(self.others), starts), right=True) - 1
        strips = max(self.spans.shape[1], 1)
        return strip // strips, strip % strips


@dataclass(frozen=True, eq=False)
class KeyLengths:
    """The adjacency of a decoding step: each batch item's one query sees its first keys."""

    lengths: Tensor  # [B]
    key_count: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.lengths), 1, self.key_count

    @property
    def device(self) -> torch.device:
        return self.lengths.device

    def to_dense(self) -> Tensor:
        return _arange(self.key_count, self.lengths) < self.lengths[:, None, None]

    @cached_property
    def tiles(self) -> Adjacency:
        """Every tile is listed as partial, which takes a tenth of `from_dense`'s operations."""
        batch, across = len(self.lengths), tile_count(self.key_count)
        strips = _arange(across, self.lengths)
        seen = self.lengths[:, None] - strips * TILE  # [B, across]: from each strip's start
        bits = seen.new_zeros(batch, 2, across, TILE)
        bits[:, 0, :, 0], bits[:, 1] = lowest(seen), _arange(TILE, seen) < seen[..., None]
        others = F.pad(strips, (0, across)).int().repeat(batch)
        starts = F.pad(across + strips, (1, 0)) + 2 * across * _arange(batch, seen)[:, None]
        ends = starts + torch.cat([(seen > 0).sum(1, keepdim=True), seen > 0], dim=1)
        spans = torch.stack([starts, ends, ends], dim=2).int()
        return Adjacency(spans, others, bits.view(-1, TILE), 1, self.key_count)


def _list_tiles(
    tiles: Tensor, bits: Tensor, batch: int, down: int, across: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort tiles, given by their index in a [batch, down, across] grid, into the strips' lists."""
    rows, columns = tiles // max(across, 1), tiles % max(across, 1)
    first_strip, rows = rows // max(down, 1) * (down + across), rows % max(down, 1)
    least, most = bits.amin(1), bits.amax(1)
    kind = (least == most) * ((most == -1) + 2 * (most == 0))  # partial, full, empty
    slots = torch.stack([rows, down + columns]).add(first_strip).mul(3).add(kind).flatten()
    slots, order = slots.sort(stable=True)
    spans = torch.searchsorted(slots, _arange(batch * (down + across) * 3, slots), out_int32=True)
    others = torch.cat([columns, rows])[order].int()
    return (
        spans.view(batch, down + across, 3),
        others,
        torch.cat([bits, transpose(bits)]).index_select(0, order),
    )


# An operator of its own, so that torch.compile does not specialise on the padding.
@torch.library.custom_op("seesay::pack_adjacency", mutates_args=())
def _pack_dense(sees: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch, query_count, key_count = sees.shape
    down, across = tile_count(query_count), tile_count(key_count)
    padded = sees.new_zeros(batch, query_count, across * TILE)
    padded[..., :key_count] = sees
    words = pack(padded.view(-1, TILE)).view(batch, query_count, across)
    words = F.pad(words, (0, 0, 0, -query_count % TILE))
    bits = words.view(batch, down, TILE, across).transpose(2, 3).reshape(-1, TILE)
    return _list_tiles(_arange(len(bits), bits), bits, batch, down, across)


@_pack_dense.register_fake
def _(sees: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch, down, across = sees.shape[0], tile_count(sees.shape[1]), tile_count(sees.shape[2])
    entries = 2 * batch * down * across
    return (
        sees.new_empty(batch, down + across, 3, dtype=torch.int32),
        sees.new_empty(entries, dtype=torch.int32),
        sees.new_empty(entries, TILE, dtype=torch.int64),
    )


def _runs(firsts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For each n, `counts[n]` numbers from `firsts[n]` on. Gives their n, and the numbers."""
    runs = torch.repeat_interleave(counts)
    return runs, (firsts + counts - counts.cumsum(0))[runs] + _arange(len(runs), runs)


def _arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def _indices(name: str, values: Tensor, low: int | None = None, end: int | None = None) -> Tensor:
    if values.ndim != 1 or values.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be a vector of integers, not {values.dtype} {values.shape}")
    if low is not None and end is not None and len(values):
        least, most = map(int, values.aminmax())
        if least < low or most >= end:
            raise ValueError(f"{name} must be from {low} to {end - 1}, not from {least} to {most}")
    return values.long().contiguous()
