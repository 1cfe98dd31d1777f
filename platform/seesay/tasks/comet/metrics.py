"""COMET's subtasks: the API call, the reply, and finding the true reply among others."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, cast

import numpy as np

from seesay.dialog import Call, Dialog, Prompt, Steps, Turn
from seesay.errors import SeesayError, note
from seesay.tasks import Flag
from seesay.tasks.comet.album import call_then_reply
from seesay.tasks.comet.bert_score import ROBERTA, BertScore
from seesay.tasks.comet.predictions import FILES
from seesay.tasks.comet.scores import CallScores, call_items, has_reply, reply_metrics
from seesay.tasks.metrics import FileFormat, Metrics, Results
from seesay.tasks.ratios import Ratios

if TYPE_CHECKING:
    from seesay.models.interface import DialogModel

TRAINED_ALIKE = ("official", "end-to-end")

BertScoreLayer = Annotated[int | None, Flag("(default: BERTScore's authors' choice)")]


@dataclass
class CometMetrics(Metrics):
    """Turns whose call type is "None" are only history."""

    lower_is_better = (*Metrics.lower_is_better, "retrieval_mean_rank")
    files: ClassVar[Mapping[str, FileFormat]] = FILES
    for_validation: ClassVar[Mapping[str, Any]] = {"candidates": 0, "bert_score": None}
    pairs = False

    protocol: Annotated[
        Literal["joint", "official", "end-to-end"] | None,
        Flag("a model of either of the last two can follow both (default: the model's own)"),
    ] = None
    candidates: Annotated[int, Flag("replies to rank for retrieval, or 0 to leave it out")] = 100
    bert_score: Annotated[BertScore | str | None, Flag("", "MODEL", excludes="bert")] = ROBERTA
    no_bert_score: Annotated[bool, Flag("leave BERTScore out", excludes="bert")] = False
    bert_score_layer: BertScoreLayer = None

    def __post_init__(self) -> None:
        if self.candidates < 0 or self.candidates == 1:
            raise SeesayError(f"candidates is {self.candidates}: give 2 or more, or 0 for none")
        if isinstance(self.bert_score, str):
            self.bert_score = BertScore(self.bert_score, self.bert_score_layer)
        self._replies: Sequence[str] = ()  # those that candidates are drawn from
        self._has_albums = False

    def study(self, dialogs: Iterable[Dialog]) -> None:
        replies = set()
        for dialog in dialogs:
            self._has_albums |= dialog.album is not None
            replies |= {turn.answer or "" for turn in filter(has_reply, dialog.turns)}
        self._replies = sorted(replies) if self.candidates else ()
        if len(self._replies) < self.candidates:
            note(
                f"the dialogs have only {len(self._replies)} different replies, "
                f"so retrieval has fewer than {self.candidates} candidates"
            )

    def check(self, model: "DialogModel", url: str) -> None:
        own = getattr(model.config, "protocol", None)
        asked = self.protocol = self.protocol or own
        if asked and own is None:
            raise SeesayError(f"the model makes no API calls, so it has no {asked} protocol")
        if asked not in (TRAINED_ALIKE if own in TRAINED_ALIKE else (own,)):
            raise SeesayError(
                f"the model was trained for the {own} protocol, and cannot follow {asked}: "
                f"only {' and '.join(TRAINED_ALIKE)} are trained alike"
            )
        if asked == "end-to-end" and not self._has_albums:
            raise SeesayError(
                f"end-to-end runs each call on its album, and {url} has no albums: "
                "prepare it with --graphs, or give --protocol official"
            )

    def steps(self, model: "DialogModel", prompt: Prompt) -> Steps:
        if self.protocol == "official":
            return call_then_reply(prompt, run=_after_the_true_call)
        return model.steps(prompt)

    def ranking_prompt(self, prompt: Prompt, written: Turn | None) -> Prompt:
        """Options stand where the model writes its reply, after the same call and result."""
        if written is None or self.protocol == "official":
            return _after_the_true_call(prompt)
        return prompt.following(written.call, written.result)

    def swapped(self, dialog: Dialog, features: Mapping[str, np.ndarray]) -> Dialog:
        """An album needs a row for each of its memories, so another's rows are cut or repeated."""
        rows = np.arange(len(dialog.album.memories if dialog.album else ()))
        fitted = {name: lent.take(rows, axis=0, mode="wrap") for name, lent in features.items()}
        return replace(dialog, features=fitted)

    def written(self, dialog: Dialog) -> list[int]:
        return [n for n, turn in enumerate(dialog.turns) if turn.call]

    def ranked(self, dialog: Dialog) -> dict[int, Turn]:
        return {
            n: replace(turn, options=self._draw(dialog, n), answer_index=0)
            for n, turn in enumerate(dialog.turns)
            if has_reply(turn) and len(self._replies) > 1
        }

    def score(self, results: Results) -> dict[str, Any]:
        calls, retrieval, replies = CallScores(), Ratios(), []
        for dialog, given in results:
            for n, written in given.written.items():
                calls.add(dialog.id, dialog.turns[n], call_items(written.call))
                if has_reply(dialog.turns[n]):
                    replies.append((dialog.id, dialog.turns[n], written.answer))
            for rank, *_ in given.ranks.values():
                shares = {"accuracy": rank == 1, "mrr": 1 / rank, "mean_rank": rank}
                retrieval.add(dialog.id, {f"retrieval_{n}": share for n, share in shares.items()})

        scorer = None if self.no_bert_score else cast(BertScore | None, self.bert_score)
        figures, means = reply_metrics(replies, scorer) if replies else ({}, Ratios())
        return {
            **calls.metrics(),
            **figures,
            **retrieval.metrics(),
            **calls.by_kind.by_group("_by_kind"),
            "intervals": calls.by_dialog.intervals() | means.intervals() | retrieval.intervals(),
        }

    def _draw(self, dialog: Dialog, number: int) -> tuple[str, ...]:
        """The true reply, then others that depend on nothing but the seed, the set and the turn."""
        true, count = dialog.turns[number].answer or "", min(self.candidates, len(self._replies))
        drawn = random.Random(f"{self.seed} {dialog.id} {number}").sample(self._replies, count)
        return (true, *(reply for reply in drawn if reply != true))[:count]


def _after_the_true_call(prompt: Prompt, _: Call | None = None) -> Prompt:
    return prompt.following(prompt.turn.call, prompt.turn.result)
