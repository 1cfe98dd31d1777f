"""Cuts an adjacency into small dense problems for the PyTorch path."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seesay_kernels.adjacency import Adjacency
from seesay_kernels.bits import TILE, tile_count

CHUNK_PAIRS = 2**15  # query-key pairs of one head at a time: the scores then stay in cache

_plans = WeakIdKeyDictionary()


class Chunk(NamedTuple):
    """N strips of R queries, each with just the keys that it sees, padded to W."""

    batch: Tensor  # [N, 1]
    queries: Tensor  # [N, R], where places past the last query repeat it and see nothing
    keys: Tensor  # [N, W]
    viewers: Tensor  # [N, W]: bit r says that query r sees this key


def plan(adjacency: Adjacency, batch_size: int) -> list[Chunk]:
    """Made once for each adjacency, and kept while its bits live."""
    plans = _plans.setdefault(adjacency.bits, {})
    if batch_size not in plans:
        plans[batch_size] = _make_plan(adjacency, batch_size)
    return plans[batch_size]


def _make_plan(adjacency: Adjacency, batch_size: int) -> list[Chunk]:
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

    rows = torch.arange(min(TILE, adjacency.query_count), device=keys.device)
    sorted_widths, by_width = widths.sort(descending=True, stable=True)
    width_list = sorted_widths[sorted_widths > 0].tolist()
    chunks, done = [], 0
    while done < len(width_list):
        width = width_list[done]
        count = min(max(CHUNK_PAIRS // (len(rows) * width), 1), len(width_list) - done)
        group = by_width[done : done + count, None]
        done += count
        columns = torch.arange(width, device=keys.device)
        real = columns < widths[group]
        taken = starts[group] + columns * real
        queries = (group % down * TILE + rows).clamp(max=adjacency.query_count - 1)
        chunks.append(Chunk(group // down, queries, keys[taken], viewers[taken] * real))
    return chunks
