"""The files that an evaluation writes: official ones, a table of answers, a page of mistakes."""

import base64
import io
import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from seesay.answer_files import Row, check_table, write_table
from seesay.dialog import Dialog
from seesay.errors import SeesayError, note
from seesay.evaluation.questions import Questions
from seesay.files import check_output, printable, user_path
from seesay.storage import written_whole
from seesay.tasks.metrics import NO_KIND, FileFormat, Metrics, Predictions, Results
from seesay.vision.image import DECODING_THREADS, read_image

COLUMNS = (
    *("id", "round", "image", "kind", "question", "answer"),
    *("prediction", "confidence", "accuracy"),
)
TEMPLATE = Path(__file__).with_name("report.html")
MOST_SHOWN = 1000  # shared among the kinds: about 20 MB
THUMBNAIL = 320


def written_to(
    path: Path, layout: FileFormat, results: Results
) -> Generator[tuple[Dialog, Predictions], None, None]:
    """Passes `results` on. The file takes its name once the last of them is in it."""
    opening, ending = layout.opening, "]}\n" if layout.key else "]\n"
    with written_whole(path) as part, part.open("wb") as file:
        file.write(opening.encode())
        for result in results:
            for entry in layout.entries(*result):
                file.write(b",\n" * (file.tell() > len(opening)) + msgspec.json.encode(entry))
            yield result
        file.write(ending.encode())


class Review:
    """Each answer beside the true one: for `--predictions` and `--report`."""

    def __init__(self, predictions: str | Path | None, report: str | Path | None) -> None:
        self.predictions = user_path(predictions) if predictions else None
        self.report = user_path(report) if report else None
        self.wanted = bool(predictions or report)
        self._rows: list[dict[str, Any]] = []
        if self.predictions:
            check_table(self.predictions, COLUMNS)
        if self.report:
            first_line = TEMPLATE.read_bytes().partition(b"\n")[0]
            check_output(self.report, (".html", ".htm"), re.compile(re.escape(first_line)))

    def noting(self, results: Results, metrics: Metrics) -> Iterator[tuple[Dialog, Predictions]]:
        """Passes `results` on."""
        for dialog, given in results:
            if self.wanted:
                self._rows += _rows(dialog, given, metrics)
            yield dialog, given

    def write(self, questions: Questions, figures: Mapping[str, Any]) -> None:
        rows = sorted(self._rows, key=lambda row: questions.positions.get(row["id"], 0))
        if self.predictions:
            write_table(self.predictions, COLUMNS, rows)
        if self.report:
            _write_report(self.report, questions, rows, figures)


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


def _write_report(
    path: Path, questions: Questions, rows: Sequence[Row], figures: Mapping[str, Any]
) -> None:
    from jinja2 import Template

    scored = [row for row in rows if row["accuracy"] is not None]
    wrong = defaultdict(list)
    for row in sorted(scored, key=lambda row: (row["accuracy"], -row["confidence"])):
        if row["accuracy"] < 1:
            wrong[row["kind"] or NO_KIND].append(row)
    # The worst of every kind, then the second worst of each, and so on.
    in_turn = sorted((n, kind) for kind, of_kind in wrong.items() for n in range(len(of_kind)))
    quota = Counter(kind for _, kind in in_turn[:MOST_SHOWN])
    asked = Counter(row["kind"] or NO_KIND for row in scored)
    kinds = [
        {"name": kind, "asked": asked[kind], "wrong": len(wrong[kind])}
        | {"shown": wrong[kind][: quota[kind]]}
        for kind in sorted(asked, key=lambda kind: -len(wrong[kind]))
    ]
    names = {row["image"] for kind in quota for row in wrong[kind][: quota[kind]]} - {None}
    page = Template(TEMPLATE.read_text("utf-8"), autoescape=True, trim_blocks=True).render(
        data=printable(Path(questions.shards.url).name),
        figures=figures,
        kinds=kinds,
        thumbnails=_thumbnails(questions, list(names)),
    )
    with written_whole(path) as part:
        part.write_text(page, "utf-8")


def _thumbnails(questions: Questions, names: list[str]) -> dict[str, str]:
    """As base64 JPEGs, which carry none of a photo's tags."""

    def thumbnail(name: str) -> str:
        if questions.picture is None:
            return ""
        try:
            image = read_image(questions.picture(name), THUMBNAIL)
        except (SeesayError, ValueError):
            return ""
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(file := io.BytesIO(), "JPEG", quality=80)
        return base64.b64encode(file.getvalue()).decode()

    with ThreadPoolExecutor(DECODING_THREADS) as threads:
        found = dict(zip(names, threads.map(thumbnail, names), strict=True))
    if missing := [name for name in names if not found[name]]:
        note(
            f"the report lacks {len(missing):,} pictures, such as {min(missing)}: "
            "--images names their folder"
        )
    return found
