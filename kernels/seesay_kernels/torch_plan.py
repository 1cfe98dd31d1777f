"""Cuts an adjacency into small dense problems for the PyTorch path."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seesay_kernels.adjacency import Adjacency
from seesay_kernels.bits import TILE, tile_count
from seesay_kernels.problem import DECODING_QUERIES

CHUNK_SCORES = 2**19  # so that a chunk's scores stay in cache

_plans = WeakIdKeyDictionary()


class Rows(NamedTuple):
    """N lists of rows of a [B, H, L, D] tensor."""

    batch: Tensor  # [N, 1]
    places: Tensor  # [N, rows]
    window: tuple[slice, slice, slice] | None = None  # the same, where they can be read in place


class Chunk(NamedTuple):
    """N strips of R queries, each with just the keys that it sees, padded to W."""

    queries: Rows  # places past the last query repeat it, and see nothing
    keys: Rows
    viewers: Tensor  # [N, W]: bit r says that query r sees this key


def plan(adjacency: Adjacency, batch_size: int, heads: int) -> list[Chunk]:
    """Made once for each adjacency, and kept while its bits live."""
    plans = _plans.setdefault(adjacency.bits, {})
    if (batch_size, heads) not in plans:
        make = _decoding_plan if adjacency.query_count <= DECODING_QUERIES else _strip_plan
        plans[batch_size, heads] = make(adjacency, batch_size, CHUNK_SCORES // max(heads, 1))
    return plans[batch_size, heads]


def _decoding_plan(adjacency: Adjacency, batch_size: int, pairs: int) -> list[Chunk]:
    """Copying keys would cost more than using them, so read all up to the last that is seen."""
    queries, across = adjacency.query_count, tile_count(adjacency.key_count)
    batch, strip = adjacency.owners()
    viewers = adjacency.bits.new_zeros(adjacency.shape[0], across + tile_count(queries), TILE)
    viewers[batch, strip] = adjacency.bits  # with one strip of queries, no key is listed twice
    viewers = viewers[:, tile_count(queries) :].flatten(1).expand(batch_size, -1)
    seen = viewers.any(0).nonzero()
    if not len(seen):
        return []
    width = int(seen[-1]) + 1
    step = max(pairs // (queries * width), 1)
    parts = [slice(n, min(n + step, batch_size)) for n in range(0, batch_size, step)]
    return [
        Chunk(_window(part, 0, queries, seen), _window(part, 0, width, seen), viewers[part, :width])
        for part in parts
    ]


def _strip_plan(adjacency: Adjacency, batch_size: int, pairs: int) -> list[Chunk]:
    # From the keys' lists: every key that a strip of queries sees, in order, and who sees it.
    down = tile_count(adjacency.query_count)
    batch, strip = adjacency.owners()
    entry, member = ((adjacency.bits != 0) & (strip >= down)[:, None]).nonzero().unbind(1)
    groups, order = (batch * down + adjacency.others)[entry].sort(stable=True)
    entry, member = entry[order], member[order]
    keys, viewers = (strip[entry] - down) * TILE + member, adjacency.bits[entry, member]

    widths = groups.bincount(minlength=adjacency.shape[0] * down)
    starts = widths.cumsum(0) - widths
    if adjacency.shape[0] != batch_size:
        widths, starts = widths.repeat(batch_size), starts.repeat(batch_size)

    def chunk(group: Tensor, width: int) -> Chunk:
        batch, first = group // down, group % down * TILE
        columns = torch.arange(width, device=keys.device)
        real = columns < widths[group]
        taken = starts[group] + columns * real
        rows = torch.arange(min(TILE, adjacency.query_count), device=keys.device)
        query_rows = Rows(batch, (first + rows).clamp(max=adjacency.query_count - 1))
        key_rows = Rows(batch, keys[taken])
        if len(group) == 1:
            item, first_key = slice(int(batch), int(batch) + 1), int(key_rows.places[0, 0])
            query_rows = _window(item, int(first), int(query_rows.places[0, -1]) + 1, keys)
            if int(key_rows.places[0, -1]) == first_key + width - 1:
                key_rows = _window(item, first_key, first_key + width, keys)
        return Chunk(query_rows, key_rows, viewers[taken] * real)

    sorted_widths, by_width = widths.sort(descending=True, stable=True)
    width_list = sorted_widths[sorted_widths > 0].tolist()
    chunks, done = [], 0
    while done < len(width_list):
        end = min(done + max(pairs // (TILE * width_list[done]), 1), len(width_list))
        chunks.append(chunk(by_width[done:end, None], width_list[done]))
        done = end
    return chunks


def _window(items: slice, start: int, end: int, like: Tensor) -> Rows:
    batch = torch.arange(items.start, items.stop, device=like.device)[:, None]
    places = torch.arange(start, end, device=like.device).expand(len(batch), -1)
    return Rows(batch, places, (items, slice(None), slice(start, end)))
