"""Finds photos that are named by number, as COCO's and VisDial's are."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from seesay.errors import SeesayError
from seesay.files import PICTURE_SUFFIXES

COCO_PREFIXES = ("COCO_train2014_", "COCO_val2014_")


class NumberedPhotos:
    """Looks in `folders` and below for a prefix, or none, and then the number in 12 digits."""

    def __init__(self, folders: Sequence[str], prefixes: Sequence[str] = COCO_PREFIXES) -> None:
        self.folders, self.prefixes = folders, prefixes

    def __call__(self, number: str) -> Path:
        """The photo or, if there is none, the place where it was expected."""
        stems = [f"{prefix}{number:0>12}" for prefix in (*self.prefixes, "")]
        found = (self._by_stem.get(stem.casefold()) for stem in stems)
        return next(filter(None, found), None) or Path(self.folders[0], f"{stems[0]}.jpg")

    @cached_property
    def _by_stem(self) -> dict[str, Path]:
        if not self.folders:
            raise SeesayError("no folder of photos is named: give --images, or --text-only")
        photos: dict[str, Path] = {}
        for folder in self.folders:
            if not Path(folder).is_dir():
                raise SeesayError(f"{folder} is not a folder of photos")
            for parent, _, names in sorted(os.walk(folder, followlinks=True)):
                for path in (Path(parent, name) for name in sorted(names)):
                    if path.suffix.lower() in PICTURE_SUFFIXES:
                        photos.setdefault(path.stem.casefold(), path)
        return photos
