"""All that evaluation knows of a task: what to ask of a model, and how to score what it gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from seesay.dialog import Dialog, Prompt, Steps, Turn
from seesay.tasks.ratios import Ratio, Ratios

if TYPE_CHECKING:
    from seesay.models.interface import DialogModel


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

    help: str
    holds_ranks: bool  # or else what the model wrote
    entries: Callable[[Dialog, Predictions], Iterable[object]]
    start: str  # a pattern for how its first entry begins, with none of the spaces that others put
    key: str | None = None  # under which the list lies, if it is not the whole file

    @property
    def opening(self) -> str:
        return f'{{"{self.key}": [' if self.key else "["


@dataclass
class Metrics:
    """A turn with options is ranked. Any other is answered, and must match exactly.

    The fields that a task adds are options of `evaluate`, and so are its `files`.
    """

    lower_is_better: ClassVar[tuple[str, ...]] = ("loss", "mean")  # VisDial's mean is a rank
    files: ClassVar[Mapping[str, FileFormat]] = {}
    for_validation: ClassVar[Mapping[str, Any]] = {}  # options that leave out what is slow
    pairs: ClassVar[bool] = True  # it has `tally`, and so can tell the gain from the picture

    seed: int = 0

    def study(self, dialogs: Iterable[Dialog]) -> None:
        """Take from the whole set whatever is needed to ask about one dialog."""

    def check(self, model: "DialogModel", url: str) -> None:
        """Refuse a model that cannot be asked in this way."""

    def steps(self, model: "DialogModel", prompt: Prompt) -> Steps:
        """How a turn is written."""
        return model.steps(prompt)

    def ranking_prompt(self, prompt: Prompt, written: Turn | None) -> Prompt:
        return prompt

    def swapped(self, dialog: Dialog, features: Mapping[str, np.ndarray]) -> Dialog:
        """With another dialog's features."""
        return replace(dialog, features=features)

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
        return {}

    def score(self, results: Results) -> dict[str, Any]:
        return self.figures(self.tally(results))

    def figures(self, tally: Tally, unswapped: Tally | None = None) -> dict[str, Any]:
        """With `unswapped`, also how much better the right pictures do than those of `tally`."""
        gains = unswapped.overall.gain_over(tally.overall) if unswapped else Ratios()
        figures = tally.overall.metrics() | gains.metrics() | self.details(tally)
        intervals = tally.overall.intervals() | gains.intervals()
        return figures | {"intervals": intervals} if figures else {}


def _folded(answer: str | None) -> str | None:
    return answer and answer.strip().casefold()


def ranks_from_scores(turn: Turn, scores: Sequence[float]) -> list[int]:
    """From 1. Among equal scores the true answer comes last, and the less relevant come first."""
    is_true = np.arange(len(scores)) == turn.answer_index
    relevance = np.array(turn.relevance or [0] * len(scores))
    best_first = np.lexsort((relevance, is_true, np.negative(scores)))  # the last key leads
    return (best_first.argsort() + 1).tolist()


def has_labels(turn: Turn) -> bool:
    return bool(turn.options) and (turn.answer_index is not None or any(turn.relevance))


def rank_metrics(turn: Turn, ranks: Sequence[int]) -> dict[str, float]:
    """VisDial's, as far as the turn has labels for them."""
    metrics: dict[str, float] = {}
    if turn.answer_index is not None:
        rank = ranks[turn.answer_index]
        metrics |= {f"r@{k}": rank <= k for k in (1, 5, 10)} | {"mean": rank, "mrr": 1 / rank}
    if any(turn.relevance):
        metrics["ndcg"] = _ndcg(np.array(turn.relevance), ranks)
    return metrics


def _ndcg(relevance: np.ndarray, ranks: Sequence[int]) -> float:
    """With linear gain, over as many ranks as there are relevant options."""
    k = np.count_nonzero(relevance)
    discounts = 1 / np.log2(np.arange(k) + 2)
    ranked, ideal = relevance[np.argsort(ranks)], np.sort(relevance)[::-1]
    return float((ranked[:k] @ discounts) / (ideal[:k] @ discounts))
