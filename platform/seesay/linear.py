"""Linear layers whose fp32 matmuls go through oneDNN, on CPUs with AVX-512.

On AMD's, PyTorch's default library, MKL, reaches only half of oneDNN's speed.
"""

import os

import torch
from torch import Tensor, nn

LEAST_WORK = 2**23  # multiplications that pay for oneDNN's making a kernel for each new shape

# oneDNN keeps a kernel for each shape of matrix. Its default of 1,024 takes about 700 MiB.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "256")


def cpu_has(instructions: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(instructions))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    fits = x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) >= LEAST_WORK
    if fits and cpu_has("avx512_f"):
        from seesay.backends import onednn

        if onednn.available():
            return onednn.DifferentiableLinear.apply(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def use_fast_linear(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
