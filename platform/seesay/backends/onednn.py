"""oneDNN's matmul, which PyTorch ships for its compiler."""

from typing import Any

import torch
from torch import Tensor, nn

FEW_ROWS = 192
OPERATORS = "_linear_pointwise", "_reorder_linear_weight"


def available() -> bool:
    return all(hasattr(torch.ops.mkldnn, name) for name in OPERATORS)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It has no backward pass."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def flop_formulas() -> dict[Any, Any]:
    """For `FlopCounterMode`."""
    matmuls = [torch.ops.mkldnn._linear_pointwise] if available() else []
    return dict.fromkeys(matmuls, lambda x, w, *_, **__: 2 * x.numel() * w[0])


class DifferentiableLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, len(weight))
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if of_x else None,
            linear(rows.T, x.reshape(len(rows), -1).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


class Avx2Linear(nn.Module):
    """For inference in fp32. With few rows, oneDNN is up to twice as fast as the default."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and 0 < x.numel() < FEW_ROWS * x.shape[-1]:
            return linear(x, self.weight, self.bias)
        return nn.functional.linear(x, self.weight, self.bias)


class Avx512Linear(nn.Module):
    """For inference in fp32 or bf16, with its weights laid out once for oneDNN."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self._lay_out(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def _lay_out(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, FEW_ROWS)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state[f"{prefix}weight"] = self.weight.to_dense()
        super()._save_to_state_dict(state, prefix, keep_vars)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"weight": self.weight.to_dense()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._lay_out(self.weight)
