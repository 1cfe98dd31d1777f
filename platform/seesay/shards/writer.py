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
        digest, size, turns = hashlib.sha256(), 0, 0
        index: list[list[tuple[int, int, int]]] = []
        with self.store.create(f"{stem}.tar") as tar:

            def append(data: bytes) -> None:
                nonlocal size
                tar.write(data)
                digest.update(data)
                size += len(data)

            for number, dialog in enumerate(dialogs, self.manifest.dialogs):
                index.append([])
                for name, data in self._members(number, dialog):
                    index[-1].append((size + tarfile.BLOCKSIZE, len(data), zlib.crc32(data)))
                    append(_tar_entry(name, data))
                turns += len(dialog.turns)
                if size >= self.shard_bytes:
                    break
            append(bytes(2 * tarfile.BLOCKSIZE))  # the end of the archive
        written = File(f"{stem}.tar", size, digest.hexdigest())
        return Shard(written, self._write_index(f"{stem}.index.npy", index), len(index), turns)

    def _members(self, number: int, dialog: Dialog) -> Iterator[tuple[str, bytes]]:
        # The key is a number, not the id: WebDataset takes a dot in a key for an extension.
        yield f"{number:09d}.json", encode_text(dialog)
        for name in sorted(self.manifest.features):
            yield f"{number:09d}.{name}.npy", encode_rows(dialog.features[name])

    def _write_index(self, name: str, index: list[list[tuple[int, int, int]]]) -> File:
        buffer = io.BytesIO()
        np.save(buffer, np.array(index, INDEX_DTYPE))
        data = buffer.getvalue()
        self.store.write(name, data)
        return File(name, len(data), hashlib.sha256(data).hexdigest())


def _tar_entry(name: str, data: bytes) -> bytes:
    header = tarfile.TarInfo(name)  # with no time or owner, so that equal data give equal bytes
    header.size = len(data)
    return b"".join(
        [header.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    )
