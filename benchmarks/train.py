"""Whole training steps of the paper's model: forward, backward, clipping and AdamW."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Cost, Options, Result, compare, measure
from benchmarks.models import every_turn, twins
from seesay.models.protocol import Batch
from seesay.training.optimizer import OptimizerConfig
from seesay.training.step import PlainEngine, train_step

DIALOGS_A_STEP = {"cpu": 1, "cuda": 32}
STEPS = 4
POOL = 8  # grouping by length sorts so many times the turns that are timed


def run(options: Options) -> Iterator[Result]:
    size = DIALOGS_A_STEP[options.device.type]
    ours, stock, dialogs = twins(options, size * STEPS * POOL, option_count=1)
    steps = [dialogs[n * size : (n + 1) * size] for n in range(STEPS)]
    packed = [ours.collate(step) for step in steps]
    turns = len(every_turn(steps[0]))
    by_length = sorted(every_turn(dialogs), key=lambda turn: stock.collate([turn]).tokens)
    middles = range(POOL // 2 * turns, len(by_length), POOL * turns)
    padded = {
        "transformers": [stock.collate(every_turn(step)) for step in steps],
        "transformers-grouped": [stock.collate(by_length[n : n + turns]) for n in middles],
    }

    with FlopCounterMode(display=False) as counter:  # attention's own products are not counted
        for batch in packed:
            ours(batch.to(options.device)).backward()
    ours.zero_grad()

    our_cost = _step_cost(ours, packed, options)
    details = {
        "turns_per_s": round(turns / our_cost.seconds, 1),
        "tflops": round(counter.get_total_flops() / STEPS / our_cost.seconds / 1e12, 3),
    }
    for mode in ["eager", "compiled"] if options.device.type == "cuda" else ["eager"]:
        if mode == "compiled":
            stock.compile_layers()
        for peer, batches in padded.items():
            case = f"train, {turns} turns a step, peer {mode}"
            yield compare(case, peer, our_cost, _step_cost(stock, batches, options), **details)


def _step_cost(model: Any, batches: Sequence[Batch], options: Options) -> Cost:
    engine = PlainEngine(model, OptimizerConfig())
    cost = measure(lambda: [train_step(engine, batch, rate=1e-5) for batch in batches], options)
    torch.cuda.empty_cache()
    return cost._replace(seconds=cost.seconds / len(batches))
