"""The model that a run begins with, and the checks that it can use the run's data."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.models.folder import MODELS, check_features, opened_model, read_config
from seesay.models.interface import DialogModel, refuse_if_long
from seesay.shards import ShardSet
from seesay.training.job import Job
from seesay.training.objectives import Objective, objective_for
from seesay.training.optimizer import freeze

SHORT_CHARACTERS = 60  # an ASCII text has hardly more tokens than characters


def first_model(job: Job, shards: ShardSet) -> DialogModel:
    """On the CPU: a new model, or that of `start_from` under the job's settings."""
    torch.manual_seed(job.seed)
    if job.start_from is None:
        return MODELS[job.model_name].create(job.model, shards)
    if (name := read_config(job.start_from)["model"]) != job.model_name:
        raise SeesayError(f"start_from: {job.start_from} holds {name}, not {job.model_name}")
    with opened_model(job.start_from, "cpu") as (earlier, folder):
        model = _taking_over(earlier, job, shards, folder)
    check_features(model, shards.features)
    model.longest_answer = earlier.longest_answer
    return model


def _taking_over(earlier: DialogModel, job: Job, shards: ShardSet, folder: Any) -> DialogModel:
    try:
        model = earlier.restore(job.model, {**shards.features, **earlier.features}, folder)
        model.load_state_dict(earlier.state_dict())
    except (RuntimeError, FileNotFoundError) as error:
        now, then = asdict(job.model), asdict(earlier.config)
        changes = ", ".join(f"model.{key}={then[key]}" for key in now if now[key] != then[key])
        raise SeesayError(
            f"start_from: the weights of {job.start_from} do not fit the job's model; "
            f"they were trained with {changes}"
        ) from error
    return model


def checked_model(job: Job) -> DialogModel:
    """The first model of a resolved job, once it is clear that it can use the job's data."""
    training = ShardSet(str(job.data))
    model = first_model(job, training)
    freeze(model, job.optimizer)
    check_features(model, training.features)
    check_dialogs(model, training)
    if job.validation:
        held_out = ShardSet(str(job.validation.data))
        check_features(model, held_out.features)
        check_dialogs(model, held_out)
        check_held_out(training, held_out)
    return model


def learnable(shards: ShardSet, objective: Objective) -> Iterator[int]:
    """The indices of the dialogs that the model has something to learn from: at least one."""
    found = (index for index, dialog in enumerate(shards.texts()) if objective.examples(dialog))
    if (first := next(found, None)) is None:
        raise SeesayError(f"{shards.url} holds no {objective.needs} to learn from")
    yield first
    yield from found


def check_dialogs(model: DialogModel, shards: ShardSet) -> None:
    """Count what the job's caps cut, and let the model write as much as it is taught to."""
    objective, caps, cut = objective_for(model), model.config.caps, Counter[str]()
    next(learnable(shards, objective))
    for dialog in shards.texts():
        objective.examples(dialog)  # refuses one that it cannot use
        texts = [(role, text) for role, text in _texts(dialog) if _may_be_long(text, caps[role])]
        counts = map(len, model.tokenize_texts([text for _, text in texts]) if texts else ())
        for (role, text), tokens in zip(texts, counts, strict=True):
            kept = min(tokens, caps[role] or tokens)
            cut[role] += kept < tokens
            try:
                refuse_if_long(text, kept)
            except SeesayError as error:
                raise SeesayError(f"{shards.url}, dialog {dialog.id}: {error}") from None
            if role == "answer":
                model.longest_answer = max(model.longest_answer, kept)
    if cuts := [
        f"{count:,} {role}(s) at {caps[role]} tokens" for role, count in cut.items() if count
    ]:
        print(f"In {shards.url}, the job's caps cut {', '.join(cuts)}", file=sys.stderr)


def check_held_out(training: ShardSet, validation: ShardSet) -> None:
    features = sorted(training.features.keys() & validation.features.keys())
    held_out = Counter(_fingerprints(validation, features))
    if shared := sum(held_out.pop(each, 0) for each in _fingerprints(training, features)):
        if not held_out:
            raise SeesayError(
                f"validation.data: all dialogs of {validation.url} are in the training data, so "
                "they cannot choose a model. Hold some out, or set validation=null"
            )
        print(
            f"{shared:,} of the {len(validation):,} validation dialogs are also trained on",
            file=sys.stderr,
        )


def _texts(dialog: Dialog) -> Iterator[tuple[str, str]]:
    yield "caption", dialog.caption
    for turn in dialog.turns:
        yield from (("question", turn.question), ("answer", turn.answer or ""))


def _may_be_long(text: str, cap: int | None) -> bool:
    return not text.isascii() or len(text) >= min(cap or SHORT_CHARACTERS, SHORT_CHARACTERS)


def _fingerprints(shards: ShardSet, features: list[str]) -> Iterator[bytes]:
    """Of each dialog's text and picture, whatever their names."""
    pictures = shards.feature_checksums(features[0]) if features else [0] * len(shards)
    for dialog, picture in zip(shards.texts(), pictures, strict=True):
        content = repr((int(picture), *_texts(dialog))).encode()
        yield hashlib.blake2b(content, digest_size=12).digest()
