"""What a job would do and need, found with no cluster and without writing to its output."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from tempfile import TemporaryDirectory

import torch

from seesay.inference.precision import precision_on
from seesay.shards import ShardSet
from seesay.shards.format import FINISHED
from seesay.storage import Folder
from seesay.training import costs
from seesay.training.data import prepare_sample, resolved, with_steps
from seesay.training.job import Job
from seesay.training.objectives import objective_for
from seesay.training.start import checked_model, learnable
from seesay.training.step import checkpoint_activations

SAMPLED_DIALOGS = 16
MEASURED_DIALOGS = 2


def describe(job: Job) -> Iterator[str]:
    """The resolved job, then its costs as comments, so that the whole is a job file."""
    job = resolved(job)
    yield job.to_yaml()
    with TemporaryDirectory() as scratch:
        if job.prepare is not None and Folder(str(job.data)).size(FINISHED) is None:
            yield f"# The data is not prepared yet. The figures rest on {SAMPLED_DIALOGS} dialogs."
            sample = prepare_sample(job.prepare, SAMPLED_DIALOGS, scratch)
            job = replace(job, data=sample, validation=None)
        else:
            epoch = ShardSet(str(job.data)).batches_per_epoch(job.batch_size)
            steps = with_steps(job).steps
            yield f"# An epoch is {epoch:,} steps, so the run makes {steps / epoch:.3g}."
        yield from (f"# {line}" for line in _costs(job))


def _costs(job: Job) -> Iterator[str]:
    model = checked_model(job).train()
    objective = objective_for(model)
    total = model.parameter_count
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    yield f"Parameters: {total:,}, of which {trained:,} are trained."

    workers = job.workers or torch.cuda.device_count() or 1
    at_once = min(math.ceil(job.batch_size / workers), job.micro_batch_size or job.batch_size)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    width = 2 if precision_on(device, job.precision) == "bf16" else 4
    shards = ShardSet(str(job.data), model.features)
    dialogs = shards.read(islice(learnable(shards, objective), MEASURED_DIALOGS))
    if job.checkpoint_activations:
        checkpoint_activations(model)
    kept = sum(costs.activation_bytes(objective, objective.collate([d])) for d in dialogs)
    sizes = costs.state_bytes(trained, total - trained, width, job.zero, workers)._asdict()
    sizes["activations"] = kept / len(dialogs) * at_once * width / 4  # measured in fp32
    offloaded = sizes.pop("optimizer") if job.offload_optimizer else 0

    yield f"Estimated memory per GPU, with {workers} worker(s) taking {at_once} dialog(s) at once:"
    for name, size in (sizes | {"total": sum(sizes.values())}).items():
        yield f"  {name:12}{size / 2**30:8.2f} GiB"
    if offloaded:
        yield f"The optimizer takes {offloaded / 2**30:.2f} GiB of each worker's main memory."
    yield "CUDA and NCCL need 1 or 2 GiB more, and long dialogs more activations."
