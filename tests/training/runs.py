"""Reading what a run left, and the same run in plain PyTorch."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from seesay.models.folder import MODELS
from seesay.shards import ShardSet
from seesay.training.optimizer import make_optimizer, set_rate


def metrics(output, key="loss"):
    lines = Path(output, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)[key] for line in lines]


def weights(output):
    return load_file(Path(output, "model", "model.safetensors"))


def plain_run(job):
    """The losses and last weights of a textbook loop over whole batches."""
    shards = ShardSet(job.data)
    torch.manual_seed(job.seed)
    model = MODELS[job.model_name].create(job.model, shards).train()
    optimizer, losses = make_optimizer(model, job.optimizer), []
    for step in range(job.steps):
        batch = model.collate(shards.batch(step, job.batch_size, job.seed))
        loss = model(batch) / batch.targets
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.optimizer.clip_norm)
        set_rate(optimizer, job.optimizer.rate(step + 1, job.steps))
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()
