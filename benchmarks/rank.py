"""Scoring 100 options a turn, from text and image features to scores."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from benchmarks.harness import Options, Result, compare, measure
from benchmarks.models import every_turn, twins
from seesay.dialog import Prompt
from seesay.inference.ranking import rank

Scorer = Callable[[Sequence[Prompt], Sequence[Sequence[str]]], list[list[float]]]


def run(options: Options) -> Iterator[Result]:
    on_gpu = options.device.type == "cuda"
    ours, stock, dialogs = twins(options, 4 if on_gpu else 1)
    turns = every_turn(dialogs)[:: 1 if on_gpu else 3]
    candidates = [prompt.turn.options for prompt in turns]

    def in_batches(score: Scorer, size: int) -> list[list[float]]:
        batches = [slice(start, start + size) for start in range(0, len(turns), size)]
        return [scores for batch in batches for scores in score(turns[batch], candidates[batch])]

    for size in (1, 10) if on_gpu else (1,):
        scorers: list[Scorer] = [partial(rank, ours), stock.score]
        works = [partial(in_batches, score, size) for score in scorers]
        found, expected = (torch.tensor(work()) for work in works)
        our_cost, cost = (measure(work, options) for work in works)
        yield compare(
            f"rank, {size} at a time",
            "transformers",
            our_cost,
            cost,
            turns_per_s=round(len(turns) / our_cost.seconds, 1),
            largest_relative_difference=f"{(found / expected - 1).abs().max():.1e}",
        )
