"""Each answer beside the true one: for `--predictions` and `--report`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from seesay.answer_files import check_table, write_table
from seesay.dialog import Dialog
from seesay.evaluation.questions import Questions
from seesay.evaluation.report import check_report, write_report
from seesay.files import user_path
from seesay.scoring.metrics import Metrics, Predictions, Results

COLUMNS = (
    "id",
    "round",
    "image",
    "kind",
    "question",
    "answer",
    "prediction",
    "confidence",
    "accuracy",
)


class Review:
    def __init__(self, predictions: str | Path | None, report: str | Path | None) -> None:
        self.predictions = user_path(predictions) if predictions else None
        self.report = user_path(report) if report else None
        self.wanted = bool(predictions or report)
        self._rows: list[dict[str, Any]] = []
        if self.predictions:
            check_table(self.predictions, COLUMNS)
        if self.report:
            check_report(self.report)

    def noting(self, results: Results, metrics: Metrics) -> Iterator[tuple[Dialog, Predictions]]:
        """Passes `results` on."""
        for dialog, given in results:
            if self.wanted:
                self._rows += _rows(dialog, given, metrics)
            yield dialog, given

    def write(self, questions: Questions, figures: Mapping[str, Any]) -> None:
        rows = sorted(self._rows, key=lambda row: questions.places.get(row["id"], 0))
        if self.predictions:
            write_table(self.predictions, COLUMNS, rows)
        if self.report:
            write_report(self.report, questions, rows, figures)


def _rows(dialog: Dialog, given: Predictions, metrics: Metrics) -> Iterator[dict[str, Any]]:
    for n, said in sorted((given.written | given.chosen).items()):
        true = dialog.turns[n]
        if n in given.written:
            accuracy: float | None = float(metrics.marks(true, said.answer)["accuracy"])
        else:
            index = true.answer_index
            accuracy = None if index is None else float(given.ranks[n][index] == 1)
        values = dialog.id, n + 1, dialog.image, true.kind, true.question, true.answer
        row = dict(zip(COLUMNS, (*values, said.answer, said.confidence, accuracy), strict=True))
        yield row | {"turns": dialog.turns, "caption": dialog.caption, "answers": true.answers}
