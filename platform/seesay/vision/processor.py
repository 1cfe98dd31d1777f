"""From what a caller shows a model to the features that it reads."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from seesay.dialog import Album, Dialog, FeatureSpec, Turn
from seesay.errors import SeesayError
from seesay.vision.backbones import BACKBONES
from seesay.vision.cache import FeatureCache
from seesay.vision.extractor import Extractor, Features, grid_boxes
from seesay.vision.image import ImageSource

PICTURE_TYPES = str, os.PathLike, bytes, Image.Image
MAX_PICTURES = 32  # of a chat: each takes a pass of the tower
MAX_ROWS = 1024  # of a picture's features that lie on no grid, such as a detector's regions


@dataclass(frozen=True)
class VisualInput:
    """What a dialog is about."""

    pictures: tuple[ImageSource, ...] = ()
    features: Mapping[str, Any] | None = None  # in place of the pictures
    album: Album | None = None  # which has a picture for each memory

    @classmethod
    def of(cls, given: "Media") -> "VisualInput":
        match given:
            case VisualInput():
                return given
            case None:
                return cls()
            case Mapping():
                return cls(features=given)
            case _ if isinstance(given, PICTURE_TYPES):
                return cls((given,))
            case list() | tuple() if all(isinstance(each, PICTURE_TYPES) for each in given):
                return cls(tuple(given))
        raise SeesayError(
            f"the image is a {type(given).__name__}: give a path, bytes, a PIL image, "
            "features by name, or an album from seesay.load_album"
        )


Media = ImageSource | Sequence[ImageSource] | Mapping[str, Any] | VisualInput | None


class ImageProcessor:
    wanted = "an image"

    def __init__(
        self,
        specs: Mapping[str, FeatureSpec],
        device: torch.device,
        cache_bytes: int,
        folder: Path | None,
    ) -> None:
        self.specs = specs
        self.imported = [n for n, s in specs.items() if s.extractor.get("output") not in BACKBONES]
        self.extractor = Extractor({} if self.imported else specs, device, folder)
        self.cache = FeatureCache(self._extract, self.extractor.batch_size, cache_bytes)

    def dialog(self, visual: VisualInput, turns: tuple[Turn, ...], caption: str) -> Dialog:
        return Dialog("", turns, caption=caption, features=self.features(visual))

    def blank(self) -> VisualInput:
        """To warm a model up with."""
        if not self.imported:
            return VisualInput((Image.new("RGB", (64, 64)),))
        specs = self.specs.items()
        return VisualInput((), {n: np.zeros((math.prod(s.grid or ()), s.width)) for n, s in specs})

    def must_extract(self, visual: VisualInput) -> bool:
        return bool(self.extractor.specs) and not self.cache.holds(visual.pictures)

    def features(self, visual: VisualInput) -> Features:
        if not self.specs:
            return {}
        self._check_kind(visual)
        if visual.features is not None:
            if visual.pictures:
                raise SeesayError("give pictures or their features, not both")
            return {name: self._checked(name, visual.features, visual) for name in self.specs}
        if self.imported:
            raise SeesayError(
                f"this model was trained on imported {' and '.join(self.imported)} features, which "
                f"seesay cannot make from an image: give the features {self._shapes(visual)}"
            )
        if not visual.pictures:
            raise SeesayError(f"give {self.wanted}, or the features {self._shapes(visual)}")
        each = self.cache(visual.pictures)
        return {name: np.concatenate([found[name] for found in each]) for name in self.specs}

    def features_of_each(self, pictures: Sequence[ImageSource]) -> list[Features | SeesayError]:
        """Of pictures that are seen once, and so are not kept."""
        try:
            return list(self._extract(pictures))
        except SeesayError as error:
            if not (half := len(pictures) // 2):
                return [error]
        return self.features_of_each(pictures[:half]) + self.features_of_each(pictures[half:])

    def boxes(self, visual: VisualInput) -> Features:
        """Where in the picture each feature's rows lie, for the features of which that is known."""
        if self.extractor.specs and visual.pictures and not visual.album:
            return self.extractor.boxes(visual.pictures[0])
        return {name: grid_boxes(*spec.grid) for name, spec in self.specs.items() if spec.grid}

    def _extract(self, pictures: Sequence[ImageSource]) -> list[Features]:
        return self.extractor(pictures)

    def _check_kind(self, visual: VisualInput) -> None:
        if visual.album:
            raise SeesayError("this model talks about one picture, and takes no memory graph")
        if (count := len(visual.pictures)) > 1:
            raise SeesayError(f"a conversation is about one image, and this has {count}")

    def _checked(self, name: str, features: Mapping[str, Any], visual: VisualInput) -> np.ndarray:
        if name not in features:
            raise SeesayError(f"{name} is missing: give the features {self._shapes(visual)}")
        try:
            with np.errstate(over="ignore"):
                rows = np.asarray(features[name], np.float32).astype(np.float16)  # as in shards
        except (ValueError, TypeError) as error:
            raise SeesayError(
                f"the {name} features are not rows of numbers, all as long"
            ) from error
        count = self._rows(name, visual)
        fits = rows.ndim == 2 and rows.shape[1] == self.specs[name].width
        if not fits or not (len(rows) == count if count else 1 <= len(rows) <= MAX_ROWS):
            raise SeesayError(
                f"the {name} features have the shape {list(rows.shape)}: "
                f"give {self._shapes(visual)}"
            )
        if not np.isfinite(rows).all():
            raise SeesayError(f"the {name} features hold a value that is not finite in 16 bits")
        return rows

    def _rows(self, name: str, visual: VisualInput) -> int | None:
        grid = self.specs[name].grid
        return grid[0] * grid[1] if grid else None

    def _shapes(self, visual: VisualInput) -> str:
        return " and ".join(
            f"{name} [{self._rows(name, visual) or f'1 to {MAX_ROWS}'}, {spec.width}]"
            for name, spec in self.specs.items()
        )


class ChatProcessor(ImageProcessor):
    """For a model that reads any number of pictures, or none."""

    def features(self, visual: VisualInput) -> Features:
        return {} if visual == VisualInput() else super().features(visual)

    def _check_kind(self, visual: VisualInput) -> None:
        if visual.album:
            raise SeesayError("this model talks about pictures, and takes no memory graph")
        if (count := len(visual.pictures)) > MAX_PICTURES:
            raise SeesayError(
                f"the conversation has {count} images, and the limit is {MAX_PICTURES}"
            )
