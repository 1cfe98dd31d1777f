"""Pairs a file's predictions with the turns that they are for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError, note
from seesay.tasks.task import Task

Key = tuple[int, int]  # a dialog's id and a turn's number

FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Layout[T]:
    """How one kind of file holds the prediction for a turn."""

    dialog_key: str
    turn_key: str
    first_turn: int  # the number that it gives to a dialog's first turn
    is_scored: Callable[[Turn], bool]
    parse: Callable[[dict[str, Any], Turn], T | None]  # raises ValueError; None is no prediction

    def key(self, entry: dict[str, Any]) -> Key:
        ids = entry.get(self.dialog_key), entry.get(self.turn_key)
        try:
            return msgspec.convert(ids, Key, strict=False)
        except ValueError:
            raise ValueError(
                f"it needs whole numbers as {self.dialog_key} and {self.turn_key}"
            ) from None

    def place(self, dialog: object, turn: object) -> str:
        return f"{self.dialog_key} {dialog}, {self.turn_key} {turn}"


def true_dialogs(task: Task) -> list[Dialog]:
    reading = task.read("")
    _refuse(list(map(str, reading.faults)))
    return list(reading.dialogs.values())


def pair_with_turns[T](
    dialogs: Iterable[Dialog], path: Path, entries: Iterable[dict[str, Any]], layout: Layout[T]
) -> list[tuple[Dialog, Turn, T | None]]:
    """Every scored turn, with its prediction or None. Refuses a file with any faulty entry."""
    turns = {
        (int(dialog.id), number): (dialog, turn)
        for dialog in dialogs
        for number, turn in enumerate(dialog.turns, layout.first_turn)
    }
    predictions: dict[Key, T | None] = {}
    faults = []
    for entry in entries:
        try:
            key = layout.key(entry)
            if key not in turns:
                raise ValueError("the dialogs have no such turn")
            if key in predictions:
                raise ValueError("duplicate prediction")
            predictions[key] = layout.parse(entry, turns[key][1])
        except ValueError as error:
            place = layout.place(entry.get(layout.dialog_key), entry.get(layout.turn_key))
            faults.append(f"{path}, {place}: {error}")
    _refuse(faults)

    scored = [key for key, (_, turn) in turns.items() if layout.is_scored(turn)]
    if not scored:
        raise SeesayError(f"the dialogs have no true answers to score {path} against")
    if missing := [key for key in scored if predictions.get(key) is None]:
        note(
            f"{path} is missing {len(missing)} of {len(scored)} turns, "
            f"which count as wrong (the first is {layout.place(*missing[0])})"
        )
    return [(*turns[key], predictions.get(key)) for key in scored]


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        rest = [f"and {len(faults) - FAULTS_SHOWN} more"] if len(faults) > FAULTS_SHOWN else []
        raise SeesayError("\n  ".join([*faults[:FAULTS_SHOWN], *rest]))
