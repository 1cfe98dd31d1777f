"""MNIST Dialog (Seo et al., 2017): made anew from real digits, or read as it was published."""

import io
import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError, require_positive
from seesay.tasks import Flag
from seesay.tasks.metrics import Metrics, Tally
from seesay.tasks.mnist_dialog.questions import make_turns
from seesay.tasks.mnist_dialog.scene import Scene, cell_features
from seesay.tasks.records import collect, numbered, read_json
from seesay.tasks.task import Generated, Reading, Task

EXAMPLES = 16  # test pictures kept as files

SPLITS = {"train": "train", "val": "valid", "test": "test"}  # our name: theirs
KINDS = {
    "Qa": "exists_among",
    "Qb": "count",
    "Qc": "attribute",
    "Qd": "neighbour",
    "Qe": "exists_elsewhere",
}


class DetailedMetrics(Metrics):
    def details(self, tally: Tally) -> dict[str, Any]:
        return tally.kinds.by_group("_by_kind") | tally.rounds.by_group("_by_round")


@dataclass(frozen=True, kw_only=True)
class MnistDialog(Generated):
    """Make MNIST Dialog as URL/train, URL/val and URL/test."""

    name, metrics = "mnist-dialog", DetailedMetrics

    grid: Annotated[int, Flag("digits a side")] = 4
    train: Annotated[int, Flag("images")] = 30_000
    dialogs_per_image: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("dialogs_per_image", self.dialogs_per_image)
        if not 2 <= self.grid <= 4:
            raise SeesayError(f"grid is {self.grid}: give 2, 3 or 4")

    def default_features(self) -> tuple[str, ...]:
        return cell_features(self.grid)

    def scenes(self, split: str) -> dict[str, Scene]:
        rng = random.Random(f"scenes {split} {self.seed}")
        names = (f"{split}-{number:05d}.png" for number in range(self.sizes()[split]))
        return {name: Scene.random(self.grid, split, rng) for name in names}

    def read(self, split: str) -> Reading:
        scenes, rng = self.scenes(split), random.Random(f"questions {split} {self.seed}")
        dialogs = [
            Dialog(f"{name.removesuffix('.png')}-{number}", make_turns(scene, rng), image=name)
            for name, scene in scenes.items()
            for number in range(self.dialogs_per_image)
        ]
        examples = list(scenes)[:EXAMPLES] if split == "test" else []
        pngs = {f"images/{name}": _png(scenes[name]) for name in examples}
        return Reading({d.id: d for d in dialogs}, [], lambda name: scenes[name].draw(), pngs)


def _png(scene: Scene) -> bytes:
    file = io.BytesIO()
    scene.draw().save(file, "PNG")
    return file.getvalue()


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
class PublishedMnistDialog(Task):
    """MNIST Dialog as its authors published it."""

    name, metrics = "mnist-dialog-published", DetailedMetrics
    paths = ("folder",)

    folder: Annotated[str, Flag("holds dataset.json and imgs/", "DIR", positional=True)]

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
