"""A model's answers to a shard set, and the task's metrics of them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from tqdm import tqdm

from seesay.dialog import Dialog, Prompt
from seesay.errors import SeesayError
from seesay.inference.generation import generate
from seesay.models.folder import check_features
from seesay.models.protocol import DialogModel
from seesay.shards import ShardSet
from seesay.tasks import TASKS


def evaluate(model: DialogModel, url: str, swap_images: bool = False) -> dict[str, Any]:
    """Each turn is answered after the true earlier turns.

    With `swap_images`, each dialog is shown another dialog's picture. A model that scores as well
    as before does not look at the picture.
    """
    check_features(model, ShardSet(url).features)
    data = ShardSet(url, model.features)
    shown = _with_other_pictures(data) if swap_images else data
    progress = tqdm(shown, "evaluate", len(data), leave=False, unit=" dialogs", disable=None)
    answers = iter(generate(model, every_prompt(progress)))
    dialogs = list(data.texts())
    by_dialog = [list(islice(answers, len(dialog.turns))) for dialog in dialogs]
    return TASKS[data.task].metrics(dialogs, by_dialog)


def every_prompt(dialogs: Iterable[Dialog]) -> Iterator[Prompt]:
    return (Prompt(dialog, n) for dialog in dialogs for n in range(len(dialog.turns)))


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
