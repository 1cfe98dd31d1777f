"""A task owns its reader, its metrics and its command-line options."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple

from seesay.errors import SeesayError
from seesay.lazy import LazyClasses

if TYPE_CHECKING:
    from seesay.tasks.task import Task

TASKS: Mapping[str, type["Task"]] = LazyClasses(
    {
        "visdial": "seesay.tasks.visdial:VisDial",
        "comet": "seesay.tasks.comet.published:Comet",
        "comet-generated": "seesay.tasks.comet.generated:GeneratedComet",
        "mnist-dialog": "seesay.tasks.mnist_dialog:MnistDialog",
        "mnist-dialog-published": "seesay.tasks.mnist_dialog:PublishedMnistDialog",
        "jsonl": "seesay.tasks.own:Jsonl",
        "table": "seesay.tasks.own:Table",
    }
)


class Flag(NamedTuple):
    """Annotates a setting, whose name and type give the rest of its command-line option."""

    help: str = ""
    metavar: str = "N"
    positional: bool = False
    excludes: str = ""  # options that name the same group here cannot be given together
    bare: str | None = None  # its value where it is given with none


def parse_task(settings: Mapping[str, Any]) -> "Task":
    """From settings such as `{"task": "mnist-dialog", "grid": 2}`."""
    import msgspec  # which the models, and so `comet/album.py`, must do without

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
