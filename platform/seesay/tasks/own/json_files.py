"""The records of JSON Lines, or of one JSON document."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from seesay.errors import SeesayError
from seesay.tasks.own.keys import Keys, fits_a_layout
from seesay.tasks.records import describe, numbered, read_utf8

# Each place with its record, or with a function that parses it and may raise ValueError.
Records = Iterable[tuple[str, Any]]

SAMPLED_LINES = 20  # in JSON Lines, one of so many is a whole object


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
