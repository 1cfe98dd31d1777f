"""A user's own questions and dialogs, in any common layout and file type."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from seesay.errors import SeesayError
from seesay.tasks.own.holdout import set_aside
from seesay.tasks.own.json_files import json_records
from seesay.tasks.own.keys import Keys
from seesay.tasks.own.layouts import DialogReader
from seesay.tasks.own.pictures import Pictures
from seesay.tasks.own.tables import csv_records, parquet_records
from seesay.tasks.records import collect
from seesay.tasks.source import Reading, Source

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
class Jsonl(Source):
    """The file's suffix says what it is. Only an unknown one is taken for JSON."""

    task = "jsonl"
    paths = ("dialogs", "images")
    usual_suffix = ".jsonl"

    dialogs: str
    images: str | None = None  # the folder that image paths start from; the file's own if None
    columns: dict[str, str] = field(default_factory=dict)  # such as {"image": "scan"}
    holdout: float = 0.0  # the share of the pictures that goes to a val split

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
    task = "table"
    usual_suffix = ".csv"
