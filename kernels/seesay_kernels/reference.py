"""Adjacency attention as plain, dense maths: to read, to test against, and to draw weights."""

import torch
from torch import Tensor

from seesay_kernels.bias import RelativeBias


def attention_weights(
    q: Tensor, k: Tensor, sees: Tensor, scale: float | None = None, bias: RelativeBias | None = None
) -> Tensor:
    """[B, H, Lq, Lk], to be multiplied by the values. `sees` is bool [B or 1, Lq, Lk]."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        reach = bias.table.shape[1] // 2
        distance = bias.key_positions[:, None, :] - bias.query_positions[:, :, None]
        scores = scores + bias.table[:, distance.clamp(-reach, reach) + reach].transpose(0, 1)
    sees = sees[:, None]
    return scores.masked_fill(~sees, torch.finfo(scores.dtype).min).softmax(-1) * sees
