"""Extracts many pictures in order: in this process, or with every core or GPU of a Ray cluster."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from seesay import cluster
from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.vision.extractor import Extractor

Picture = Path | Image.Image
Features = dict[str, np.ndarray]

WORTH_RAY_S = 300  # a shorter job would not repay starting Ray and loading the models again
TIMED_BATCHES = 2
BATCHES_IN_FLIGHT = 2  # for each worker, so that none waits for its next


def extract_all(
    extractor: Extractor,
    names: Sequence[str],
    picture: Callable[[str], Picture],
    ray: bool | None = None,
) -> Generator[Features, None, None]:
    """With `ray=None`, the first batches run here, and their speed decides about the rest."""
    size = extractor.batch_size
    batches = (list(map(picture, names[n : n + size])) for n in range(0, len(names), size))
    if not ray:
        for done, batch in enumerate(batches, 1):
            started = time.monotonic()
            features = extractor(batch)
            left_s = (time.monotonic() - started) * (len(names) / size - done)
            yield from features
            if ray is None and done == TIMED_BATCHES and left_s > WORTH_RAY_S and _has_room():
                break
    if first := next(batches, None):
        yield from _on_ray(extractor.specs, chain([first], batches))


def _has_room() -> bool:
    """Whether Ray could use more than this process does."""
    if os.environ.get("RAY_ADDRESS"):
        return True
    if torch.cuda.is_available():
        return torch.cuda.device_count() > 1
    return torch.get_num_threads() > 4  # beyond that, one process scales poorly


class _Worker:
    def __init__(self, specs: Mapping[str, FeatureSpec]) -> None:
        torch.set_num_threads(1)
        self.extractor = Extractor(specs)

    def extract(self, pictures: Sequence[Picture | bytes]) -> list[Features]:
        return self.extractor(pictures)


def _on_ray(
    specs: Mapping[str, FeatureSpec], batches: Iterable[list[Picture]]
) -> Iterator[Features]:
    with cluster.connect():
        import ray

        # A worker that dies, as on a lost node, is replaced and its batches are run again.
        actor: Any = ray.remote(max_restarts=3, max_task_retries=3)(_Worker)
        shares = worker_shares(ray.available_resources())
        workers = [actor.options(**share).remote(specs) for share in shares]
        pending: deque[Any] = deque()
        try:
            for worker, batch in zip(cycle(workers), batches, strict=False):
                # Files travel as bytes, so that workers need not see this machine's disks.
                sent = [p.read_bytes() if isinstance(p, Path) else p for p in batch]
                pending.append(worker.extract.remote(sent))
                if len(pending) >= BATCHES_IN_FLIGHT * len(workers):
                    yield from ray.get(pending.popleft())
            while pending:
                yield from ray.get(pending.popleft())
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise SeesayError(f"extraction on Ray failed: {cause}") from error
        finally:
            for worker in workers:
                ray.kill(worker)


def worker_shares(free: Mapping[str, float]) -> list[dict[str, int]]:
    """A worker for each free GPU or, where there is none, for each free core."""
    if gpus := int(free.get("GPU", 0)):
        return [{"num_gpus": 1, "num_cpus": 0}] * gpus
    return [{"num_cpus": 1}] * max(1, int(free.get("CPU", 0)))
