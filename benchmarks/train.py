"""Whole training steps of the papers' models: forward, backward, clipping and AdamW."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks import raanet_by_round
from benchmarks.harness import Cost, Options, Result, compare, in_turns, peak_bytes
from benchmarks.models import every_turn, twins
from benchmarks.plain import PlainStrategy, mean_loss
from seesay.linear import use_fast_linear
from seesay.training.costs import flops_per_token, peak_flops
from seesay.training.objectives import Likelihood
from seesay.training.optimizer import OptimizerConfig
from seesay.training.step import compile_layers

GPU_DIALOGS = 32  # in a step, if they fit
DIALOG_BYTES = 3.3 * 2**30  # the padded peer's activations, with room for the weights
STEPS = {"cpu": 3, "cuda": 8}
POOL = 8  # grouping by length sorts so many times the turns that are timed


def run(options: Options) -> Iterator[Result]:
    for case, results in {"crossmod": _crossmod, "raanet": raanet_by_round.run}.items():
        if case.startswith(options.cases):
            yield from results(options)


def _crossmod(options: Options) -> Iterator[Result]:
    device = options.device
    size, count = _dialogs_in_a_step(device), STEPS[device.type]
    model, stock, dialogs = twins(options, size * count * POOL, option_count=1)
    ours = Likelihood(model)
    # Dialogs, and for grouping turns, are taken evenly from all lengths: the text is alike.
    chosen = sorted(dialogs, key=lambda dialog: ours.collate([dialog]).tokens)[POOL // 2 :: POOL]
    steps = [chosen[n::count] for n in range(count)]
    turns = len(every_turn(steps[0]))
    by_length = sorted(every_turn(dialogs), key=lambda turn: stock.collate([turn]).tokens)
    middles = range((POOL - 1) * turns // 2, len(by_length), POOL * turns)
    packed = [ours.collate(step) for step in steps]
    padded = {
        "transformers": [stock.collate(every_turn(step)) for step in steps],
        "transformers-grouped": [stock.collate(by_length[n : n + turns]) for n in middles],
    }

    losses = mean_loss(ours, packed[0]), mean_loss(stock, padded["transformers"][0])
    tokens = sum(batch.tokens for batch in packed) / count
    flops = tokens * flops_per_token(ours, [packed[count // 2]])
    use_fast_linear(ours)  # as `seesay train` does
    for mode in ["eager", "compiled"] if device.type == "cuda" else ["eager"]:
        if mode == "compiled":
            compile_layers(model)
            stock.compile_layers()
        our_cost = _step_cost(ours, packed, ours.collate(steps[0][:1]), options)
        details = {
            "turns_per_s": round(turns / our_cost.seconds, 2),
            "tokens": round(tokens),
            "step_tflop": round(flops / 1e12, 3),
        }
        if peak := device.type == "cuda" and peak_flops(torch.cuda.get_device_name(device)):
            details["mfu"] = round(flops / our_cost.seconds / peak, 3)
        for peer, batches in padded.items():
            cost = _step_cost(stock, batches, stock.collate(by_length[:2]), options)
            peer_tokens = round(sum(batch.tokens for batch in batches) / count)
            case = f"train, {turns} turns a step, both {mode}"
            peer_turns = sum(len(batch.labels) for batch in batches) / count
            work = {"loss": losses, "turns": (turns, peer_turns)}
            yield compare(case, peer, our_cost, cost, work, **details, peer_tokens=peer_tokens)


def _dialogs_in_a_step(device: torch.device) -> int:
    if device.type == "cpu":
        return 1
    fitting = torch.cuda.get_device_properties(device).total_memory / DIALOG_BYTES
    return max(min(GPU_DIALOGS, int(fitting)), 1)


def _step_cost(model: Any, batches: Sequence[Any], small: Any, options: Options) -> Cost:
    """The mean time, and the peak of the longest batch with the weights and Adam's moments."""
    step = PlainStrategy(model, OptimizerConfig()).step
    (seconds,) = in_turns([step], small, batches, options)
    held = 3 * sum(parameter.nbytes for parameter in model.parameters())
    peak = peak_bytes(partial(step, max(batches, key=lambda batch: batch.tokens)), options.device)
    torch.cuda.empty_cache()
    return Cost(seconds / len(batches), (held + peak) / 2**20)
