"""Keeps the features of recent pictures, so that a follow-up decodes and extracts nothing."""

import hashlib
import threading
from collections.abc import Callable, Collection, Sequence

from cachetools import LRUCache
from PIL.Image import Image

from seesay.errors import SeesayError
from seesay.files import digest_of, user_path
from seesay.vision.extractor import Features
from seesay.vision.image import ImageSource, read_image

ENTRY_BYTES = 512  # what a key, a dict and an array take besides the numbers


class FeatureCache:
    """Keyed by content and bounded in bytes. The least recently used picture goes first."""

    def __init__(
        self,
        extract: Callable[[Sequence[ImageSource]], list[Features]],
        batch_size: int,
        max_bytes: int,
    ) -> None:
        self.on_use: Callable[[int, int], object] = lambda pictures, hits: None
        self._extract, self._batch_size = extract, batch_size
        self._held = LRUCache[bytes, Features](max_bytes, _size)
        self._holding = threading.Lock()
        # One pass at a time: it uses every core, and the next caller may want the same picture.
        self._extracting = threading.Lock()

    @property
    def bytes_held(self) -> int:
        return int(self._held.currsize)

    def holds(self, pictures: Sequence[ImageSource]) -> bool:
        keys = set(map(_digest, pictures))
        return len(self._look_up(keys)) == len(keys)

    def __call__(self, pictures: Sequence[ImageSource]) -> list[Features]:
        keys = list(map(_digest, pictures))
        by_key, extracted = dict(zip(keys, pictures, strict=True)), 0
        found = self._look_up(by_key)
        while len(found) < len(by_key):
            with self._extracting:
                found |= self._look_up(by_key)
                if batch := [key for key in by_key if key not in found][: self._batch_size]:
                    made = self._extract([by_key[key] for key in batch])
                    found.update(zip(batch, map(self._keep, batch, made), strict=True))
                    extracted += len(batch)
        self.on_use(len(keys), len(keys) - extracted)
        return [found[key] for key in keys]

    def _look_up(self, keys: Collection[bytes]) -> dict[bytes, Features]:
        with self._holding:
            return {key: self._held[key] for key in keys if key in self._held}

    def _keep(self, key: bytes, features: Features) -> Features:
        # Copies, since a view would keep its whole batch alive.
        features = {name: rows.copy() for name, rows in features.items()}
        if _size(features) <= self._held.maxsize:
            with self._holding:
                self._held[key] = features
        return features


def _size(features: Features) -> int:
    return ENTRY_BYTES + sum(rows.nbytes for rows in features.values())


def _digest(picture: ImageSource) -> bytes:
    if isinstance(picture, bytes):
        return hashlib.sha256(picture).digest()
    if isinstance(picture, Image):
        seen = read_image(picture)  # its palette and its tags count too
        return f"{seen.size}".encode() + hashlib.sha256(seen.tobytes()).digest()
    try:
        return bytes.fromhex(digest_of(user_path(picture)))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise SeesayError(f"{picture} cannot be read: {cause}") from error
