"""Frozen vision models give channels of very different scales; learning needs them alike."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from seesay.dialog import Dialog

SAMPLE_DIALOGS = 512


class Standardize(nn.Module):
    """Brings each channel to zero mean and unit variance, as measured on training data."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def fit(self, dialogs: Sequence[Dialog], feature: str) -> None:
        rows = torch.from_numpy(np.concatenate([d.features[feature] for d in dialogs])).float()
        std, mean = torch.std_mean(rows, dim=0, correction=0)
        self.mean.copy_(mean)
        # A channel that is all but constant in the sample must not be blown up later.
        self.std.copy_(std.clamp(min=max(0.05 * float(std.mean()), 1e-6)))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows.float() - self.mean) / self.std
