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
from seesay_kernels.torch_plan import Chunk, plan

UNSEEN = -1e30  # finite, so that a row with no edge gives no NaN


class Block(NamedTuple):
    """One chunk's share of the problem."""

    query_rows: Tensor  # [N, R], into the B × Lq tokens
    key_rows: Tensor  # [N, W]
    q: Tensor  # [H, N, R, D], scaled
    k: Tensor  # [H, N, W, D]
    v: Tensor
    weights: Tensor  # [H, N, R, W], before dropout
    kept: Tensor | None  # the same shape
    row_scale: Tensor  # [N, R, 1]: 0 for a query that sees nothing; else it makes up for dropout
    table_columns: Tensor | None  # [N × R × W]


def forward(problem: Problem, out: Tensor, _logsumexp: Tensor) -> None:
    total = _accumulator(out)
    with torch.autocast(out.device.type, enabled=False):
        for block in _blocks(problem):
            weights = block.weights if block.kept is None else block.weights.mul_(block.kept)
            _add_rows(total, block.query_rows, (weights @ block.v).mul_(block.row_scale))
    out.copy_(total)


def backward(problem: Problem, grad_out: Tensor, _out: Tensor, _: Tensor, *grads: Tensor) -> None:
    totals = grad_q, grad_k, grad_v, grad_table = [_accumulator(grad) for grad in grads]
    grad_out = _tokens(grad_out)
    with torch.autocast(grad_out.device.type, enabled=False):
        for block in _blocks(problem):
            grad = _take_rows(grad_out, block.query_rows).mul_(block.row_scale)
            weights = block.weights if block.kept is None else block.weights * block.kept
            _add_rows(grad_v, block.key_rows, weights.mT @ grad)
            grad_scores = (grad @ block.v.mT).mul_(weights)
            grad_scores.addcmul_(block.weights, grad_scores.sum(-1, keepdim=True), value=-1)
            _add_rows(grad_q, block.query_rows, (grad_scores @ block.k).mul_(problem.scale))
            _add_rows(grad_k, block.key_rows, grad_scores.mT @ block.q)
            if grad_table.numel() and block.table_columns is not None:
                columns = block.table_columns.expand(len(grad_table), -1)
                grad_table.scatter_add_(1, columns, grad_scores.flatten(1))
    for grad, total in zip(grads, totals, strict=True):
        grad.copy_(total)


def _blocks(problem: Problem) -> Iterator[Block]:
    batch_size, _, query_count, _ = problem.q.shape
    key_count = problem.k.shape[2]
    adjacency = Adjacency(problem.spans, problem.others, problem.bits, query_count, key_count)
    tokens = [_tokens(x) for x in (problem.q, problem.k, problem.v)]
    for chunk in plan(adjacency, batch_size):
        query_rows = chunk.batch * query_count + chunk.queries
        key_rows = chunk.batch * key_count + chunk.keys
        q, k, v = map(_take_rows, tokens, (query_rows, key_rows, key_rows))
        sees = unpack(chunk.viewers, query_rows.shape[1]).mT.contiguous()  # [N, R, W]

        scores = (q.mul_(problem.scale) @ k.mT).add_(torch.where(sees, 0, UNSEEN))
        columns = _table_columns(problem, chunk)
        if problem.table is not None and columns is not None:
            scores += problem.table.gather(1, columns.expand(len(q), -1)).view_as(scores)
        row_scale = sees.any(-1, keepdim=True).to(q.dtype) / (1 - problem.dropout)
        kept = _kept(problem, chunk)
        yield Block(query_rows, key_rows, q, k, v, scores.softmax(-1), kept, row_scale, columns)


def _table_columns(problem: Problem, chunk: Chunk) -> Tensor | None:
    if problem.table is None or problem.query_positions is None or problem.key_positions is None:
        return None
    query_at = problem.query_positions.expand(len(problem.q), -1)[chunk.batch, chunk.queries]
    key_at = problem.key_positions.expand(len(problem.q), -1)[chunk.batch, chunk.keys]
    reach = problem.table.shape[1] // 2
    return (key_at[:, None].long() - query_at[..., None]).clamp_(-reach, reach).flatten() + reach


def _kept(problem: Problem, chunk: Chunk) -> Tensor | None:
    if problem.seed is None:
        return None
    head_count = problem.q.shape[1]
    heads = chunk.batch * head_count + torch.arange(head_count).to(chunk.batch)[:, None, None]
    queries, keys = chunk.queries[..., None], chunk.keys[:, None]
    return dropout.kept(problem.seed, heads[..., None], queries, keys, problem.dropout)


def _precise(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _accumulator(x: Tensor) -> Tensor:
    """Zeros laid out like `x`: itself, unless it is in half precision."""
    return x.zero_() if x.dtype == _precise(x) else torch.zeros_like(x, dtype=_precise(x))


def _tokens(x: Tensor) -> Tensor:
    """[B, H, L, D] → [B × L, H, D]"""
    return x.transpose(1, 2).flatten(0, 1)


def _take_rows(tokens: Tensor, rows: Tensor) -> Tensor:
    """[B × L, H, D] → [H, *rows, D]"""
    taken = tokens.index_select(0, rows.flatten()).transpose(0, 1).contiguous()
    return taken.to(_precise(tokens)).unflatten(1, rows.shape)


def _add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    _tokens(total).index_add_(0, rows.flatten(), values.flatten(1, 2).transpose(0, 1).contiguous())
