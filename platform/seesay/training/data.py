"""Where a job's shard sets lie, and how they come to be there."""

from dataclasses import replace
from itertools import islice
from typing import Any

from seesay.cluster import absolute_url
from seesay.errors import SeesayError
from seesay.prepare import prepare
from seesay.tasks import parse_source
from seesay.tasks.source import Reading, Source
from seesay.training.job import Job


def resolved(job: Job) -> Job:
    """The job with every place named, as workers understand it whatever their working directory."""
    output, data, validation = absolute_url(job.output), job.data, job.validation
    if job.prepare is not None:
        source = parse_source(job.prepare)
        split = _training_split(source)
        data = (data or f"{output}/data/{split}").rstrip("/")
        if split and not data.endswith(f"/{split}"):
            raise SeesayError(
                f"data is {data}, but the prepare section writes FOLDER/{split}: "
                "name that, or set prepare=null to train on other shards"
            )
        if validation and validation.data is None:
            if "val" not in source.splits():
                raise SeesayError("validation.data is missing, and prepare makes no val split")
            validation = replace(validation, data=f"{data.removesuffix(split)}val")
    if validation:
        validation = replace(validation, data=absolute_url(str(validation.data)))
    return replace(job, output=output, data=absolute_url(str(data)), validation=validation)


def prepare_data(job: Job) -> None:
    """Make what the `prepare` section of a resolved job describes, unless it is there."""
    if job.prepare is not None:
        source = parse_source(job.prepare)
        prepare(source, str(job.data).removesuffix(_training_split(source)))


def prepare_sample(settings: dict[str, Any], dialogs: int, folder: str) -> str:
    """A shard set of only the first dialogs that a `prepare` section would train on."""
    source = parse_source(settings)

    class Sample(type(source)):  # type: ignore[misc]
        def splits(self) -> list[str]:
            return [_training_split(source)]

        def read(self, split: str) -> Reading:
            reading = source.read(split)
            return replace(reading, dialogs=dict(islice(reading.dialogs.items(), dialogs)))

    return prepare(Sample(**vars(source)), folder, ray=False)[0]


def _training_split(source: Source) -> str:
    return "train" if "train" in source.splits() else source.splits()[0]
