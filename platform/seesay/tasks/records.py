"""Reads users' files record by record, and reports all their faults with a line for each cause."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.files import refuse_lfs_pointer

PLACES_SHOWN = 3
CAUSES_SHOWN = 20
LONGEST_TEXT = 600  # a message may quote a value of any length
PARTICULARS = re.compile(r"""(?<!\w)'.*?'(?!\w)|".*?"|\d+""")


class Fault(NamedTuple):
    place: str  # such as "train.csv, line 7"
    text: str
    cause: str = ""  # what it shares with others of its kind; by default, all but its values

    def __str__(self) -> str:
        cut = "…" * (len(self.text) > LONGEST_TEXT)
        return f"{self.place}: {self.text[:LONGEST_TEXT]}{cut}"


def summary(faults: Iterable[Fault]) -> list[str]:
    groups = defaultdict(list)
    for fault in faults:
        groups[PARTICULARS.sub("", fault.cause or fault.text[:LONGEST_TEXT])].append(fault)
    causes = list(groups.values())
    lines = [_line(*group) for group in causes[:CAUSES_SHOWN]]
    if rest := sum(map(len, causes[CAUSES_SHOWN:])):
        lines.append(f"and {rest:,} with other causes")
    return lines


def _line(first: Fault, *others: Fault) -> str:
    if not others:
        return str(first)
    file = first.place.rpartition(", ")[0]
    places = [fault.place.removeprefix(f"{file}, ") for fault in others[: PLACES_SHOWN - 1]]
    more = ", …" * (len(others) > len(places))
    return f"{first} ({1 + len(others):,} records like this: also {', '.join(places)}{more})"


def read_utf8(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        data = data if encoding == "utf-8" else data.decode(encoding).encode()
    except (OSError, UnicodeError) as error:
        raise SeesayError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    refuse_lfs_pointer(path, data)
    if not data or data.isspace():
        raise SeesayError(f"{path} is empty")
    return data


def read_json[T](path: Path, layout: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(read_utf8(path), type=layout, strict=False)
    except (ValueError, RecursionError) as error:
        raise SeesayError(f"{path} is not {what}: {describe(error)}") from error


def describe(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"byte {error.object[error.start]:#x} is not UTF-8: save the file as UTF-8"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return str(error)


def collect[T](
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


def numbered[T](path: Path, noun: str, records: Iterable[T]) -> Iterable[tuple[str, T]]:
    return ((f"{path}, {noun} {number}", record) for number, record in enumerate(records, 1))
