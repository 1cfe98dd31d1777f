"""What every task's reader takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from seesay.dialog import Dialog


@dataclass
class Reading:
    """One split, read to the end."""

    dialogs: list[Dialog]  # the sound ones
    # A picture by name: its file, or a drawing. Raises SeesayError if there is none.
    picture: Callable[[str], Path | Image.Image]
    faults: list[str] = field(default_factory=list)  # place and cause, for each record left out
    examples: Sequence[str] = ()  # pictures to keep beside the shards


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """Where dialogs come from. The fields are JSON values, so that a job file can hold them."""

    task: ClassVar[str]
    paths: ClassVar[tuple[str, ...]] = ()  # the fields that only say where files lie

    features: tuple[str, ...] = ()  # each NAME[=MODEL or FILE][,OPTION=N]; the task's own if empty
    text_only: bool = False
    skip_bad: bool = False

    @abstractmethod
    def read(self, split: str) -> Reading: ...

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
