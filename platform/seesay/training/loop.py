"""What each worker runs."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, distributed

from seesay.errors import SeesayError
from seesay.models.folder import WEIGHTS_FILE, load_model, reading
from seesay.models.protocol import Batch
from seesay.shards import ShardSet
from seesay.training.job import Job
from seesay.training.output import MOMENTS_FILE, Output, Saved
from seesay.training.start import first_model, learnable
from seesay.training.step import train_step
from seesay.training.zero import ZeroEngine

T = TypeVar("T")

PREFETCHED_BATCHES = 4
LOG_EVERY_S = 1.0


def run(
    job: Job,
    data_url: str,
    checkpoint: Saved | None,
    device: torch.device,
    report: Callable[[dict[str, float]], None],
) -> None:
    shards = ShardSet(data_url)
    output = Output(job, shards.fingerprint)
    torch.manual_seed(job.seed)
    model = load_model(checkpoint.url, device) if checkpoint else first_model(job, shards)
    shards = ShardSet(data_url, model.features)
    engine = ZeroEngine(model, job, device)
    stand_in = model.collate(shards.read([next(learnable(shards, model))]))
    if checkpoint:
        _restore(engine, checkpoint, stand_in)

    def load(step: int) -> tuple[Batch, int]:
        dialogs = shards.batch(step - 1, job.batch_size, job.seed, engine.rank, engine.ranks)
        answered = list(filter(model.examples, dialogs))
        # A rank with nothing to learn from must still take part in every collective.
        return (model.collate(answered), 1) if answered else (stand_in, 0)

    steps = range(checkpoint.step + 1 if checkpoint else 1, job.steps + 1)
    records = []
    logged_at = started_at = time.perf_counter()
    for step, (batch, weight) in zip(steps, _prefetched(load, steps), strict=True):
        _seed(device, job.seed, step, engine.rank)
        rate = job.optimizer.rate(step, job.steps)
        result = train_step(engine, batch, rate, weight)
        now = time.perf_counter()
        if result.finite:
            timing = {"learning_rate": rate, "step_s": round(now - started_at, 5)}
            records.append({"step": step, **result._asdict(), **timing})
        saving = step % job.checkpoint_every == 0
        if saving or step == job.steps or not result.finite or now - logged_at > LOG_EVERY_S:
            if engine.rank == 0 and records:
                output.log(records)
                report(records[-1])
            records, logged_at = [], now
        if not result.finite:
            distributed.barrier()  # the first rank to fail ends the others
            raise SeesayError(
                f"at step {step} the loss is {result.loss:.4g} and the gradient's norm "
                f"{result.gradient_norm:.4g}: try a lower optimizer.learning_rate"
            )
        if saving:
            weights, moments = _gather(engine.weights()), _gather(engine.moments())
            if engine.rank == 0:
                output.save_checkpoint(step, model, weights, moments)
            del weights, moments
        started_at = time.perf_counter()

    weights = _gather(engine.weights())
    if engine.rank == 0:
        output.save_model(model, weights)


def _prefetched(load: Callable[[int], T], steps: range) -> Iterator[T]:
    # The setting is the thread's own. A second OpenMP team would slow every op of the first.
    with ThreadPoolExecutor(1, "prefetch", torch.set_num_threads, (1,)) as pool:
        futures = (pool.submit(load, step) for step in steps)
        ahead = deque(islice(futures, PREFETCHED_BATCHES))
        while ahead:
            ahead.extend(islice(futures, 1))
            yield ahead.popleft().result()


def _seed(device: torch.device, *key: int) -> None:
    """Dropout follows from the step, so a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _gather(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """All ranks help to put each tensor together, and the first keeps it."""
    keep = distributed.get_rank() == 0
    return {name: tensor.cpu().contiguous() for name, tensor in tensors if keep}


def _restore(engine: ZeroEngine, checkpoint: Saved, batch: Batch) -> None:
    with (
        reading(checkpoint.url) as folder,
        safe_open(folder / WEIGHTS_FILE, "pt") as weights,
        safe_open(folder / MOMENTS_FILE, "pt") as moments,
    ):
        files = {name: file for file in (weights, moments) for name in file.keys()}  # noqa: SIM118
        engine.restore(checkpoint.step, lambda name: files[name].get_tensor(name), batch)
