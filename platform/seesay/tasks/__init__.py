"""Each task's reader. Its metrics are listed in `seesay.scoring.tasks`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import msgspec

from seesay.errors import SeesayError
from seesay.tasks.comet import Comet, GeneratedComet
from seesay.tasks.mnist_dialog import MnistDialog, PublishedMnistDialog
from seesay.tasks.own import Jsonl, Table
from seesay.tasks.source import Source
from seesay.tasks.visdial import VisDial

TASKS: dict[str, type[Source]] = {
    "visdial": VisDial,
    "comet": Comet,
    "comet-generated": GeneratedComet,
    "mnist-dialog": MnistDialog,
    "mnist-dialog-published": PublishedMnistDialog,
    "jsonl": Jsonl,
    "table": Table,
}


def parse_source(settings: Mapping[str, Any]) -> Source:
    """The source that settings such as `{"task": "mnist-dialog", "grid": 2}` describe."""
    values = dict(settings)
    task = values.pop("task", None)
    if not isinstance(task, str) or task not in TASKS:
        raise SeesayError(f"prepare: the task is {task!r}, not one of {', '.join(TASKS)}")
    known = [field.name for field in fields(TASKS[task])]
    if unknown := [key for key in values if key not in known]:
        raise SeesayError(f"prepare: {task} has no {unknown[0]!r}; it has {', '.join(known)}")
    try:
        return msgspec.convert(values, TASKS[task])
    except msgspec.ValidationError as error:
        raise SeesayError(f"prepare: {error}") from error
