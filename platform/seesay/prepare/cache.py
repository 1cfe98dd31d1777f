"""Keeps extracted features on this machine, by the picture's content and the model's recipe."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from zipfile import BadZipFile

import msgspec
import numpy as np
from platformdirs import user_cache_dir

from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.files import user_path
from seesay.storage import written_whole
from seesay.vision.extractor import Features

FOLDER_VARIABLE, LIMIT_VARIABLE = "SEESAY_CACHE", "SEESAY_CACHE_GIB"
LIMIT_GIB = 20  # 70,000 pictures' ViT patches
ENTRIES = f"features-{'?' * 16}/{'?' * 64}.npz"


class DiskCache:
    """It only saves time: an entry that cannot be written or read is extracted again."""

    def __init__(self, specs: Mapping[str, FeatureSpec]) -> None:
        self.root = user_path(os.environ.get(FOLDER_VARIABLE) or user_cache_dir("seesay"))
        self.limit = self._budget = _limit_bytes()
        self._folders = {name: self.root / f"features-{_key(spec)}" for name, spec in specs.items()}

    def holds(self, picture: str) -> bool:
        """`picture` is its file's digest."""
        return all(os.access(f / f"{picture}.npz", os.R_OK) for f in self._folders.values())

    def get(self, picture: str) -> Features | None:
        features = {}
        try:
            for name, folder in self._folders.items():
                with np.load(path := folder / f"{picture}.npz") as entry:  # zip checks a CRC
                    features[name] = entry["rows"]
                path.touch()
        except (OSError, ValueError, EOFError, KeyError, BadZipFile):
            return None
        self._budget -= _bytes(features)
        return features

    def put(self, picture: str, features: Features) -> None:
        self._budget -= _bytes(features)
        if self._budget < 0:  # a larger job would only push out its own first pictures
            return
        with suppress(OSError):
            for name, folder in self._folders.items():
                folder.mkdir(0o700, parents=True, exist_ok=True)  # the pictures may be private
                with written_whole(folder / f"{picture}.npz") as part, part.open("wb") as file:
                    np.savez(file, rows=features[name])

    def trim(self) -> None:
        """Remove what has gone unused for longest, down to the limit."""
        with suppress(OSError):
            entries = [(path.stat(), path) for path in self.root.glob(ENTRIES)]
            budget = self.limit
            for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                if (budget := budget - stat.st_size) < 0 < self.limit:
                    path.unlink()


def _key(spec: FeatureSpec) -> str:
    """With the release, since the next may decode pictures a little differently."""
    recipe = msgspec.json.encode([version("seesay"), spec], order="sorted")
    return hashlib.sha256(recipe).hexdigest()[:16]


def _bytes(features: Features) -> int:
    return sum(rows.nbytes for rows in features.values())


def _limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or LIMIT_GIB
    try:
        return int(float(text) * 2**30)
    except (ValueError, OverflowError) as error:
        raise SeesayError(f"{LIMIT_VARIABLE} is {text!r}: give a number") from error
