"""Extracts many pictures in order: in this process, or with every core or GPU of a Ray cluster."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from PIL import Image

from seesay import cluster
from seesay.dialog import FeatureSpec
from seesay.vision.extractor import Extractor, Features

Picture = Path | Image.Image

WORTH_RAY_S = 300  # a shorter job would not repay starting Ray and loading the models again
TIMED_BATCHES = 2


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
            if ray is None and done == TIMED_BATCHES and left_s > WORTH_RAY_S and _ray_can_help():
                break
    if first := next(batches, None):
        yield from _on_ray(extractor.specs, chain([first], batches))


def _ray_can_help() -> bool:
    """Whether Ray could use more than this process does."""
    if os.environ.get("RAY_ADDRESS"):
        return True
    if torch.cuda.is_available():
        return torch.cuda.device_count() > 1
    return torch.get_num_threads() > 4  # beyond that, one process scales poorly


def _on_ray(
    specs: Mapping[str, FeatureSpec], batches: Iterable[list[Picture]]
) -> Iterator[Features]:
    # Files travel as bytes, so that workers need not see this machine's disks.
    sent = ([p.read_bytes() if isinstance(p, Path) else p for p in batch] for batch in batches)
    with cluster.connect():
        import ray

        shares = worker_shares(ray.available_resources())
        with closing(cluster.map_on_actors(partial(_start_worker, specs), sent, shares)) as results:
            yield from chain.from_iterable(results)


def _start_worker(specs: Mapping[str, FeatureSpec]) -> Extractor:
    torch.set_num_threads(1)
    return Extractor(specs)


def worker_shares(free: Mapping[str, float]) -> list[dict[str, int]]:
    """A worker for each free GPU or, where there is none, for each free core."""
    if gpus := int(free.get("GPU", 0)):
        return [{"num_gpus": 1, "num_cpus": 0}] * gpus
    return [{"num_cpus": 1}] * max(1, int(free.get("CPU", 0)))
