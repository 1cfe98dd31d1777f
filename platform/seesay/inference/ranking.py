"""Scores for the options of many prompts at once."""

from collections.abc import Sequence

from seesay.dialog import Prompt, single_step
from seesay.inference.request import Request
from seesay.inference.scheduler import complete
from seesay.models.interface import DialogModel


def rank(
    model: DialogModel, prompts: Sequence[Prompt], options: Sequence[Sequence[str]]
) -> list[list[float]]:
    """For each prompt, a score for each of its options. Higher is better."""
    requests = [Request(single_step(*asked)) for asked in zip(prompts, options, strict=True)]
    completions = complete(model, (r for r in requests if r.options), len(prompts))
    return [next(completions).scores if request.options else [] for request in requests]
