"""The tasks: each is a reader and its metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import msgspec

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.tasks.accuracy import Answers, accuracy, accuracy_in_detail
from seesay.tasks.comet import Comet, GeneratedComet
from seesay.tasks.jsonl import Jsonl
from seesay.tasks.mnist_dialog import MnistDialog, PublishedMnistDialog
from seesay.tasks.source import Source
from seesay.tasks.visdial import VisDial


class Task(NamedTuple):
    source: type[Source]
    metrics: Callable[[Sequence[Dialog], Answers], dict[str, Any]] | None  # of written answers


TASKS = {
    "visdial": Task(VisDial, accuracy),
    "comet": Task(Comet, None),
    "comet-generated": Task(GeneratedComet, None),
    "mnist-dialog": Task(MnistDialog, accuracy_in_detail),
    "mnist-dialog-published": Task(PublishedMnistDialog, accuracy_in_detail),
    "jsonl": Task(Jsonl, accuracy),
}


def parse_source(settings: Mapping[str, Any]) -> Source:
    """The source that settings such as `{"task": "mnist-dialog", "grid": 2}` describe."""
    values = dict(settings)
    task = values.pop("task", None)
    if not isinstance(task, str) or task not in TASKS:
        raise SeesayError(f"prepare: the task is {task!r}, not one of {', '.join(TASKS)}")
    known = [field.name for field in fields(TASKS[task].source)]
    if unknown := [key for key in values if key not in known]:
        raise SeesayError(f"prepare: {task} has no {unknown[0]!r}; it has {', '.join(known)}")
    try:
        return msgspec.convert(values, TASKS[task].source)
    except msgspec.ValidationError as error:
        raise SeesayError(f"prepare: {error}") from error
