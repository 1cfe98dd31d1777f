"""The adjacency operator, as one of transformers' attention functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seesay.models.layers import Sees
from seesay_kernels import adjacency_attention

OnLayer = Callable[[Tensor, Tensor, Tensor, float], object]  # is shown q, k, v and the scale


class Attending(NamedTuple):
    """What transformers passes on to every layer's attention."""

    sees: Sees
    # From a layer's number and its new keys and values, to all that it attends to.
    with_earlier: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    on_layer: OnLayer | None = None


def after(past: Tensor) -> Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]:
    """`past` is [layers, 2, H, tokens, D]."""

    def with_earlier(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([past[layer, :1], k], 2), torch.cat([past[layer, 1:], v], 2)

    return with_earlier


def register() -> str:
    """Gives its name."""
    from transformers import AttentionInterface

    AttentionInterface.register("seesay", _attend)
    return "seesay"


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    attending: Attending,
    scaling: float,
    dropout: float = 0.0,
    **settings: Any,
) -> tuple[Tensor, None]:
    if settings.get("sliding_window"):
        raise NotImplementedError("seesay does not run language models with a sliding window")
    if attending.with_earlier:
        k, v = attending.with_earlier(module.layer_idx, k, v)
    if attending.on_layer:
        attending.on_layer(q, k, v, scaling)
    out = adjacency_attention(q, k, v, attending.sees, scaling, dropout=dropout)
    return out.transpose(1, 2), None
