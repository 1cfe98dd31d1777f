"""One rank's slice of each global batch, as micro-batches."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise

import numpy as np
import torch
from torch import distributed

from seesay.shards import ShardSet
from seesay.shards.order import shuffled
from seesay.training.job import Job
from seesay.training.objectives import Objective
from seesay.training.start import learnable
from seesay.training.step import MicroBatch

PREFETCHED_BATCHES = 4


class DataLoader:
    """Every rank must make one at the same time. With `limit`, it has only so many dialogs."""

    def __init__(self, url: str, objective: Objective, job: Job, limit: int | None = None) -> None:
        self.shards = ShardSet(url, objective.model.features)
        self.objective, self.job = objective, job
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        found = learnable(self.shards, objective)
        first = next(found)
        self.dummy_batch = objective.collate(self.shards.read([first]))
        self.indices = np.arange(len(self.shards))
        if job.model.objective == "relevance":  # so few are annotated that steps would be empty
            shared = [np.array([first, *found]) if self.rank == 0 else None]
            distributed.broadcast_object_list(shared)
            self.indices = np.asarray(shared[0])
        if limit:
            self.indices = np.sort(self.indices[shuffled(len(self.indices), 0, 0)[:limit]])
        self.order = self.shards.order(job.batch_size, job.seed, self.indices, job.per_picture)

    def epoch(self) -> range:
        return range(self.order.batches_per_epoch)

    def batches(self, numbers: Sequence[int]) -> Iterator[list[MicroBatch]]:
        """Read ahead by a thread. The numbers count from 0."""
        # The setting is the thread's own. A second OpenMP team would slow every op of the first.
        with ThreadPoolExecutor(1, "prefetch", torch.set_num_threads, (1,)) as pool:
            futures = (pool.submit(self._micro_batches, number) for number in numbers)
            ahead = deque(islice(futures, PREFETCHED_BATCHES))
            while ahead:
                ahead.extend(islice(futures, 1))
                yield ahead.popleft().result()

    def _micro_batches(self, number: int) -> list[MicroBatch]:
        job = self.job
        slices = self.order.slices(number, self.ranks)
        own = self.shards.read(self.indices[slices[self.rank]])
        dialogs = list(filter(self.objective.examples, own))
        count = math.ceil(len(slices[0]) / (job.micro_batch_size or job.batch_size))
        bounds = [-(-len(dialogs) * n // count) for n in range(count + 1)]
        shares = (dialogs[start:stop] for start, stop in pairwise(bounds))
        collate, dummy = self.objective.collate, MicroBatch(self.dummy_batch, 0)
        return [MicroBatch(collate(share)) if share else dummy for share in shares]
