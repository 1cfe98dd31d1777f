"""The model that a run begins with."""

from collections.abc import Iterator
from dataclasses import asdict

import torch

from seesay.errors import SeesayError
from seesay.models.folder import MODELS, check_features, opened_model, read_config
from seesay.models.protocol import DialogModel
from seesay.shards import ShardSet
from seesay.training.job import Job
from seesay.training.optimizer import freeze
from seesay.training.texts import check_held_out, fit_to_lengths


def first_model(job: Job, shards: ShardSet) -> DialogModel:
    """On the CPU: a new model, or that of `start_from` under the job's settings."""
    torch.manual_seed(job.seed)
    if job.start_from is None:
        return MODELS[job.model_name].create(job.model, shards)
    if (name := read_config(job.start_from)["model"]) != job.model_name:
        raise SeesayError(f"start_from: {job.start_from} holds {name}, not {job.model_name}")
    with opened_model(job.start_from, "cpu") as (earlier, folder):
        model = type(earlier).restore(job.model, {**shards.features, **earlier.features}, folder)
    try:
        model.load_state_dict(earlier.state_dict())
    except RuntimeError as error:
        now, then = asdict(job.model), asdict(earlier.config)
        changes = ", ".join(f"model.{key}={then[key]}" for key in now if now[key] != then[key])
        raise SeesayError(
            f"start_from: the weights of {job.start_from} do not fit the job's model; "
            f"they were trained with {changes}"
        ) from error
    check_features(model, shards.features)
    model.longest_answer = earlier.longest_answer
    return model


def checked_model(job: Job) -> DialogModel:
    """The first model of a resolved job, once it is clear that it can use the job's data."""
    training = ShardSet(str(job.data))
    model = first_model(job, training)
    freeze(model, job.optimizer)
    next(learnable(training, model))
    fit_to_lengths(model, training)
    if job.validation:
        held_out = ShardSet(str(job.validation.data))
        check_features(model, held_out.features)
        next(learnable(held_out, model))
        fit_to_lengths(model, held_out)
        check_held_out(training, held_out)
    return model


def learnable(shards: ShardSet, model: DialogModel) -> Iterator[int]:
    """The indices of the dialogs that the model has something to learn from: at least one."""
    found = (index for index, dialog in enumerate(shards.texts()) if model.examples(dialog))
    if (first := next(found, None)) is None:
        lack = "dense annotation" if model.config.objective == "relevance" else "answered turn"
        raise SeesayError(f"{shards.url} holds no {lack} to learn from")
    yield first
    yield from found
