"""Tables of a model's answers, as CSV or JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from seesay.files import check_output
from seesay.storage import written_whole

Row = Mapping[str, Any]

FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")  # what a spreadsheet would run
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
JSON_VALUE = r"""(?:"(?:[^"\\]|\\.)*"|[\w.+-]+)"""


def check_table(path: Path, columns: Sequence[str]) -> None:
    header = "(?:\ufeff)?" + ",".join(columns) + "\r\n"
    record = r"\{" + ", ".join(f'"{name}": {JSON_VALUE}' for name in columns) + r"\}\n"
    check_output(path, (".csv", ".jsonl"), re.compile(f"{header}|{record}".encode()))


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    if path.suffix.lower() == ".csv":
        text = as_csv(columns, rows)
        text = text if text.isascii() else f"\ufeff{text}"  # or Excel would garble it
    else:
        text = "".join(json.dumps({name: row[name] for name in columns}) + "\n" for row in rows)
    with written_whole(path) as part:
        part.write_bytes(text.encode())


def as_csv(columns: Sequence[str], rows: Iterable[Row]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows([columns, *([_cell(row[name]) for name in columns] for row in rows)])
    return file.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    runs = isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value)
    return f"'{value}" if runs else value
