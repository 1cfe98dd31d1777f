"""What every task has: settings, a reader and metrics."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from PIL import Image

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.files import digest_of, user_path
from seesay.tasks import Flag
from seesay.tasks.metrics import Metrics
from seesay.tasks.records import Fault

FEATURES_HELP = (
    "any of patches, cls, grid, regions and tower, each as NAME[=MODEL or FILE][,OPTION=N]: "
    "for example grid=vgg19 regions=features.h5 (default: the task's own)"
)


@dataclass
class Reading:
    """One split, read to the end."""

    dialogs: dict[str, Dialog]  # the sound ones, by where they stand in the files
    faults: list[Fault]  # of the others
    picture: Callable[[str], Path | Image.Image]  # by name: where its file should be, or a drawing
    extras: dict[str, bytes] = field(default_factory=dict)  # files to keep beside the shards
    digests: dict[str, str] = field(default_factory=dict)

    def digest(self, name: str) -> str:
        """Of a picture's file, so that copies count as one. With no file to read, its name."""
        if name not in self.digests:
            try:
                picture = self.picture(name)
                self.digests[name] = digest_of(picture) if isinstance(picture, Path) else name
            except (OSError, ValueError):
                self.digests[name] = name  # it is reported where its pixels are needed
        return self.digests[name]


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """The fields are JSON values: a job's `prepare` section, and `seesay prepare`'s options."""

    name: ClassVar[str]
    metrics: ClassVar[type[Metrics]] = Metrics
    scorer: ClassVar[Callable[..., dict[str, float]] | None] = None  # behind `seesay score`
    paths: ClassVar[tuple[str, ...]] = ()  # the fields that only say where files lie
    pools_features: ClassVar[bool] = False  # a dialog has many pictures, and one row for each

    features: Annotated[tuple[str, ...], Flag(FEATURES_HELP, "NAME", excludes="images")] = ()
    text_only: Annotated[bool, Flag("read no images", excludes="images")] = False
    skip_bad: Annotated[bool, Flag("list and leave out faulty records")] = False

    def __post_init__(self) -> None:
        for name in self.paths:
            if isinstance(value := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, value and str(user_path(value)))
            elif value:
                object.__setattr__(self, name, tuple(str(user_path(each)) for each in value))

    @abstractmethod
    def read(self, split: str) -> Reading: ...

    def read_splits(self, splits: Sequence[str]) -> list[Reading]:
        return [self.read(split) for split in splits]

    def splits(self) -> list[str]:
        """The sub-folders to write; "" is the output folder itself."""
        return [""]

    def files(self) -> list[Path]:
        """The files that the dialogs are read from; none if they are generated."""
        return []

    def default_features(self) -> tuple[str, ...]:
        return ("patches",)

    def chosen_features(self) -> tuple[str, ...]:
        return () if self.text_only else tuple(self.features or self.default_features())

    def settings(self) -> dict[str, Any]:
        """All that decides the shards, besides the content of the files."""
        values = asdict(self) | {"features": sorted(self.chosen_features())}
        return {key: value for key, value in values.items() if key not in (*self.paths, "skip_bad")}


@dataclass(frozen=True, kw_only=True)
class Generated(Task):
    """A task that draws its own pictures: so many for each split."""

    train: int
    val: Annotated[int | None, Flag("(default: a third of --train)")] = None
    test: Annotated[int | None, Flag("(default: a third of --train)")] = None
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.sizes().values()) < 0 or not self.splits():
            raise SeesayError("train, val and test are counts: give none below 0, and one above")

    def sizes(self) -> dict[str, int]:
        given = {"train": self.train, "val": self.val, "test": self.test}
        return {split: self.train // 3 if n is None else n for split, n in given.items()}

    def splits(self) -> list[str]:
        return [split for split, size in self.sizes().items() if size]
