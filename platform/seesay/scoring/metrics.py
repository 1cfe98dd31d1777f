"""All that evaluation knows of a task: what to ask of a model, and how to score what it gives."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from seesay.dialog import Dialog, Turn
from seesay.scoring.bert_score import BertScore
from seesay.scoring.ranks import rank_metrics
from seesay.scoring.ratios import Ratios


class Predictions(NamedTuple):
    """What a model gave for one dialog, by round from 0."""

    written: dict[int, Turn]
    ranks: dict[int, list[int]]  # of each option, from 1


Results = Iterable[tuple[Dialog, Predictions]]


class FileFormat(NamedTuple):
    """An official prediction file: a JSON list."""

    holds_ranks: bool  # or else what the model wrote
    entries: Callable[[Dialog, Predictions], Iterable[object]]
    key: str | None = None  # under which the list lies, if it is not the whole file


@dataclass
class Metrics:
    """A turn with options is ranked. Any other is answered, and must match exactly."""

    files: ClassVar[Mapping[str, FileFormat]] = {}
    in_detail: ClassVar[bool] = False  # accuracy also by kind of question and by round

    # For tasks whose replies are free text:
    bert_score: BertScore | None = None
    candidates: int = 0
    seed: int = 0

    def study(self, dialogs: Iterable[Dialog]) -> None:
        """Take from the whole set whatever is needed to ask about one dialog."""

    def written(self, dialog: Dialog) -> list[int]:
        """The rounds, from 0, that the model must write."""
        last = dialog.turns[-1]
        if last.options and last.answer is None:  # as in VisDial's test split: the rest is history
            return []
        return [n for n, t in enumerate(dialog.turns) if not t.options and t.answer is not None]

    def ranked(self, dialog: Dialog) -> dict[int, Turn]:
        """By round, the turns whose options the model must rank."""
        return {n: turn for n, turn in enumerate(dialog.turns) if turn.options}

    def score(self, results: Results) -> dict[str, Any]:
        ratios, kinds, rounds = Ratios(), Ratios(), Ratios()
        for dialog, given in results:
            for n, ranks in given.ranks.items():
                ratios.add(dialog.id, rank_metrics(dialog.turns[n], ranks))
            for n, written in given.written.items():
                mark = {"accuracy": _folded(written) == _folded(dialog.turns[n])}
                ratios.add(dialog.id, mark)
                if self.in_detail:
                    kinds.add(dialog.turns[n].kind or "other", mark)
                    rounds.add(str(n + 1), mark)
        figures = ratios.metrics() | kinds.by_group("_by_kind") | rounds.by_group("_by_round")
        return figures | {"intervals": ratios.intervals()} if figures else {}


class DetailedMetrics(Metrics):
    in_detail = True


def _folded(turn: Turn) -> str | None:
    return turn.answer and turn.answer.strip().casefold()
