"""Adjacency attention in PyTorch, a chunk of strips at a time, over only the keys that they see.

The backward pass computes the weights again, so neither pass keeps more than a chunk of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seesay_kernels import dropout
from seesay_kernels.adjacency import Adjacency
from seesay_kernels.bits import TILE, tile_count, unpack
from seesay_kernels.problem import DECODING_QUERIES, Problem

CHUNK_SCORES = 2**19  # so that a chunk's scores stay in cache

_plans = WeakIdKeyDictionary()

UNSEEN = -1e30  # finite, so that a row with no edge gives no NaN


class Rows(NamedTuple):
    """N lists of rows of a [B, H, L, D] tensor."""

    batch: Tensor  # [N, 1]
    indices: Tensor  # [N, rows]
    window: tuple[slice, slice, slice] | None = None  # the same, where they can be read in place


class Chunk(NamedTuple):
    """N strips of R queries, each with just the keys that it sees, padded to W."""

    queries: Rows  # indices past the last query repeat it, and see nothing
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
    batch, strip = adjacency.entry_strips()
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
    batch, strip = adjacency.entry_strips()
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
            item, first_key = slice(int(batch), int(batch) + 1), int(key_rows.indices[0, 0])
            query_rows = _window(item, int(first), int(query_rows.indices[0, -1]) + 1, keys)
            if int(key_rows.indices[0, -1]) == first_key + width - 1:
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
    indices = torch.arange(start, end, device=like.device).expand(len(batch), -1)
    return Rows(batch, indices, (items, slice(None), slice(start, end)))


class ChunkState(NamedTuple):
    """One chunk's share of the problem."""

    queries: Rows
    keys: Rows
    q: Tensor  # [N, H, R, D]
    k: Tensor  # [N, H, W, D]
    v: Tensor
    weights: Tensor  # [N, H, R, W], before dropout
    kept: Tensor | None  # the same shape
    row_scale: Tensor  # [N, 1, R, 1]: 0 where a query sees nothing; else it makes up for dropout
    table_columns: Tensor | None  # [N, H, R × W]


def forward(problem: Problem, out: Tensor, _logsumexp: Tensor) -> None:
    total = _accumulator(out)
    with torch.autocast(out.device.type, enabled=False):
        for state in _chunk_states(problem):
            weights = state.weights if state.kept is None else state.weights.mul_(state.kept)
            _add(total, state.queries, (weights @ state.v).mul_(state.row_scale))
    out.copy_(total)


def backward(problem: Problem, grad_out: Tensor, _out: Tensor, _: Tensor, *grads: Tensor) -> None:
    totals = grad_q, grad_k, grad_v, grad_table = [_accumulator(grad) for grad in grads]
    grad_out = _with_flat_tokens(grad_out)
    with torch.autocast(grad_out.device.type, enabled=False):
        for state in _chunk_states(problem):
            grad = _take(grad_out, state.queries) * state.row_scale
            weights = state.weights if state.kept is None else state.weights * state.kept
            _add(grad_v, state.keys, weights.mT @ grad)
            grad_scores = (grad @ state.v.mT).mul_(weights)
            grad_scores.addcmul_(state.weights, grad_scores.sum(-1, keepdim=True), value=-1)
            _add(grad_q, state.queries, grad_scores @ state.k, problem.scale)
            _add(grad_k, state.keys, grad_scores.mT @ state.q, problem.scale)
            if grad_table.numel() and state.table_columns is not None:
                shares = grad_table.new_zeros(len(grad), *grad_table.shape)
                shares.scatter_add_(2, state.table_columns, grad_scores.flatten(2))
                grad_table += shares.sum(0)
    for result, total in zip(grads, totals, strict=True):
        result.copy_(total)


def _chunk_states(problem: Problem) -> Iterator[ChunkState]:
    batch_size, heads, query_count, _ = problem.q.shape
    tiles = problem.spans, problem.others, problem.bits
    chunks = plan(Adjacency(*tiles, query_count, problem.k.shape[2]), batch_size, heads)
    inputs = [problem.q, problem.k, problem.v]
    if not all(chunk.keys.window for chunk in chunks):
        inputs = [_with_flat_tokens(x) for x in inputs]
    for chunk in chunks:
        q, k, v = map(_take, inputs, (chunk.queries, chunk.keys, chunk.keys))
        if (group := heads // k.shape[1]) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        sees = unpack(chunk.viewers, q.shape[2]).mT[:, None].contiguous()  # [N, 1, R, W]
        offsets = torch.where(sees, 0, UNSEEN)
        columns = _table_columns(problem, chunk)
        if problem.table is not None and columns is not None:
            bias = problem.table.expand(len(q), -1, -1).gather(2, columns).to(q.dtype)
            offsets = bias.unflatten(2, sees.shape[2:]).add_(offsets)
        scores = q @ k.mT
        weights = torch.add(offsets, scores, alpha=problem.scale, out=scores).softmax(-1)
        row_scale = sees.any(-1, keepdim=True).to(q.dtype) / (1 - problem.dropout)
        kept = _kept(problem, chunk)
        yield ChunkState(chunk.queries, chunk.keys, q, k, v, weights, kept, row_scale, columns)


def _table_columns(problem: Problem, chunk: Chunk) -> Tensor | None:
    if problem.table is None or problem.query_positions is None or problem.key_positions is None:
        return None
    query_at = problem.query_positions.expand(len(problem.q), -1)[chunk.queries[:2]].long()
    key_at = problem.key_positions.expand(len(problem.q), -1)[chunk.keys[:2]]
    heads, reach = len(problem.table), problem.table.shape[1] // 2
    columns = (key_at[:, None] - (query_at - reach)[..., None]).clamp_(0, 2 * reach)
    return columns.flatten(1)[:, None].expand(-1, heads, -1)


def _kept(problem: Problem, chunk: Chunk) -> Tensor | None:
    if problem.seed is None:
        return None
    count = problem.q.shape[1]
    heads = chunk.queries.batch * count + torch.arange(count, device=problem.q.device)
    queries, keys = chunk.queries.indices[:, None, :, None], chunk.keys.indices[:, None, None]
    return dropout.kept(problem.seed, heads[..., None, None], queries, keys, problem.dropout)


def _precise(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _accumulator(x: Tensor) -> Tensor:
    """Zeros laid out like `x`: itself, unless it is in half precision."""
    return x.zero_() if x.dtype == _precise(x) else torch.zeros_like(x, dtype=_precise(x))


def _tokens(x: Tensor) -> Tensor:
    """[B, H, L, D] → [B × L, H, D]"""
    return x.transpose(1, 2).flatten(0, 1)


def _with_flat_tokens(x: Tensor) -> Tensor:
    """`x`, copied if need be so that `_tokens` gives a view."""
    return _tokens(x).unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)


def _take(x: Tensor, rows: Rows) -> Tensor:
    """[N, H, rows, D]"""
    if rows.window:
        return x[rows.window].to(_precise(x))
    taken = _tokens(x).index_select(0, (rows.batch * x.shape[2] + rows.indices).flatten())
    taken = taken.unflatten(0, rows.indices.shape).transpose(1, 2).to(_precise(x))
    return taken if len(taken) == 1 else taken.contiguous()


def _add(total: Tensor, rows: Rows, values: Tensor, factor: float = 1.0) -> None:
    if values.shape[1] != total.shape[1]:  # the query heads that share a head of keys
        values = values.unflatten(1, (total.shape[1], -1)).sum(2)
    if rows.window:
        total[rows.window].add_(values, alpha=factor)
    else:
        index = (rows.batch * total.shape[2] + rows.indices).flatten()
        tokens = _tokens(values).contiguous()
        _tokens(total).index_add_(0, index, tokens if factor == 1 else tokens.mul_(factor))
