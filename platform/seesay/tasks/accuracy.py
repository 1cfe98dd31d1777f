"""Exact-match accuracy, ignoring case and outer space. Turns with a hidden answer don't count."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError

Answers = Sequence[Sequence[str | None]]  # for each dialog and turn; None where it was not asked


def accuracy(dialogs: Iterable[Dialog], answers: Answers) -> dict[str, Any]:
    return {"accuracy": _share([right for *_, right in marks(dialogs, answers)])}


def accuracy_in_detail(dialogs: Iterable[Dialog], answers: Answers) -> dict[str, Any]:
    """Also by kind of question, and by round from 1."""
    by_kind, by_round = defaultdict(list), defaultdict(list)
    for _, number, turn, right in marks(dialogs, answers):
        by_kind[turn.kind or "other"].append(right)
        by_round[number].append(right)
    return {
        "accuracy": _share([right for rights in by_round.values() for right in rights]),
        "accuracy_by_kind": {kind: _share(by_kind[kind]) for kind in sorted(by_kind)},
        "accuracy_by_round": {str(number): _share(by_round[number]) for number in sorted(by_round)},
    }


def marks(dialogs: Iterable[Dialog], answers: Answers) -> Iterator[tuple[Dialog, int, Turn, bool]]:
    """Each turn that counts, with its number from 1 and whether its answer is right."""
    for dialog, given in zip(dialogs, answers, strict=True):
        for number, (turn, answer) in enumerate(zip(dialog.turns, given, strict=True), 1):
            if turn.answer is not None and answer is not None:
                right = answer.strip().casefold() == turn.answer.strip().casefold()
                yield dialog, number, turn, right


def _share(rights: Sequence[bool]) -> float:
    if not rights:
        raise SeesayError("no turn has a true answer to score against")
    return fmean(rights)
