"""A step of `seesay train`, beside the bare step on batches that already lie in memory."""

import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.harness import Options, Result
from benchmarks.plain import PlainStrategy
from benchmarks.text import dialogs_and_tokenizer
from seesay.cluster import connect
from seesay.dialog import FeatureSpec
from seesay.linear import use_fast_linear
from seesay.models.crossmod import CrossModConfig
from seesay.models.raanet import RaaNetConfig
from seesay.shards import ShardSet, ShardWriter
from seesay.shards.format import Manifest
from seesay.storage import Folder
from seesay.training.driver import train
from seesay.training.job import Job
from seesay.training.objectives import objective_for
from seesay.training.start import first_model

DIALOGS = 96
WARM_UP_STEPS = 2
STAGES = (0, 2)
FEATURES = {"patches": FeatureSpec(768, (14, 14), {}), "grid": FeatureSpec(512, (7, 7), {})}
SMALL_RAANET = RaaNetConfig(width=64, word_width=32, head_width=16, min_word_count=1)
SMALL_CROSSMOD = CrossModConfig(t5="google/flan-t5-small", width=256, heads=4, groups=2)
CASES: dict[str, dict[str, Any]] = {
    "crossmod, Flan-T5-small": {"model": SMALL_CROSSMOD, "batch_size": 2, "steps": 7},
    "raanet, 512 wide": {"model": RaaNetConfig(min_word_count=1), "batch_size": 8, "steps": 14},
    "raanet, 64 wide": {"model": SMALL_RAANET, "batch_size": 4, "steps": 62},
}


def run(options: Options) -> Iterator[Result]:
    cases = (
        {"tiny": {"model": SMALL_RAANET, "batch_size": 1, "steps": 3}} if options.tiny else CASES
    )
    with TemporaryDirectory() as folder, connect():
        _write_shards(f"{folder}/data", options)
        for name in filter(lambda name: name.startswith(options.cases), cases):
            job = Job(output="", data=f"{folder}/data", precision=options.precision, **cases[name])
            bare_s = _bare_step_s(job, options)
            for zero in STAGES[:1] if options.tiny else STAGES:
                output = Path(folder, f"{name} {zero}")
                train(replace(job, output=str(output), workers=1, zero=zero))
                lines = (output / "metrics.jsonl").read_text().splitlines()[WARM_UP_STEPS:]
                records = list(map(json.loads, lines))
                step_s, wait = (
                    statistics.mean(record[key] for record in records)
                    for key in ("step_s", "data_wait_ratio")
                )
                details = {"added": f"{step_s / bare_s - 1:+.0%}", "data_wait": f"{wait:.1%}"}
                yield Result(f"{name}, ZeRO-{zero}", "bare-step", step_s, bare_s, details)


def _write_shards(url: str, options: Options) -> None:
    dialogs, _ = dialogs_and_tokenizer(options, DIALOGS, option_count=1)

    def rows(spec: FeatureSpec) -> Any:
        assert spec.grid
        return torch.randn(spec.grid[0] * spec.grid[1], spec.width).half().numpy()

    ShardWriter(Folder(url), Manifest(task="jsonl", features=FEATURES)).write(
        replace(dialog, features={name: rows(spec) for name, spec in FEATURES.items()})
        for dialog in dialogs
    )


def _bare_step_s(job: Job, options: Options) -> float:
    """The same model on the same batches, in plain PyTorch."""
    shards = ShardSet(str(job.data))
    model = first_model(job, shards).to(options.device, options.dtype)
    use_fast_linear(model)
    objective = objective_for(model)
    batches = [
        objective.collate(shards.batch(n, job.batch_size, job.seed)) for n in range(job.steps)
    ]
    strategy, times = PlainStrategy(objective, job.optimizer), []
    for batch in batches:
        started_at = time.perf_counter()
        strategy.step(batch)  # it waits for the loss, and so for a GPU
        times.append(time.perf_counter() - started_at)
    return statistics.mean(times[WARM_UP_STEPS:])
