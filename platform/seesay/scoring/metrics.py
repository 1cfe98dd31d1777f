"""All that evaluation knows of a task: what to ask of a model, and how to score what it gives."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from seesay.dialog import Dialog, Turn
from seesay.scoring.bert_score import BertScore
from seesay.scoring.ranks import rank_metrics
from seesay.scoring.ratios import Ratio, Ratios


@dataclass
class Predictions:
    """What a model gave for one dialog, by round from 0."""

    written: dict[int, Turn]
    ranks: dict[int, list[int]]  # of each option, from 1
    chosen: dict[int, Turn] = field(default_factory=dict)  # the best option, where it ranked them
    loss: Ratio | None = None  # if asked for: of all dialogs about its picture, given to the first


Results = Iterable[tuple[Dialog, Predictions]]


NO_KIND = "other"


class Tally(NamedTuple):
    overall: Ratios
    kinds: Ratios
    rounds: Ratios


class FileFormat(NamedTuple):
    """An official prediction file: a JSON list."""

    holds_ranks: bool  # or else what the model wrote
    entries: Callable[[Dialog, Predictions], Iterable[object]]
    start: str  # a pattern for how its first entry begins, with none of the spaces that others put
    key: str | None = None  # under which the list lies, if it is not the whole file

    @property
    def opening(self) -> str:
        return f'{{"{self.key}": [' if self.key else "["


@dataclass
class Metrics:
    """A turn with options is ranked. Any other is answered, and must match exactly."""

    files: ClassVar[Mapping[str, FileFormat]] = {}
    in_detail: ClassVar[bool] = False  # accuracy also by kind of question and by round
    pairs: ClassVar[bool] = True  # it has `tally`, and so can tell the gain from the picture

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

    def marks(self, true: Turn, answer: str | None) -> dict[str, float]:
        """For one written answer."""
        return {"accuracy": _folded(answer) == _folded(true.answer)}

    def group(self, dialog: Dialog) -> str:
        """Intervals draw whole groups."""
        return dialog.id

    def tally(self, results: Results) -> Tally:
        tally = Tally(Ratios(), Ratios(), Ratios())
        for dialog, given in results:
            group = self.group(dialog)
            for n, ranks in given.ranks.items():
                tally.overall.add(group, rank_metrics(dialog.turns[n], ranks))
            for n, written in given.written.items():
                marks = self.marks(dialog.turns[n], written.answer)
                tally.overall.add(group, marks)
                tally.kinds.add(dialog.turns[n].kind or NO_KIND, marks)
                tally.rounds.add(str(n + 1), marks)
            if given.loss:
                tally.overall.add(group, {"loss": given.loss})
        return tally

    def details(self, tally: Tally) -> dict[str, Any]:
        if not self.in_detail:
            return {}
        return tally.kinds.by_group("_by_kind") | tally.rounds.by_group("_by_round")

    def score(self, results: Results) -> dict[str, Any]:
        return self.figures(self.tally(results))

    def figures(self, tally: Tally, unswapped: Tally | None = None) -> dict[str, Any]:
        """With `unswapped`, also how much better the right pictures do than those of `tally`."""
        gains = unswapped.overall.gain_over(tally.overall) if unswapped else Ratios()
        figures = tally.overall.metrics() | gains.metrics() | self.details(tally)
        intervals = tally.overall.intervals() | gains.intervals()
        return figures | {"intervals": intervals} if figures else {}


class DetailedMetrics(Metrics):
    in_detail = True


def _folded(answer: str | None) -> str | None:
    return answer and answer.strip().casefold()
