"""Launches the Triton kernels."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from seesay_kernels import dropout, triton_kernels
from seesay_kernels.bits import TILE, tile_count
from seesay_kernels.problem import DECODING_QUERIES, Problem

TABLE_COPIES = 32  # spreads the atomic additions to the bias table's gradient

# (pipeline stages, registers) for half precision and heads up to 64, as tuned on an H100. A
# program walks few tiles, so it pays more to fit another program on the chip than to look ahead.
TUNED: dict[str, tuple[tuple[int, int | None], ...]] = {
    # kernel: bare, with bias or dropout
    "forward": ((2, 128), (2, 128)),
    "backward_queries": ((2, 128), (1, None)),
    "backward_keys": ((1, 168), (1, None)),
}


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    settings: dict[str, int | None]


def forward(problem: Problem, out: Tensor, logsumexp: Tensor) -> None:
    _run(problem.q, forward_launch(problem, out, logsumexp))


def backward(problem: Problem, *tensors: Tensor) -> None:
    *tensors_but_table, grad_table = tensors
    copies = None
    if grad_table.numel():
        copies = grad_table.new_zeros(TABLE_COPIES, *grad_table.shape, dtype=torch.float32)
    _run(problem.q, *backward_launches(problem, copies, *tensors_but_table))
    if copies is not None:
        grad_table.copy_(copies.sum(0))


def forward_launch(problem: Problem, out: Tensor, logsumexp: Tensor) -> Launch:
    rows = DECODING_QUERIES if problem.q.shape[2] <= DECODING_QUERIES else TILE
    arguments = out, logsumexp, *_shared_arguments(problem), rows
    return _launch(triton_kernels.forward, problem, problem.q, arguments)


def backward_launches(
    problem: Problem,
    grad_table: Tensor | None,
    grad_out: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> tuple[Launch, Launch]:
    shared = logsumexp, *_shared_arguments(problem)
    incoming = torch.empty_like(logsumexp), grad_out, grad_out.stride()
    by_query = grad_q, grad_table, *incoming, out, out.stride(), *shared, TABLE_COPIES
    by_key = grad_k, grad_v, *incoming, *shared
    return (
        _launch(triton_kernels.backward_queries, problem, problem.q, by_query),
        _launch(triton_kernels.backward_keys, problem, problem.k, by_key),
    )


def _launch(kernel: Any, problem: Problem, owned: Tensor, arguments: tuple[Any, ...]) -> Launch:
    """A program for each strip and head of `owned`."""
    batch, heads, length, size = owned.shape
    stages, registers = 1, None  # larger tiles need all the registers and shared memory
    if owned.element_size() == 2 and size <= 64:
        stages, registers = TUNED[kernel.__name__][
            problem.table is not None or problem.seed is not None
        ]
    settings = {
        "num_warps": 4,
        "num_stages": stages,
        "maxnreg": registers,
        "enable_fp_fusion": True,
    }
    return Launch(kernel, batch * heads * tile_count(length), arguments, settings)


def _shared_arguments(problem: Problem) -> tuple[Any, ...]:
    q, k, v, table, spans, others, bits, query_positions, key_positions, seed, scale, rate = problem
    _, heads, query_count, size = q.shape
    return (
        *(q, k, v, q.stride(), k.stride(), v.stride(), query_count, k.shape[2], heads, scale),
        *(spans, others, bits, _batch_step(spans)),
        None if table is None else table.float(),
        *(query_positions, key_positions, _batch_step(query_positions), _batch_step(key_positions)),
        *(seed, dropout.threshold(rate), 1 / (1 - rate)),
        *(size, heads // k.shape[1], 0 if table is None else table.shape[1] // 2),
    )


def _batch_step(x: Tensor | None) -> int:
    return 0 if x is None or x.shape[0] == 1 else x.stride(0)


def _run(q: Tensor, *launches: Launch) -> None:
    if not q.is_cuda:
        if not triton.knobs.runtime.interpret:
            raise ValueError(
                f"backend='triton' needs CUDA tensors, not {q.device} ones, "
                "unless TRITON_INTERPRET=1 is set before the first call"
            )
        if q.dtype == torch.bfloat16:
            raise ValueError("Triton's interpreter cannot multiply bf16: use fp16 or fp32")
    with torch.cuda.device_of(q):
        for kernel, programs, arguments, settings in launches:
            if programs:
                kernel[(programs,)](*arguments, **settings)
