"""A user's own questions and dialogs, in any common layout and file type."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.tasks import Flag
from seesay.tasks.own.files import csv_records, json_records, parquet_records
from seesay.tasks.own.keys import Keys
from seesay.tasks.own.layouts import DialogReader
from seesay.tasks.own.pictures import Pictures
from seesay.tasks.own.vqa import VqaMetrics
from seesay.tasks.records import collect
from seesay.tasks.task import Reading, Task

FILE_TYPES = {
    ".json": json_records,
    ".jsonl": json_records,
    ".ndjson": json_records,
    ".csv": csv_records,
    ".tsv": csv_records,
    ".parquet": parquet_records,
    ".pq": parquet_records,
}
WORKBOOKS = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")


@dataclass(frozen=True, kw_only=True)
class Jsonl(Task):
    """Your own questions, dialogs or chats, as JSON Lines or JSON."""

    name, metrics = "jsonl", VqaMetrics
    paths = ("dialogs", "images")
    usual_suffix = ".jsonl"  # a file's own says what it is, if it is a known one

    dialogs: Annotated[str, Flag("", "FILE", positional=True)]
    images: Annotated[str | None, Flag("where image paths start (default: by FILE)", "DIR")] = None
    columns: Annotated[
        dict[str, str],
        Flag("which column or key holds the image, question, answer or kind", "ROLE=NAME"),
    ] = field(default_factory=dict)
    holdout: Annotated[
        float, Flag("write URL/train and URL/val, with this share of the pictures in val", "SHARE")
    ] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        Keys(self.columns)
        if not 0 <= self.holdout < 1:
            raise SeesayError(f"holdout is {self.holdout}: give a share below 1, such as 0.1")

    def splits(self) -> list[str]:
        return ["train", "val"] if self.holdout else [""]

    def files(self) -> list[Path]:
        return [Path(self.dialogs)]

    def read(self, split: str) -> Reading:
        return self.read_splits([split])[0]

    def read_splits(self, splits: Sequence[str]) -> list[Reading]:
        whole = self._read_file()
        if not (self.holdout and whole.dialogs):
            return [whole, *(replace(whole, faults=[]) for _ in splits[1:])]
        parts = dict(zip(self.splits(), set_aside(whole, self.holdout), strict=True))
        return [parts[split] for split in splits]

    def _read_file(self) -> Reading:
        path, keys = Path(self.dialogs), Keys(self.columns)
        if (suffix := path.suffix.lower()) in WORKBOOKS:
            raise SeesayError(f"{path} is a workbook: save its sheet as CSV UTF-8")
        records = FILE_TYPES.get(suffix, FILE_TYPES[self.usual_suffix])(path, keys)
        pictures = Pictures(Path(self.images) if self.images else path.parent, not self.text_only)
        dialogs, faults = collect(records, DialogReader(keys, pictures).read)
        keys.check_all_found(path)
        return Reading(dialogs, faults, pictures.path)


@dataclass(frozen=True, kw_only=True)
class Table(Jsonl):
    """Your own questions, dialogs or chats, as CSV, TSV or Parquet."""

    name = "table"
    usual_suffix = ".csv"


def set_aside(whole: Reading, share: float) -> tuple[Reading, Reading]:
    """By picture. Its content decides, so editing labels or sorting rows moves none across."""

    def lot(dialog: Dialog) -> bytes:
        picture = whole.digest(dialog.image) if dialog.image else dialog.id
        return hashlib.sha256(picture.encode()).digest()

    lots = {place: lot(dialog) for place, dialog in whole.dialogs.items()}
    drawn = sorted(set(lots.values()))
    if len(drawn) < 2:
        raise SeesayError("there is only one picture, so none can be held out: set holdout to 0")
    held = set(drawn[: min(max(round(share * len(drawn)), 1), len(drawn) - 1)])
    train = {place: d for place, d in whole.dialogs.items() if lots[place] not in held}
    val = {place: d for place, d in whole.dialogs.items() if lots[place] in held}
    return replace(whole, dialogs=train), replace(whole, dialogs=val, faults=[])
