"""Runs a model over a shard set, and gives the task's metrics."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from math import isnan
from pathlib import Path
from typing import Any

from tqdm import tqdm

from seesay.dialog import Dialog, Prompt
from seesay.errors import SeesayError
from seesay.inference.generation import generate
from seesay.inference.ranking import rank
from seesay.models.folder import check_features
from seesay.models.protocol import DialogModel
from seesay.scoring.means import Means
from seesay.scoring.ranks import has_labels, rank_metrics, ranks_from_scores
from seesay.scoring.visdial import writing_submission
from seesay.shards import ShardSet
from seesay.tasks import TASKS
from seesay.tasks.accuracy import marks
from seesay.tasks.source import require_positive

Rounds = Callable[[Dialog], list[int]]  # picks some of a dialog's turns, from 0


def evaluate(
    model: DialogModel,
    url: str,
    swap_images: bool = False,
    *,
    submission: Path | None = None,
    batch_size: int = 64,  # in turns
) -> dict[str, Any]:
    """After the true earlier turns, the model ranks a turn's options, or else writes its answer.

    With `swap_images`, each dialog is shown another dialog's picture. A model that scores as well
    as before does not look at the picture. `submission` is where to write VisDial's EvalAI file.
    """
    require_positive("the batch size", batch_size)
    data = ShardSet(url)
    answer_metrics = TASKS[data.task].metrics
    if answer_metrics is None:
        raise SeesayError(
            f"{data.url} holds COMET dialogs, and no model reads albums yet: "
            "score prediction files with `seesay score comet`"
        )
    check_features(model, data.features)
    data = ShardSet(url, model.features)
    _check_outcome(data, submission)
    means, metrics = Means(), {}

    if any(map(_ranked_rounds, data.texts())):
        prompts = _prompts(data, _ranked_rounds, swap_images)
        with writing_submission(submission) if submission else nullcontext() as submit:
            for prompt, ranks in _rank_options(model, prompts, batch_size):
                means.add(prompt.dialog.id, rank_metrics(prompt.dialog.turns[prompt.round], ranks))
                if submit:
                    submit(prompt, ranks)

    if dialogs := list(filter(_written_rounds, data.texts())):
        turns = generate(model, _prompts(data, _written_rounds, swap_images), batch_size)
        written = (turn.answer or "" for turn in turns)
        answers = [_by_turn(dialog, written) for dialog in dialogs]
        metrics = answer_metrics(dialogs, answers)
        for dialog, *_, right in marks(dialogs, answers):
            means.add(dialog.id, {"accuracy": right})

    metrics = means.metrics() | metrics
    return metrics | {"intervals": means.intervals()} if metrics else {}


def _ranked_rounds(dialog: Dialog) -> list[int]:
    return [n for n, turn in enumerate(dialog.turns) if turn.options]


def _written_rounds(dialog: Dialog) -> list[int]:
    last = dialog.turns[-1]
    if last.options and last.answer is None:  # as in VisDial's test split: the rest is history
        return []
    return [n for n, t in enumerate(dialog.turns) if not t.options and t.answer is not None]


def _check_outcome(data: ShardSet, submission: Path | None) -> None:
    """Before any work, refuse a run that would give no figure, or not the file asked for."""
    if submission:
        if data.task != "visdial" or not any(map(_ranked_rounds, data.texts())):
            raise SeesayError(f"{data.url} is not VisDial with options, so it has no submission")
    elif not any(map(_is_scored, data.texts())):
        advice = ": write its ranks with --submission FILE" if data.task == "visdial" else ""
        raise SeesayError(f"{data.url} has no true answers to score against{advice}")


def _is_scored(dialog: Dialog) -> bool:
    return bool(_written_rounds(dialog)) or any(map(has_labels, dialog.turns))


def _prompts(data: ShardSet, rounds: Rounds, swap_images: bool) -> Iterator[Prompt]:
    shown = _with_other_pictures(data) if swap_images else data
    for dialog in tqdm(shown, "evaluate", len(data), leave=False, unit=" dialogs", disable=None):
        yield from (Prompt(dialog, n) for n in rounds(dialog))


def _rank_options(
    model: DialogModel, prompts: Iterator[Prompt], batch_size: int
) -> Iterator[tuple[Prompt, list[int]]]:
    while batch := list(islice(prompts, batch_size)):
        turns = [prompt.turn for prompt in batch]
        scored = rank(model, batch, [turn.options for turn in turns])
        for prompt, turn, scores in zip(batch, turns, scored, strict=True):
            if any(map(isnan, scores)):
                place = f"dialog {prompt.dialog.id}, round {prompt.round + 1}"
                raise SeesayError(f"{place}: the model scores an option as NaN, which has no rank")
            yield prompt, ranks_from_scores(turn, scores)


def _by_turn(dialog: Dialog, written: Iterator[str]) -> list[str | None]:
    rounds = _written_rounds(dialog)
    return [next(written) if n in rounds else None for n in range(len(dialog.turns))]


def _with_other_pictures(data: ShardSet) -> Iterator[Dialog]:
    """Dialogs about one picture are stored together, and each run takes the picture before it."""
    (previous,) = data.read([len(data) - 1])
    lender = previous
    for dialog in data:
        if dialog.images != previous.images:
            lender = previous
        if lender.images == dialog.images:
            raise SeesayError(f"{data.url} has only one picture, so there is none to swap with")
        yield replace(dialog, features=lender.features)
        previous = dialog
