"""Reading what a run left, and the same run in plain PyTorch."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from seesay.models.folder import MODELS
from seesay.shards import ShardSet, ShardWriter
from seesay.shards.format import Manifest
from seesay.storage import Folder
from seesay.training.objectives import objective_for
from seesay.training.optimizer import make_optimizer, set_rate


def metrics(output, key="loss"):
    lines = Path(output, "metrics.jsonl").read_text().splitlines()
    return [record[key] for record in map(json.loads, lines) if key in record]


def weights(output):
    return load_file(Path(output, "model", "model.safetensors"))


def plain_run(job):
    """The losses and last weights of a textbook loop over whole batches."""
    shards = ShardSet(job.data)
    torch.manual_seed(job.seed)
    model = MODELS[job.model_name].create(job.model, shards).train()
    objective = objective_for(model)
    optimizer, losses = make_optimizer(model, job.optimizer), []
    for step in range(job.steps):
        batch = objective.collate(shards.batch(step, job.batch_size, job.seed))
        loss = objective(batch) / batch.targets
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.optimizer.clip_norm)
        set_rate(optimizer, job.optimizer.rate(step + 1, job.steps))
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()


def assert_matches_plain_pytorch(output, job):
    losses, expected = plain_run(job)
    assert metrics(output, "step") == list(range(1, job.steps + 1))
    assert metrics(output) == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(weights(output), dict(expected), atol=1e-4, rtol=0)


def assert_same_run(output, other):
    """Bit for bit."""
    for key in ("step", "tokens", "loss"):
        assert metrics(output, key) == metrics(other, key)
    torch.testing.assert_close(weights(output), weights(other), atol=0, rtol=0)


def checkpoints(output):
    return sorted(int(folder.name[5:]) for folder in Path(output, "checkpoints").iterdir())


def interrupt(output, step):
    """Make a finished run one that was killed while it wrote the checkpoint of `step`."""
    shutil.rmtree(Path(output, "model"))
    Path(output, f"checkpoints/step-{step:09d}/config.json").unlink(missing_ok=True)


def write_shards(folder, corpus, task="jsonl"):
    manifest = Manifest(task=task, settings={}, features=corpus.features)
    ShardWriter(Folder(folder), manifest).write(corpus.dialogs)
    return folder
