"""Adjacency attention in PyTorch, a chunk of strips at a time, over only the keys that they see.

The backward pass computes the weights again, so neither pass keeps more than a chunk of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from seesay_kernels import dropout
from seesay_kernels.adjacency import Adjacency
from seesay_kernels.bits import unpack
from seesay_kernels.problem import Problem
from seesay_kernels.torch_plan import Chunk, Rows, plan

UNSEEN = -1e30  # finite, so that a row with no edge gives no NaN


class Block(NamedTuple):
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
        for block in _blocks(problem):
            weights = block.weights if block.kept is None else block.weights.mul_(block.kept)
            _add(total, block.queries, (weights @ block.v).mul_(block.row_scale))
    out.copy_(total)


def backward(problem: Problem, grad_out: Tensor, _out: Tensor, _: Tensor, *grads: Tensor) -> None:
    totals = grad_q, grad_k, grad_v, grad_table = [_accumulator(grad) for grad in grads]
    grad_out = _with_flat_tokens(grad_out)
    with torch.autocast(grad_out.device.type, enabled=False):
        for block in _blocks(problem):
            grad = _take(grad_out, block.queries) * block.row_scale
            weights = block.weights if block.kept is None else block.weights * block.kept
            _add(grad_v, block.keys, weights.mT @ grad)
            grad_scores = (grad @ block.v.mT).mul_(weights)
            grad_scores.addcmul_(block.weights, grad_scores.sum(-1, keepdim=True), value=-1)
            _add(grad_q, block.queries, grad_scores @ block.k, problem.scale)
            _add(grad_k, block.keys, grad_scores.mT @ block.q, problem.scale)
            if grad_table.numel() and block.table_columns is not None:
                shares = grad_table.new_zeros(len(grad), *grad_table.shape)
                shares.scatter_add_(2, block.table_columns, grad_scores.flatten(2))
                grad_table += shares.sum(0)
    for result, total in zip(grads, totals, strict=True):
        result.copy_(total)


def _blocks(problem: Problem) -> Iterator[Block]:
    batch_size, heads, query_count, _ = problem.q.shape
    tiles = problem.spans, problem.others, problem.bits
    chunks = plan(Adjacency(*tiles, query_count, problem.k.shape[2]), batch_size, heads)
    inputs = [problem.q, problem.k, problem.v]
    if not all(chunk.keys.window for chunk in chunks):
        inputs = [_with_flat_tokens(x) for x in inputs]
    for chunk in chunks:
        q, k, v = map(_take, inputs, (chunk.queries, chunk.keys, chunk.keys))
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
        yield Block(chunk.queries, chunk.keys, q, k, v, weights, kept, row_scale, columns)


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
    queries, keys = chunk.queries.places[:, None, :, None], chunk.keys.places[:, None, None]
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
    taken = _tokens(x).index_select(0, (rows.batch * x.shape[2] + rows.places).flatten())
    taken = taken.unflatten(0, rows.places.shape).transpose(1, 2).to(_precise(x))
    return taken if len(taken) == 1 else taken.contiguous()


def _add(total: Tensor, rows: Rows, values: Tensor, factor: float = 1.0) -> None:
    if rows.window:
        total[rows.window].add_(values, alpha=factor)
    else:
        index = (rows.batch * total.shape[2] + rows.places).flatten()
        tokens = _tokens(values).contiguous()
        _tokens(total).index_add_(0, index, tokens if factor == 1 else tokens.mul_(factor))
