"""One HTML file of the wrong answers, with their pictures in it."""

import base64
import io
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from seesay.answer_files import Row, check_output
from seesay.errors import SeesayError
from seesay.evaluation.questions import Questions
from seesay.files import printable, written_whole
from seesay.scoring.metrics import NO_KIND
from seesay.vision.image import DECODING_THREADS, read_image

TEMPLATE = Path(__file__).with_name("report.html")
MOST_SHOWN = 1000  # shared among the kinds: about 20 MB
THUMBNAIL = 320


def check_report(path: Path) -> None:
    first_line = TEMPLATE.read_bytes().partition(b"\n")[0]
    check_output(path, (".html", ".htm"), re.compile(re.escape(first_line)))


def write_report(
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
    room = Counter(kind for _, kind in in_turn[:MOST_SHOWN])
    asked = Counter(row["kind"] or NO_KIND for row in scored)
    kinds = [
        {"name": kind, "asked": asked[kind], "wrong": len(wrong[kind])}
        | {"shown": wrong[kind][: room[kind]]}
        for kind in sorted(asked, key=lambda kind: -len(wrong[kind]))
    ]
    names = {row["image"] for kind in room for row in wrong[kind][: room[kind]]} - {None}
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
        print(
            f"seesay: the report lacks {len(missing):,} pictures, such as {min(missing)}: "
            "--images names their folder",
            file=sys.stderr,
        )
    return found
