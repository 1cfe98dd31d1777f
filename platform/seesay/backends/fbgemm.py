"""Linear layers with 8-bit and 16-bit weights, on operators that PyTorch has deprecated."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from seesay.errors import SeesayError

BLOCK = 32  # so many channels are mixed before they are rounded to 8 bits

# `op` skips a search of the arguments, in Python, that costs a tenth of a small matmul.
_fp16_matmul = torch.ops.quantized.linear_dynamic_fp16.op
_int8_matmul = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.op
_self_scaling_int8_matmul = torch.ops.quantized.linear_dynamic.op


class PackedLinear(nn.Module):
    """Its weights are laid out for FBGEMM, and are no longer parameters."""

    def _save_to_state_dict(self, *arguments: Any) -> None:
        raise SeesayError("a model in reduced precision cannot be saved: load it in fp32")


class Bf16Linear(PackedLinear):
    """For CPUs with no bf16 arithmetic. fp16 holds the bf16 weights, and sums are in fp32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.float()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.float(), bias)

    def forward(self, x: Tensor) -> Tensor:
        return _fp16_matmul(x.float(), self.packed).to(x.dtype)


class Int8Linear(PackedLinear):
    """Weights and inputs in 8 bits, each row with a scale of its own.

    T5's inputs have a few huge channels, which would leave no precision for the rest. Rotating
    inputs and weights by one Hadamard matrix spreads those out, and leaves the result the same.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.bias, self.rotation = bias, _hadamard(BLOCK)
        weight = self._rotated(weight)
        # AVX2 adds neighbouring terms in 16 bits, so a pair of weights must fit 8 bits too.
        largest = torch.cat([weight, weight[:, ::2] + weight[:, 1::2]], dim=1).abs_().amax(1)
        scales, zeros = largest.clamp(min=1e-20) / 127, torch.zeros(len(weight), dtype=torch.int64)
        with warnings.catch_warnings(action="ignore"):  # deprecated, but all that FBGEMM takes
            rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(rounded, None)

    def forward(self, x: Tensor) -> Tensor:
        x = self._rotated(x)
        if x.numel() == x.shape[-1] and x.ndim > 1 and self.bias is None:  # one call does it all
            return _self_scaling_int8_matmul(x, self.packed)
        sizes = x.abs().amax(-1, keepdim=True).clamp_(min=1e-20)
        y = _int8_matmul(x.div_(sizes), 1 / 127, 128, self.packed)
        return y.mul_(sizes) if self.bias is None else torch.addcmul(self.bias, y, sizes, out=y)

    def _rotated(self, x: Tensor) -> Tensor:
        return torch.mm(x.reshape(-1, BLOCK), self.rotation).view(x.shape)


class Int8Head(Int8Linear):
    """For logits. What all words share cannot change a softmax, so it is not worth any bits."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        weight = weight - weight.mean(0)
        spread = weight.std(0).clamp(min=1e-20)  # T5's largest inputs meet its flattest columns
        super().__init__(weight / spread, bias)
        self.spread = spread

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self.spread)


def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2), _hadamard(size // 2))
