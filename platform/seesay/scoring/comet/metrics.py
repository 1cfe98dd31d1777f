"""COMET's subtasks: the API call, the reply, and finding the true reply among others."""

import random
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from seesay.dialog import Dialog, Turn
from seesay.scoring.comet.calls import CallScores, call_items
from seesay.scoring.comet.files import FILES
from seesay.scoring.comet.replies import has_reply, reply_metrics
from seesay.scoring.metrics import FileFormat, Metrics, Results
from seesay.scoring.ratios import Ratios


class CometMetrics(Metrics):
    """Turns whose call type is "None" are only history."""

    files: ClassVar[Mapping[str, FileFormat]] = FILES
    pairs = False
    _replies: Sequence[str] = ()  # those that candidates are drawn from

    def study(self, dialogs: Iterable[Dialog]) -> None:
        if not self.candidates:
            return
        turns = (turn for dialog in dialogs for turn in dialog.turns)
        self._replies = sorted({turn.answer or "" for turn in filter(has_reply, turns)})
        if len(self._replies) < self.candidates:
            print(
                f"seesay: the dialogs have only {len(self._replies)} different replies, "
                f"so retrieval has fewer than {self.candidates} candidates",
                file=sys.stderr,
            )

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

        figures, means = reply_metrics(replies, self.bert_score) if replies else ({}, Ratios())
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
