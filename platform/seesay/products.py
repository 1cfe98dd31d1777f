"""fp32 matrix products through oneDNN, on CPUs with AVX-512.

On AMD's, PyTorch's default library, MKL, reaches only half of oneDNN's speed.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn

LEAST_WORK = 2**23  # multiplications that pay for oneDNN's making a kernel for each new shape

ONEDNN_LINEAR = torch.ops.mkldnn._linear_pointwise

# oneDNN keeps a kernel for each shape of matrix. Its default of 1,024 takes about 700 MiB.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "256")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    fits = x.is_cpu and x.dtype == torch.float32 and torch.cpu._is_avx512_supported()
    if fits and x.numel() * len(weight) >= LEAST_WORK:
        return _Linear.apply(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def speed_up_products(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It has no backward pass."""
    return ONEDNN_LINEAR.default(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, len(weight))
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            onednn_linear(gradient, weight.T) if of_x else None,
            onednn_linear(rows.T, x.reshape(len(rows), -1).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )
