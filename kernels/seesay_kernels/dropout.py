"""Dropout as a hash of (seed, head, query, key), so that every pass and backend agrees.

Each query and each key gets a well-mixed 32-bit salt. A score then costs one more mixing, where
Philox would cost ten rounds. `triton_kernels.py` does the same arithmetic.
"""

import torch
from torch import Tensor

MULTIPLIERS = 0x7FEB352D, 0x2C1B3C6D


def draw_seed(device: torch.device) -> Tensor:
    """On the device and from PyTorch's generator, as CUDA graphs and checkpointing need."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)


def threshold(rate: float) -> int:
    """A score is kept where its hash is at least this."""
    return int(rate * 2**32) - 2**31


def kept(seed: Tensor, heads: Tensor, queries: Tensor, keys: Tensor, rate: float) -> Tensor:
    """True where a score is kept. Indices broadcast, and `heads` counts through the batch."""
    query_salt = _salt(_salt(seed[0], heads.int()), queries.int())
    return _mix(query_salt ^ _salt(seed[1], keys.int())) >= threshold(rate)


def _mix(x: Tensor) -> Tensor:
    x = x * MULTIPLIERS[0]
    return x.bitwise_xor_(x >> 15).mul_(MULTIPLIERS[1])


def _salt(seed: Tensor, index: Tensor) -> Tensor:
    x = _mix(_mix(index + seed) ^ seed)
    return x ^ (x >> 16 & 0xFFFF)
