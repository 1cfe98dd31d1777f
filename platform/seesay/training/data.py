"""Where a job's shard sets lie, and how they come to be there."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from seesay.errors import SeesayError
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay.shards.order import batches_per_epoch
from seesay.storage import absolute_url
from seesay.tasks import parse_task
from seesay.tasks.task import Reading, Task
from seesay.training.job import Job


def resolved(job: Job) -> Job:
    """The job with every URL absolute, since workers have another working directory."""
    output, data, validation = absolute_url(job.output), job.data, job.validation
    if job.prepare is not None:
        task = parse_task(job.prepare)
        split = _training_split(task)
        data = (data or f"{output}/data/{split}").rstrip("/")
        if split and not data.endswith(f"/{split}"):
            raise SeesayError(
                f"data is {data}, but the prepare section writes FOLDER/{split}: "
                "name that, or set prepare=null to train on other shards"
            )
        if validation and validation.data is None:
            if "val" not in task.splits():
                raise SeesayError(
                    "validation.data is missing, and prepare makes no val split: "
                    "name a shard set, or set validation=null"
                )
            validation = replace(validation, data=f"{data.removesuffix(split)}val")
    if validation:
        validation = replace(validation, data=absolute_url(str(validation.data)))
    return replace(job, output=output, data=absolute_url(str(data)), validation=validation)


def prepare_data(job: Job) -> None:
    """Make what the `prepare` section of a resolved job describes, unless it is there."""
    if job.prepare is not None:
        task = parse_task(job.prepare)
        prepare(task, str(job.data).removesuffix(_training_split(task)))


def with_steps(job: Job) -> Job:
    """A resolved job whose data is there, with its epochs as steps."""
    if job.epochs is None:
        return job
    shards = ShardSet(str(job.data))
    dialogs = len(shards)
    if job.model.objective == "relevance":  # batches hold only the annotated ones
        dialogs = sum(any(any(turn.relevance) for turn in d.turns) for d in shards.texts())
    steps = math.ceil(round(job.epochs * batches_per_epoch(dialogs, job.batch_size), 6))
    return replace(job, steps=max(steps, 1), epochs=None)


def prepare_sample(settings: dict[str, Any], dialogs: int, folder: str) -> str:
    """A shard set of only the first dialogs that a `prepare` section would train on."""
    task = parse_task(settings)

    class Sample(type(task)):  # type: ignore[misc]
        def splits(self) -> list[str]:
            return [_training_split(task)]

        def read_splits(self, splits: Sequence[str]) -> list[Reading]:
            [reading] = task.read_splits(splits)
            return [replace(reading, dialogs=dict(islice(reading.dialogs.items(), dialogs)))]

    return prepare(Sample(**vars(task)), folder, ray=False)[0]


def _training_split(task: Task) -> str:
    return "train" if "train" in task.splits() else task.splits()[0]
