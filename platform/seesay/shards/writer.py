"""Writes a shard set so that a killed run leaves whole shards, and no manifest."""

import hashlib
import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from seesay.dialog import Dialog
from seesay.shards.manifest import FINISHED, UNFINISHED, File, Manifest, Shard, write_manifest
from seesay.shards.sample import INDEX_DTYPE, encode_rows, encode_text
from seesay.shards.store import Store

SHARD_BYTES = 256 * 2**20


class ShardWriter:
    """Adds shards to `manifest`, which is new or was left unfinished by an earlier run."""

    def __init__(self, store: Store, manifest: Manifest, shard_bytes: int = SHARD_BYTES) -> None:
        self.store, self.manifest, self.shard_bytes = store, manifest, shard_bytes

    def write(self, dialogs: Iterable[Dialog]) -> None:
        """Write all the dialogs that remain, and then the manifest."""
        write_manifest(self.store, UNFINISHED, self.manifest)
        remaining = iter(dialogs)
        for first in remaining:
            self.manifest.shards.append(self._write_shard(chain([first], remaining)))
            write_manifest(self.store, UNFINISHED, self.manifest)
        write_manifest(self.store, FINISHED, self.manifest)
        self.store.remove(UNFINISHED)

    def _write_shard(self, dialogs: Iterator[Dialog]) -> Shard:
        """Take dialogs until the shard is full."""
        stem = f"shard-{len(self.manifest.shards):06d}"
        tar, turns = io.BytesIO(), 0
        index: list[list[tuple[int, int, int]]] = []
        for number, dialog in enumerate(dialogs, self.manifest.dialogs):
            index.append([_append(tar, *member) for member in self._members(number, dialog)])
            turns += len(dialog.turns)
            if tar.tell() >= self.shard_bytes:
                break
        tar.write(bytes(2 * tarfile.BLOCKSIZE))  # the end of the archive
        npy = io.BytesIO()
        np.save(npy, np.array(index, INDEX_DTYPE))
        files = self._store(f"{stem}.tar", tar), self._store(f"{stem}.index.npy", npy)
        return Shard(*files, len(index), turns)

    def _members(self, number: int, dialog: Dialog) -> Iterator[tuple[str, bytes]]:
        # The key is a number, not the id: WebDataset takes a dot in a key for an extension.
        yield f"{number:09d}.json", encode_text(dialog)
        for name in sorted(self.manifest.features):
            yield f"{number:09d}.{name}.npy", encode_rows(dialog.features[name])

    def _store(self, name: str, content: io.BytesIO) -> File:
        data = content.getvalue()
        self.store.write(name, data)
        return File(name, len(data), hashlib.sha256(data).hexdigest())


def _append(tar: io.BytesIO, name: str, data: bytes) -> tuple[int, int, int]:
    """Add a member. Gives its entry in the index."""
    header = tarfile.TarInfo(name)  # with no time or owner, so that equal data give equal bytes
    header.size = len(data)
    tar.write(header.tobuf(tarfile.USTAR_FORMAT))
    offset = tar.tell()
    tar.writelines([data, bytes(-len(data) % tarfile.BLOCKSIZE)])
    return offset, len(data), zlib.crc32(data)
