"""The records of a JSON Lines, JSON, CSV, TSV or Parquet file."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from seesay.errors import SeesayError
from seesay.files import refuse_lfs_pointer
from seesay.tasks.own.keys import Keys, fits_a_layout, no_layout
from seesay.tasks.records import describe, numbered, read_utf8

# Each place with its record, or with a function that parses it and may raise ValueError.
Records = Iterable[tuple[str, Any]]

SAMPLED_LINES = 20  # in JSON Lines, one of so many is a whole object

DELIMITERS = ",;\t|"
TITLE_ROWS = 20  # the most that may stand above the header
LONGEST_CELL = 64 * 2**20  # a picture may be in it, as a data: URL
PARQUET_ROWS = 64  # read at once, each perhaps with a photo
LISTS = ("answers", "options", "turns", "messages")
# numpy prints a list without commas, and Python would join its strings into one.
ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


def loads(data: str | bytes) -> Any:
    """A number stays as it was typed, so 2.50 is "2.50". NaN is pandas' word for a gap."""
    return json.loads(data, parse_int=str, parse_float=str, parse_constant=lambda _: None)


def json_records(path: Path, keys: Keys) -> Records:
    data = read_utf8(path)
    lines = [(n, line) for n, line in enumerate(data.splitlines(), 1) if line.strip()]
    starts = [line.strip() for _, line in lines[:SAMPLED_LINES]]
    whole_records = any(line.startswith(b"{") and line.endswith(b"}") for line in starts)
    opens_a_document = starts[0].startswith(b"[") or starts[0].endswith((b"{", b"["))
    if len(lines) > 1 and whole_records and not opens_a_document:
        return ((f"{path}, line {number}", partial(_line, line)) for number, line in lines)
    try:
        return _entries(path, loads(data), keys)
    except (ValueError, RecursionError) as error:
        raise SeesayError(f"{path} is neither JSON nor JSON Lines: {describe(error)}") from error


def _line(line: bytes) -> Any:
    try:
        return loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}: {error.msg}") from error


def _entries(path: Path, document: Any, keys: Keys) -> Records:
    records = _unwrapped(document, keys) if isinstance(document, dict) else document
    return numbered(path, "record", records if isinstance(records, list) else [records])


def _unwrapped(document: dict[str, Any], keys: Keys) -> list[Any]:
    """One object may be a record, or hold them all in any of the ways that pandas writes."""
    values = list(document.values())
    try:
        roles = keys.by_role(document)
    except ValueError:
        return [document]  # whose fault is reported as any record's is
    match document:
        case {"columns": list(names), "data": [list(), *_] as rows}:
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if values and all(isinstance(value, dict) for value in values):
        if not fits_a_layout(roles):  # records by their ids
            return values
        rows = dict.fromkeys(row for column in values for row in column)
        return [{name: column.get(row) for name, column in document.items()} for row in rows]
    if isinstance(roles.get("question"), list) and all(isinstance(v, list) for v in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 and not fits_a_layout(roles) else [document]


def csv_records(path: Path, keys: Keys) -> Records:
    data = read_utf8(path)
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SeesayError(f"{path}, line {line}: {describe(error)}") from error
    csv.field_size_limit(LONGEST_CELL)
    delimiter, header_line, header = _header(path, text, keys)
    for line, cells in _rows(path, text, delimiter):
        # In files that were joined, the header comes again.
        if line > header_line and [cell.lstrip("\ufeff") for cell in cells] != header:
            yield f"{path}, line {line}", partial(_record, header, cells, keys)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it starts on, and without empty cells at its end."""
    file, line = io.StringIO(text, newline=None), 1
    rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield line, cells
            line = rows.line_num + 1
    except csv.Error as error:
        raise SeesayError(
            f"{path}, line {line}: {error}. A cell that starts with a quote must end with one, "
            "and have those inside it doubled"
        ) from error


def _header(path: Path, text: str, keys: Keys) -> tuple[str, int, list[str]]:
    """The first row that fits a layout, and the delimiter with which it does."""
    seen: list[list[str]] = [[]]
    for delimiter in DELIMITERS:
        with suppress(SeesayError):
            for line, cells in islice(_rows(path, text, delimiter), 1 + TITLE_ROWS):
                names = keys.names_in(cells)
                if fits_a_layout(names):
                    return delimiter, line, cells
                seen.append(cells)
    likeliest = max(seen, key=lambda cells: (len(keys.names_in(cells)), min(len(cells), 3)))
    raise SeesayError(f"{path}: {no_layout(likeliest)}")


def _record(header: list[str], cells: list[str], keys: Keys) -> dict[str, Any]:
    if len(cells) > len(header):
        raise ValueError(
            f"it has {len(cells)} cells under {len(header)} columns: "
            "put quotes around a cell that holds the delimiter"
        )
    roles = keys.roles(header)
    record: dict[str, Any] = dict.fromkeys(header) | dict(zip(header, cells, strict=False))
    for role, name in roles.items():
        cell = (record[name] or "").strip()
        if (role in LISTS and cell.startswith("[")) or (
            role in ("image", "answer") and cell.startswith(("['", '["')) and cell.endswith("]")
        ):
            record[name] = _list(cell, json_is_text=role == "answer")
    return record


def _list(cell: str, json_is_text: bool) -> Any:
    """As JSON or as pandas prints it. An answer may be JSON that the model is to write."""
    with suppress(ValueError):
        values = loads(cell)
        return cell if json_is_text else values
    try:
        return ast.literal_eval(ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), cell))
    except (ValueError, SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(f"the cell {cell[:40]!r} starts a list, but is none") from error


def parquet_records(path: Path, keys: Keys) -> Records:
    return numbered(path, "row", _parquet_rows(path, keys))


def _parquet_rows(path: Path, keys: Keys) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
            table = pq.ParquetFile(file, buffer_size=2**20)
            if not fits_a_layout(keys.names_in(table.schema_arrow.names)):
                raise SeesayError(f"{path}: {no_layout(table.schema_arrow.names)}")
            labels = _class_names(table.schema_arrow.metadata or {})
            for batch in table.iter_batches(PARQUET_ROWS):
                names = batch.schema.names
                columns = [_values(batch[n], labels.get(name)) for n, name in enumerate(names)]
                yield from (
                    dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)
                )
    except (OSError, pa.ArrowException) as error:
        raise SeesayError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _values(column: Any, class_names: list[str] | None) -> list[Any]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if class_names:
        return list(map(dict(enumerate(class_names)).get, column.to_pylist()))
    if pa.types.is_floating(column.type):  # Arrow prints 2.0 as 2, and a float32's 0.1 as 0.1
        column = pc.if_else(pc.is_nan(column), None, column).cast(pa.string())
    return column.to_pylist()


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face's `datasets` stores a class as its number, and the names apart."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {n: f["names"] for n, f in features.items() if isinstance(f, dict) and "names" in f}
