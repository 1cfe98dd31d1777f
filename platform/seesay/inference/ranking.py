"""Scores for candidate answers."""

from collections.abc import Sequence

import torch

from seesay.dialog import Prompt
from seesay.models.protocol import DialogModel


@torch.no_grad()
def rank(
    model: DialogModel, prompts: Sequence[Prompt], options: Sequence[Sequence[str]]
) -> list[list[float]]:
    """For each prompt, a score for each of its options. Higher is better."""
    return [scores.tolist() for scores in model.score(model.encode(prompts), options)]
