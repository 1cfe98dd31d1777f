"""Exact-match accuracy, ignoring case and outer space. Turns with a hidden answer don't count."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError

Answers = Sequence[Sequence[str]]  # for each dialog, one for each turn


def accuracy(dialogs: Iterable[Dialog], answers: Answers) -> dict[str, Any]:
    return {"accuracy": _share([right for _, _, right in _marks(dialogs, answers)])}


def accuracy_in_detail(dialogs: Iterable[Dialog], answers: Answers) -> dict[str, Any]:
    """Also by kind of question, and by round from 1."""
    by_kind, by_round = defaultdict(list), defaultdict(list)
    for number, turn, right in _marks(dialogs, answers):
        by_kind[turn.kind or "other"].append(right)
        by_round[number].append(right)
    return {
        "accuracy": _share([right for marks in by_round.values() for right in marks]),
        "accuracy_by_kind": {kind: _share(by_kind[kind]) for kind in sorted(by_kind)},
        "accuracy_by_round": {str(number): _share(by_round[number]) for number in sorted(by_round)},
    }


def _marks(dialogs: Iterable[Dialog], answers: Answers) -> Iterator[tuple[int, Turn, bool]]:
    for dialog, given in zip(dialogs, answers, strict=True):
        for number, (turn, answer) in enumerate(zip(dialog.turns, given, strict=True), 1):
            if turn.answer is not None:
                yield number, turn, answer.strip().casefold() == turn.answer.strip().casefold()


def _share(marks: Sequence[bool]) -> float:
    if not marks:
        raise SeesayError("no turn has a true answer to score against")
    return fmean(marks)
