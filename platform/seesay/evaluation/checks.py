"""Before any work, refuses a run that would give no figure, or not the file asked for."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from seesay.answer_files import check_output
from seesay.errors import SeesayError
from seesay.evaluation.plan import Plan
from seesay.models.folder import check_features
from seesay.models.protocol import DialogModel
from seesay.scoring.metrics import Metrics
from seesay.shards import ShardSet

TRAINED_ALIKE = ("official", "end-to-end")


def check_data(data: ShardSet, plan: Plan, metrics: Metrics, files: Mapping[str, Path]) -> None:
    for name, path in files.items():
        if name not in metrics.files:
            others = " and ".join(f"--{other}" for other in metrics.files) or "none"
            raise SeesayError(
                f"{data.url} holds {data.task} dialogs, which have no --{name} file "
                f"(they have {others})"
            )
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
    protocol: str | None,
    swap_images: bool,
) -> None:
    model.check_trained()
    check_features(model, data.features)
    _check_protocol(model, data, plan, protocol)
    if swap_images and not model.features:
        raise SeesayError("the model reads no picture, so --swap-images would change nothing")
    if swap_images and len(set(plan.pictures)) < 2:
        noun = "album" if plan.has_albums else "picture"
        raise SeesayError(f"{data.url} has only one {noun}, so there is none to swap with")
    if not model.writes:
        if text_files := [name for name in files if not metrics.files[name].holds_ranks]:
            raise SeesayError(f"the model only ranks options, so it has no --{text_files[0]} file")
        if not (plan.has_true_ranks or files):
            raise SeesayError(f"the model only ranks options, and {data.url} has none to score")
        if plan.to_write:
            print("seesay: the model only ranks, so no written answer is scored", file=sys.stderr)


def _check_protocol(model: DialogModel, data: ShardSet, plan: Plan, asked: str | None) -> None:
    possible = TRAINED_ALIKE if model.protocol in TRAINED_ALIKE else (model.protocol,)
    if asked and model.protocol is None:
        raise SeesayError(f"the model makes no API calls, so it has no protocol such as {asked}")
    if asked and asked not in possible:
        raise SeesayError(
            f"the model was trained for the {model.protocol} protocol, and cannot follow {asked}: "
            f"only {' and '.join(TRAINED_ALIKE)} are trained alike"
        )
    if (asked or model.protocol) == "end-to-end" and not plan.has_albums:
        raise SeesayError(
            f"end-to-end runs each call on its album, and {data.url} has no albums: "
            "prepare it with --graphs, or give --protocol official"
        )
