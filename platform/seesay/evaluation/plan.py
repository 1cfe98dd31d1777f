"""Before any work: what there is to ask, whether it can be asked, and its pieces.

The pieces are the same for any number of workers.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from seesay.errors import SeesayError, note
from seesay.files import check_output, user_path
from seesay.models.folder import check_features
from seesay.models.interface import DialogModel
from seesay.shards import ShardSet
from seesay.shards.order import shuffled
from seesay.tasks import TASKS
from seesay.tasks.metrics import Metrics, has_labels

PIECE_TURNS = 512  # a worker holds the features of one piece at a time


class Piece(NamedTuple):
    dialogs: range
    lenders: list[int]  # for each, the dialog whose pictures it is shown: itself, unless swapped


@dataclass
class Plan:
    """What one pass over the text found."""

    dialogs: int = 0
    to_write: bool = False
    to_rank: bool = False
    has_true_ranks: bool = False
    answer_bytes: int = 0  # of the longest true answer, which has no more tokens
    piece_starts: list[int] = field(default_factory=list)
    pictures: list[int] = field(default_factory=list)  # for each dialog, the first with the same

    def pieces(self, swap_images: bool) -> list[Piece]:
        lenders = self._other_pictures() if swap_images else list(range(self.dialogs))
        bounds = pairwise([*self.piece_starts, self.dialogs])
        return [Piece(range(start, stop), lenders[start:stop]) for start, stop in bounds]

    def _other_pictures(self) -> list[int]:
        """At random, since neighbours in a user's file are often pictures of one kind."""
        distinct = sorted(set(self.pictures))
        ring = [distinct[n] for n in shuffled(len(distinct), seed=0, epoch=0)]
        before = {picture: ring[n - 1] for n, picture in enumerate(ring)}
        return [before[picture] for picture in self.pictures]


def metrics_of(task: str) -> type[Metrics]:
    return TASKS[task].metrics if task in TASKS else Metrics


def metrics_for(
    data: ShardSet, seed: int, options: Mapping[str, Any]
) -> tuple[Metrics, dict[str, Path]]:
    """Also gives the files to write. An option that only tunes another task's work is ignored."""
    kind, every = metrics_of(data.task), [task.metrics for task in TASKS.values()]
    own = {option.name for option in fields(kind)}
    defaults = {option.name: option.default for each in every for option in fields(each)}
    for name in options.keys() - own - kind.files.keys():
        if options[name] is not None and defaults.get(name) is None:
            others = " and ".join(f"--{other}" for other in kind.files) or "no files"
            raise SeesayError(
                f"{data.url} holds {data.task} dialogs, which have no --{name.replace('_', '-')} "
                f"(they have {others})"
            )
    files = {name: user_path(options[name]) for name in kind.files if options.get(name)}
    return kind(seed, **{name: options[name] for name in own & options.keys()}), files


def survey(data: ShardSet, metrics: Metrics, files: Mapping[str, Path]) -> Plan:
    plan, turns = Plan(len(data)), PIECE_TURNS
    by_name: dict[tuple[str, ...], int] = {}
    for index, dialog in enumerate(data.texts()):
        if turns >= PIECE_TURNS:
            plan.piece_starts.append(index)
            turns = 0
        turns += len(dialog.turns)
        stored_at = int(data.pictures[index])  # copies under other names are stored once too
        first = index if stored_at == index else plan.pictures[stored_at]
        plan.pictures.append(by_name.setdefault(dialog.images, first))
        answers = (len((turn.answer or "").encode()) for turn in dialog.turns)
        plan.answer_bytes = max(plan.answer_bytes, max(answers, default=0))
        plan.to_write |= bool(metrics.written(dialog))
        if not plan.has_true_ranks and (ranked := metrics.ranked(dialog)):
            plan.to_rank, plan.has_true_ranks = True, any(map(has_labels, ranked.values()))
    _check_data(data, plan, metrics, files)
    return plan


def _check_data(data: ShardSet, plan: Plan, metrics: Metrics, files: Mapping[str, Path]) -> None:
    for name, path in files.items():
        if metrics.files[name].holds_ranks and not plan.to_rank:
            raise SeesayError(f"{data.url} has no options to rank, so it has no --{name} file")
        if path.is_dir():
            raise SeesayError(f"{path} is a folder: give --{name} a file's name")
        layout = metrics.files[name]
        check_output(path, (), re.compile(f"{re.escape(layout.opening)}{layout.start}".encode()))
    if len({path.resolve() for path in files.values()}) < len(files):
        raise SeesayError(f"--{' and --'.join(files)} name the same file")
    if not (plan.to_write or plan.has_true_ranks or (files and plan.to_rank)):
        advice = [f": write its ranks with --{name} FILE" for name in metrics.files if plan.to_rank]
        raise SeesayError(f"{data.url} has no true answers to score against{''.join(advice)}")


def check_model(
    model: DialogModel,
    data: ShardSet,
    plan: Plan,
    metrics: Metrics,
    files: Mapping[str, Path],
    swap_images: bool,
) -> None:
    model.check_trained()
    check_features(model, data.features)
    metrics.check(model, data.url)
    if swap_images and not model.features:
        raise SeesayError("the model reads no picture, so --swap-images would change nothing")
    if swap_images and len(set(plan.pictures)) < 2:
        raise SeesayError(f"{data.url} has only one picture or album: none to swap with")
    if not model.generates:
        if text_files := [name for name in files if not metrics.files[name].holds_ranks]:
            raise SeesayError(f"the model only ranks options, so it has no --{text_files[0]} file")
        if not (plan.has_true_ranks or files):
            raise SeesayError(f"the model only ranks options, and {data.url} has none to score")
        if plan.to_write:
            note("the model only ranks, so no written answer is scored")
