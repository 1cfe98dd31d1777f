"""MNIST Dialog as its authors published it: `dataset.json` and `imgs/`."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError
from seesay.tasks.mnist_dialog.scene import cell_features
from seesay.tasks.records import collect, numbered, read_json
from seesay.tasks.source import Reading, Source

SPLITS = {"train": "train", "val": "valid", "test": "test"}  # our name: theirs
KINDS = {
    "Qa": "exists_among",
    "Qb": "count",
    "Qc": "attribute",
    "Qd": "neighbour",
    "Qe": "exists_elsewhere",
}


class _Round(Struct, rename="camel"):
    question: str
    answer: str | int
    meta_info: list[object] = []


class _Record(Struct):
    img: int
    qa: list[_Round]


class _File(Struct):
    train: list[Raw] = msgspec.field(default=[], name="trainExamples")
    valid: list[Raw] = msgspec.field(default=[], name="validExamples")
    test: list[Raw] = msgspec.field(default=[], name="testExamples")


@dataclass(frozen=True, kw_only=True)
class PublishedMnistDialog(Source):
    task = "mnist-dialog-published"
    paths = ("folder",)

    folder: str

    def files(self) -> list[Path]:
        return [Path(self.folder, "dataset.json")]

    def splits(self) -> list[str]:
        if splits := [ours for ours, theirs in SPLITS.items() if getattr(self._file, theirs)]:
            return splits
        raise SeesayError(f"{self.files()[0]} has no trainExamples, validExamples or testExamples")

    def default_features(self) -> tuple[str, ...]:
        return cell_features(grid=4)

    def read(self, split: str) -> Reading:
        theirs, seen = SPLITS[split], Counter[int]()

        def parse(raw: Raw) -> Dialog:
            record = msgspec.json.decode(raw, type=_Record, strict=False)
            name = f"{split}-{record.img:05d}-{seen[record.img]}"
            seen[record.img] += 1
            return Dialog(name, tuple(map(_turn, record.qa)), f"{theirs}/{record.img:05d}.jpg")

        records = numbered(self.files()[0], f"{theirs} example", getattr(self._file, theirs))
        return Reading(*collect(records, parse), Path(self.folder, "imgs").joinpath)

    @cached_property
    def _file(self) -> _File:
        return read_json(self.files()[0], _File, "MNIST Dialog's dataset.json")


def _turn(entry: _Round) -> Turn:
    kind = KINDS.get(str(entry.meta_info[0])) if entry.meta_info else None
    return Turn(entry.question.strip(), str(entry.answer).strip(), kind=kind)
