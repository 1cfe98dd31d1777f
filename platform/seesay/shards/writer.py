"""Writes a shard set so that a killed run leaves whole shards, and no manifest."""

import hashlib
import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np

from seesay.dialog import Dialog
from seesay.shards.format import (
    FINISHED,
    INDEX_DTYPE,
    UNFINISHED,
    File,
    Manifest,
    Shard,
    encode_rows,
    encode_text,
    write_manifest,
)
from seesay.storage import Folder

SHARD_BYTES = 256 * 2**20


class ShardWriter:
    """Adds shards to `manifest`, which is new or was left unfinished by an earlier run."""

    def __init__(self, folder: Folder, manifest: Manifest, shard_bytes: int = SHARD_BYTES) -> None:
        self.folder, self.manifest, self.shard_bytes = folder, manifest, shard_bytes

    def write(self, dialogs: Iterable[Dialog]) -> None:
        """Write all the dialogs that remain, and then the manifest."""
        write_manifest(self.folder, UNFINISHED, self.manifest)
        remaining = (list(run) for _, run in groupby(dialogs, _Features))
        for first in remaining:
            self.manifest.shards.append(self._write_shard(chain([first], remaining)))
            write_manifest(self.folder, UNFINISHED, self.manifest)
        write_manifest(self.folder, FINISHED, self.manifest)
        self.folder.remove(UNFINISHED)

    def _write_shard(self, pictures: Iterator[list[Dialog]]) -> Shard:
        """Take the dialogs about one picture after another, until the shard is full."""
        stem, start = f"shard-{len(self.manifest.shards):06d}", self.manifest.dialogs
        tar, turns, names = io.BytesIO(), 0, sorted(self.manifest.features)
        index: list[list[tuple[int, int, int]]] = []
        for dialogs in pictures:
            features = None
            for dialog in dialogs:
                key = f"{start + len(index):09d}"  # not the id: a dot in a key starts an extension
                text = _append(tar, f"{key}.json", encode_text(dialog))
                features = features or [
                    _append(tar, f"{key}.{name}.npy", encode_rows(dialog.features[name]))
                    for name in names
                ]
                index.append([text, *features])
                turns += len(dialog.turns)
            if tar.tell() >= self.shard_bytes:
                break
        tar.write(bytes(2 * tarfile.BLOCKSIZE))  # the end of the archive
        npy = io.BytesIO()
        np.save(npy, np.array(index, INDEX_DTYPE))
        files = self._store(f"{stem}.tar", tar), self._store(f"{stem}.index.npy", npy)
        return Shard(*files, len(index), turns)

    def _store(self, name: str, content: io.BytesIO) -> File:
        data = content.getvalue()
        self.folder.write(name, data)
        return File(name, len(data), hashlib.sha256(data).hexdigest())


class _Features:
    """Equal for dialogs that have the same features, and not none."""

    def __init__(self, dialog: Dialog) -> None:
        self.arrays = dialog.features

    def __eq__(self, other: Any) -> bool:
        pairs = [(rows, other.arrays[name]) for name, rows in self.arrays.items()]
        return bool(pairs) and all(a is b or np.array_equal(a, b) for a, b in pairs)


def _append(tar: io.BytesIO, name: str, data: bytes) -> tuple[int, int, int]:
    """Add a member. Gives its entry in the index."""
    header = tarfile.TarInfo(name)  # with no time or owner, so that equal data give equal bytes
    header.size = len(data)
    tar.write(header.tobuf(tarfile.USTAR_FORMAT))
    offset = tar.tell()
    tar.writelines([data, bytes(-len(data) % tarfile.BLOCKSIZE)])
    return offset, len(data), zlib.crc32(data)
