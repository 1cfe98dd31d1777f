"""From the subject of a dialog to the features that one model reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seesay.assistant.cache import FeatureCache, Features
from seesay.assistant.subject import Subject
from seesay.errors import SeesayError
from seesay.inference.faults import isolating_faults
from seesay.models.protocol import DialogModel
from seesay.vision.backbones import BACKBONES
from seesay.vision.extractor import Extractor, grid_boxes, one_row_each
from seesay.vision.image import ImageSource, read_image

MAX_ROWS = 1024  # of a picture's features that lie on no grid, such as a detector's regions


class Sight:
    def __init__(self, model: DialogModel, cache_bytes: int, folder: Path | None) -> None:
        self.specs, self.albums = model.features, model.protocol is not None
        self.imported = [
            name
            for name, spec in self.specs.items()
            if spec.extractor.get("output") not in BACKBONES
        ]
        self.extractor = Extractor({} if self.imported else self.specs, model.device, folder)
        self.cache = FeatureCache(self._extract, self.extractor.batch_size, cache_bytes)

    def must_extract(self, subject: Subject) -> bool:
        return bool(self.extractor.specs) and not self.cache.holds(subject.pictures)

    def features(self, subject: Subject) -> Features:
        if not self.specs:
            return {}
        self._refuse_other_kinds(subject)
        if subject.features is not None:
            return {name: self._checked(name, subject.features, subject) for name in self.specs}
        try:
            each = self.cache(subject.pictures)
        except SeesayError:
            _blame_a_memory(subject)
            raise
        return {name: np.concatenate([found[name] for found in each]) for name in self.specs}

    def features_of_each(self, pictures: Sequence[ImageSource]) -> list[Features | SeesayError]:
        """Of pictures that are seen once, and so are not kept."""
        found: dict[int, Features | SeesayError] = {}

        def extract(numbers: list[int]) -> None:
            found.update(zip(numbers, self._extract([pictures[n] for n in numbers]), strict=True))

        def fail(number: int, error: Exception) -> None:
            if not isinstance(error, SeesayError):
                raise error
            found[number] = error

        numbers, size = list(range(len(pictures))), self.extractor.batch_size
        for start in numbers[::size]:
            isolating_faults(extract, numbers[start : start + size], fail)
        return [found[number] for number in numbers]

    def boxes(self, subject: Subject) -> Features:
        """Where in the picture each feature's rows lie, for the features of which that is known."""
        if self.extractor.specs and subject.picture:
            return self.extractor.boxes(subject.picture)
        return {name: grid_boxes(*spec.grid) for name, spec in self.specs.items() if spec.grid}

    def _extract(self, pictures: Sequence[ImageSource]) -> list[Features]:
        each = self.extractor(pictures)
        return list(map(one_row_each, each)) if self.albums else each

    def _refuse_other_kinds(self, subject: Subject) -> None:
        if self.albums and not subject.album:
            raise SeesayError("this model talks about albums: give a memory graph")
        if subject.album and not self.albums:
            raise SeesayError("this model talks about one picture, and takes no memory graph")
        if subject.features is not None:
            if subject.pictures:
                raise SeesayError("give pictures or their features, not both")
        elif self.imported:
            raise SeesayError(
                f"this model was trained on imported {' and '.join(self.imported)} features, which "
                f"seesay cannot make from an image: give the features {self._wanted(subject)}"
            )
        elif not subject.pictures:
            pictures = "each memory's photo" if self.albums else "an image"
            raise SeesayError(f"give {pictures}, or the features {self._wanted(subject)}")

    def _checked(self, name: str, features: Mapping[str, Any], subject: Subject) -> np.ndarray:
        if name not in features:
            raise SeesayError(f"{name} is missing: give the features {self._wanted(subject)}")
        try:
            with np.errstate(over="ignore"):
                rows = np.asarray(features[name], np.float32).astype(np.float16)  # as in shards
        except (ValueError, TypeError) as error:
            raise SeesayError(
                f"the {name} features are not rows of numbers, all as long"
            ) from error
        count = self._rows(name, subject)
        fits = rows.ndim == 2 and rows.shape[1] == self.specs[name].width
        if not fits or not (len(rows) == count if count else 1 <= len(rows) <= MAX_ROWS):
            raise SeesayError(
                f"the {name} features have the shape {list(rows.shape)}: "
                f"give {self._wanted(subject)}"
            )
        if not np.isfinite(rows).all():
            raise SeesayError(f"the {name} features hold a value that is not finite in 16 bits")
        return rows

    def _rows(self, name: str, subject: Subject) -> int | None:
        if subject.album:
            return len(subject.album.memories)
        grid = self.specs[name].grid
        return grid[0] * grid[1] if grid else None

    def _wanted(self, subject: Subject) -> str:
        return " and ".join(
            f"{name} [{self._rows(name, subject) or f'1 to {MAX_ROWS}'}, {spec.width}]"
            for name, spec in self.specs.items()
        )


def _blame_a_memory(subject: Subject) -> None:
    for memory, photo in subject.photos.items():
        try:
            read_image(photo, for_side=1)
        except SeesayError as error:
            raise SeesayError(f"memory {memory}: {error}") from error.__cause__
