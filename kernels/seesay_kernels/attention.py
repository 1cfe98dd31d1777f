"""The public function: it checks its arguments and chooses the path."""

from typing import Literal

import torch
from torch import Tensor

from seesay_kernels import sdpa_path
from seesay_kernels.adjacency import Adjacency, KeyLengths
from seesay_kernels.bias import RelativeBias
from seesay_kernels.dropout import draw_seed
from seesay_kernels.ops import attend

TRITON_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TRITON_MAX_HEAD_SIZE = 128


def adjacency_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adjacency: Tensor | Adjacency | KeyLengths,
    scale: float | None = None,
    backend: Literal["auto", "triton", "torch"] = "auto",
    *,
    bias: RelativeBias | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`softmax(scale · q kᵀ + bias) v`, over the keys that each query sees.

    `q` is [B, H, Lq, D]; `k` and `v` are [B, G, Lk, D], where G divides H: neighbouring query heads
    share one. `adjacency` is bool [B or 1, Lq, Lk], True where a query sees a key, or an
    `Adjacency`, which saves packing it again in each call. A query that sees nothing gives zeros.
    `scale` is 1/√D unless given. `dropout` is the share of weights to drop: pass 0 when evaluating.
    """
    if isinstance(adjacency, Tensor):
        adjacency = Adjacency.from_dense(adjacency)
    _check_inputs(q, k, v, adjacency)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
    if bias is not None:
        _check_bias(bias, q, k)

    if (
        backend == "auto"
        and not dropout
        and _is_eager_on_cpu(q)
        and sdpa_path.fits(adjacency, bias)
    ):
        return sdpa_path.attend(q, k, v, adjacency, scale, bias)
    if isinstance(adjacency, KeyLengths):
        adjacency = adjacency.tiles
    table = query_positions = key_positions = None
    if bias is not None:
        table, query_positions, key_positions = (part.contiguous() for part in bias)
    out, _ = attend(
        q,
        k,
        v,
        table,
        adjacency.spans,
        adjacency.others,
        adjacency.bits,
        query_positions,
        key_positions,
        draw_seed(q.device) if dropout else None,
        scale,
        dropout,
        _uses_triton(backend, q),
    )
    return out


def _is_eager_on_cpu(q: Tensor) -> bool:
    eager = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    return q.is_cpu and q.dtype != torch.float64 and eager


def _uses_triton(backend: str, q: Tensor) -> bool:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    supported = q.dtype in TRITON_DTYPES and q.shape[3] <= TRITON_MAX_HEAD_SIZE
    if backend == "triton" and not supported:
        raise ValueError(
            f"backend='triton' takes fp32, fp16 or bf16 and head sizes up to "
            f"{TRITON_MAX_HEAD_SIZE}, not {q.dtype} and {q.shape[3]}"
        )
    return backend == "triton" or (backend == "auto" and supported and q.is_cuda)


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, adjacency: Adjacency | KeyLengths) -> None:
    if (
        (q.ndim, k.ndim) != (4, 4)
        or k.shape != v.shape
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or not k.shape[1]
        or q.shape[1] % k.shape[1]
    ):
        raise ValueError(
            "q must be [B, H, Lq, D] and k and v [B, G, Lk, D], where G divides H, "
            f"not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise ValueError(
            f"q, k and v must share a floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device == adjacency.device:
        raise ValueError(
            "q, k, v and adjacency must be on one device, "
            f"not {q.device}, {k.device}, {v.device} and {adjacency.device}"
        )
    _check_batched("adjacency", adjacency.shape, q.shape[0], q.shape[2], k.shape[2])


def _check_bias(bias: RelativeBias, q: Tensor, k: Tensor) -> None:
    table = bias.table
    if table.ndim != 2 or table.shape[0] != q.shape[1] or table.shape[1] % 2 == 0:
        raise ValueError(f"bias.table must be [{q.shape[1]}, 2R + 1], not {list(table.shape)}")
    for name, positions, length in (
        ("bias.query_positions", bias.query_positions, q.shape[2]),
        ("bias.key_positions", bias.key_positions, k.shape[2]),
    ):
        if positions.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be int32 or int64, not {positions.dtype}")
        _check_batched(name, positions.shape, q.shape[0], length)
    if any(part.device != q.device for part in bias):
        raise ValueError(f"the bias must be on {q.device}, as q is")


def _check_batched(name: str, shape: tuple[int, ...], batch: int, *lengths: int) -> None:
    if tuple(shape[1:]) != lengths or (shape[0] != 1 and shape[0] != batch):
        expected = ", ".join(map(str, lengths))
        raise ValueError(f"{name} must be [{batch} or 1, {expected}], not {list(shape)}")
