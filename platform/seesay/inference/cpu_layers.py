"""Stand-ins for PyTorch's layers, which a CPU runs faster. None has a backward pass."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from seesay.errors import SeesayError

FEW_ROWS = 192
BLOCK = 32  # so many channels are mixed before they are rounded to 8 bits


class Fp32Linear(nn.Module):
    """For few rows, oneDNN's product is up to twice as fast as the default one."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and 0 < x.numel() < FEW_ROWS * x.shape[-1]:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return nn.functional.linear(x, self.weight, self.bias)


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
        return torch.ops.quantized.linear_dynamic_fp16(x.float(), self.packed).to(x.dtype)


class Int8Linear(PackedLinear):
    """Weights and inputs in 8 bits, each row with its own scale, so batch neighbours do not matter.

    T5's inputs have a few huge channels, which would leave no precision for the rest. Turning
    inputs and weights by one Hadamard matrix spreads those out, and leaves the product the same.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias, self.turn = linear.bias, _hadamard(BLOCK)
        weight = self._turned(linear.weight)
        # AVX2 adds neighbouring products in 16 bits, so a pair of weights must fit 8 bits too.
        largest = torch.maximum(
            weight.abs().amax(1), (weight[:, ::2] + weight[:, 1::2]).abs().amax(1)
        )
        scales, zeros = largest.clamp(min=1e-20) / 127, torch.zeros(len(weight), dtype=torch.int64)
        with warnings.catch_warnings(action="ignore"):  # deprecated, but all that FBGEMM takes
            rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(rounded, None)

    def forward(self, x: Tensor) -> Tensor:
        x = self._turned(x)
        sizes = x.abs().amax(-1, keepdim=True).clamp_(min=1e-20)
        y = _int8_product(x.div_(sizes), 1 / 127, 128, self.packed)
        return y.mul_(sizes) if self.bias is None else torch.addcmul(self.bias, y, sizes, out=y)

    def _turned(self, x: Tensor) -> Tensor:
        return torch.mm(x.reshape(-1, BLOCK), self.turn).view(x.shape)


_int8_product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32


def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2), _hadamard(size // 2))


class SigmoidGelu(nn.Module):
    """GELU's tanh form, by 1 + tanh(z) = 2 sigmoid(2z): PyTorch's sigmoid is twice as fast."""

    SLOPE = torch.tensor(2 * math.sqrt(2 / math.pi))

    def forward(self, x: Tensor) -> Tensor:
        doubled = torch.addcmul(self.SLOPE, x, x, value=0.044715 * float(self.SLOPE)).mul_(x)
        return doubled.sigmoid_().mul_(x)
