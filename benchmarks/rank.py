"""Scoring 100 options a turn, from text and image features to scores."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from benchmarks.floor import describe_floor
from benchmarks.harness import Options, Result, in_turns
from benchmarks.models import every_turn, in_each_precision, twins
from seesay.dialog import Prompt
from seesay.inference.ranking import rank

Scorer = Callable[[Sequence[Prompt], Sequence[Sequence[str]]], list[list[float]]]


def run(options: Options) -> Iterator[Result]:
    on_gpu = options.device.type == "cuda"
    ours, stock, dialogs = twins(options, 2 if options.tiny else 5 if on_gpu else 11)
    spare, *others = dialogs
    turns = every_turn(others) if on_gpu else [Prompt(d, n) for n, d in enumerate(others)]
    models = in_each_precision(ours, options)
    scorers: list[Scorer] = [partial(rank, model) for model in models.values()]
    scorers.append(stock.score)

    def keep(score: Scorer, scores: list[list[float]], batch: Sequence[Prompt]) -> None:
        scores += score(batch, [prompt.turn.options for prompt in batch])

    for size in (1, 10) if on_gpu else (1,):
        scores: list[list[list[float]]] = [[] for _ in scorers]
        works = [partial(keep, *pair) for pair in zip(scorers, scores, strict=True)]
        batches = [turns[start : start + size] for start in range(0, len(turns), size)]
        *times, peer_s = in_turns(works, [Prompt(spare, 4)], batches, options)
        *found, expected = torch.tensor(scores)
        for precision, seconds, ours_found in zip(models, times, found, strict=True):
            details: dict[str, float | str] = {
                "peer_in": options.precision,
                "largest_relative_difference": f"{(ours_found / expected - 1).abs().max():.1e}",
            }
            if precision == options.precision:
                details |= describe_floor(ours, works[0], batches, options)
            case = f"rank, {size} at a time, {precision}"
            work = {"mean_score": (float(ours_found.mean()), float(expected.mean()))}
            times_s = seconds / len(turns), peer_s / len(turns)
            yield Result(case, "transformers", *times_s, details, work)
