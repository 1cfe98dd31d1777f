"""Scores for candidate answers."""

from collections.abc import Sequence

import torch

from seesay.dialog import Prompt, Turn
from seesay.models.protocol import DialogModel


@torch.no_grad()
def rank(
    model: DialogModel, prompts: Sequence[Prompt], options: Sequence[Sequence[str]]
) -> list[list[float]]:
    """For each prompt, a score for each of its options. Higher is better."""
    return [scores.tolist() for scores in model.score(model.encode(prompts), options)]


def choice(question: str, options: Sequence[str], scores: Sequence[float]) -> Turn:
    """The best option as the answer, with its share of the probability of them all."""
    confidence, best = torch.tensor(scores, dtype=torch.float64).softmax(0).max(0)
    return Turn(question, options[int(best)], confidence=float(confidence))
