"""Learning from dense annotations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seesay.dialog import Turn


def relevance_shares(turns: Sequence[Turn]) -> tuple[Tensor, ...]:
    """For each turn, its options' relevances, scaled to add up to 1."""
    return tuple(torch.tensor(turn.relevance) / sum(turn.relevance) for turn in turns)


def relevance_loss(scores: Sequence[Tensor], shares: Sequence[Tensor]) -> Tensor:
    """The cross-entropy from each turn's shares to the softmax of its scores, summed."""
    pairs = zip(scores, shares, strict=True)
    return -torch.stack([s.float().log_softmax(0) @ share.to(s.device) for s, share in pairs]).sum()
