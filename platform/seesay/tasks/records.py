"""Reads users' JSON files record by record, so that one run reports every faulty record."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.lfs import refuse_pointer
from seesay.tasks.faults import Fault

T = TypeVar("T")


def read_utf8(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        data = data if encoding == "utf-8" else data.decode(encoding).encode()
    except (OSError, UnicodeError) as error:
        raise SeesayError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    refuse_pointer(path, data)
    if not data or data.isspace():
        raise SeesayError(f"{path} is empty")
    return data


def read_json(path: Path, layout: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(read_utf8(path), type=layout, strict=False)
    except (ValueError, RecursionError) as error:
        raise SeesayError(f"{path} is not {what}: {describe(error)}") from error


def describe(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"byte {error.object[error.start]:#x} is not UTF-8: save the file as UTF-8"
    return str(error)


def collect(
    records: Iterable[tuple[str, T]], parse: Callable[[T], Dialog]
) -> tuple[dict[str, Dialog], list[Fault]]:
    """From (place, record) pairs: the sound dialogs by place, and the faults of the others."""
    dialogs, faults = {}, []
    places: dict[str, str] = {}
    for place, record in records:
        try:
            dialog = parse(record)
            if not dialog.turns:
                raise ValueError("the dialog has no turns")
            if dialog.id in places:
                raise ValueError(f"duplicate id {dialog.id!r}, first at {places[dialog.id]}")
        except (ValueError, RecursionError) as error:
            faults.append(Fault(place, describe(error)))
        else:
            places[dialog.id], dialogs[place] = place, dialog
    return dialogs, faults


def numbered(path: Path, noun: str, records: Iterable[T]) -> Iterable[tuple[str, T]]:
    return ((f"{path}, {noun} {number}", record) for number, record in enumerate(records, 1))
