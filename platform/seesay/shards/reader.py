"""Reads any dialogs of a shard set, and only their bytes."""

import hashlib
import io
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import count

import numpy as np

from seesay.dialog import Dialog, FeatureSpec
from seesay.errors import SeesayError
from seesay.shards.format import (
    FINISHED,
    UNFINISHED,
    File,
    Shard,
    decode_rows,
    decode_text,
    read_manifest,
)
from seesay.shards.order import Order, batches_per_epoch, shuffled
from seesay.storage import Folder, Span

SCAN_DIALOGS = 128  # read at once when going through the set in stored order
GAP_BYTES = 1024  # at most a tar header and padding lie between neighbouring members
SPLITS = ("train", "val", "test")


class ShardSet:
    """A finished shard set. With `features`, dialogs come with only those."""

    def __init__(
        self, url: str | os.PathLike[str], features: Collection[str] | None = None
    ) -> None:
        self.folder = Folder(url)
        manifest = read_manifest(self.folder)
        if manifest is None:
            raise SeesayError(self._why_no_manifest())
        self.manifest = manifest
        self.url, self.task, self.fingerprint = self.folder.url, manifest.task, manifest.fingerprint
        stored = manifest.features
        if absent := sorted(set(features or ()) - set(stored)):
            raise SeesayError(
                f"{self.url} has no {' or '.join(absent)} features (it has "
                f"{', '.join(stored) or 'text only'}): prepare it with them"
            )
        self._features = {n: s for n, s in stored.items() if features is None or n in features}
        self._starts = np.cumsum([0] + [shard.dialogs for shard in manifest.shards])
        self._orders: dict[tuple[int, int], Order] = {}

    @property
    def features(self) -> Mapping[str, FeatureSpec]:
        return self._features

    @cached_property
    def pictures(self) -> np.ndarray:
        """For each dialog, the first of those that share its stored features."""
        if not self.manifest.features:
            return np.arange(len(self))
        offsets = (index["offset"][:, 1] for index in self._indexes)
        runs = zip(self._starts, offsets, strict=False)
        return np.concatenate([start + each.searchsorted(each) for start, each in runs])

    def feature_checksums(self, name: str) -> np.ndarray:
        """For each dialog."""
        column = 1 + sorted(self.manifest.features).index(name)
        return np.concatenate([index["crc32"][:, column] for index in self._indexes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __iter__(self) -> Iterator[Dialog]:
        return self._scan(self._features)

    def texts(self) -> Iterator[Dialog]:
        """Every dialog, without its features."""
        return self._scan({})

    def sample(self, count: int) -> list[Dialog]:
        """Up to `count` dialogs from all over the set, the same ones every time."""
        return self.read(np.sort(shuffled(len(self), seed=0, epoch=0)[:count]))

    def read(self, indices: Iterable[int]) -> list[Dialog]:
        return self._read(indices, self._features)

    def batches_per_epoch(self, batch_size: int) -> int:
        return batches_per_epoch(len(self), batch_size)

    def order(
        self,
        batch_size: int,
        seed: int,
        among: np.ndarray | slice = slice(None),
        bundle: int | None = None,
    ) -> Order:
        """Of all dialogs, or of some, to whose positions it then refers."""
        return Order(
            self.pictures[among], self.manifest.turns / len(self), batch_size, seed, bundle
        )

    def batch(
        self, number: int, batch_size: int, seed: int, rank: int = 0, ranks: int = 1
    ) -> list[Dialog]:
        """This rank's slice of global batch `number`, from 0. It may be empty."""
        if (key := (batch_size, seed)) not in self._orders:
            self._orders = {key: self.order(*key)}
        return self.read(self._orders[key].slices(number, ranks)[rank])

    def batches(
        self, batch_size: int, seed: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Iterator[list[Dialog]]:
        """This rank's slice of every global batch from `start` on, without end."""
        return (self.batch(number, batch_size, seed, rank, ranks) for number in count(start))

    def _scan(self, features: Mapping[str, FeatureSpec]) -> Iterator[Dialog]:
        for start in range(0, len(self), SCAN_DIALOGS):
            yield from self._read(range(start, min(start + SCAN_DIALOGS, len(self))), features)

    def _read(self, indices: Iterable[int], features: Mapping[str, FeatureSpec]) -> list[Dialog]:
        """Dialogs about one picture get the same arrays, which models then compute on once."""
        stored = sorted(self.manifest.features)
        names = [name for name in stored if name in features]
        located = self._locate(list(indices), [0, *(1 + stored.index(name) for name in names)])
        members = self._members({span: crc32 for row in located for span, crc32 in row})

        @cache
        def rows(name: str, span: Span) -> np.ndarray:
            return decode_rows(members[span], features[name].width)

        return [
            replace(
                decode_text(members[text]),
                features={n: rows(n, span) for n, (span, _) in zip(names, rest, strict=True)},
            )
            for (text, _), *rest in located
        ]

    def _locate(self, indices: list[int], columns: list[int]) -> list[list[tuple[Span, int]]]:
        """Where some members of each dialog lie, and their checksums."""
        if indices and not 0 <= min(indices) <= max(indices) < len(self):
            raise IndexError(f"{self.url} holds dialogs 0 to {len(self) - 1}")
        located, shards = [], self._starts.searchsorted(indices, "right") - 1
        for index, shard in zip(indices, shards, strict=True):
            name = self.manifest.shards[shard].tar.name
            entries = self._indexes[shard][index - self._starts[shard]].tolist()
            wanted = (entries[column] for column in columns)
            located.append([(Span(name, at, at + size), crc32) for at, size, crc32 in wanted])
        return located

    def _members(self, checksums: Mapping[Span, int]) -> dict[Span, memoryview]:
        members = dict(zip(checksums, _read_joined(self.folder, list(checksums)), strict=True))
        for span, member in members.items():
            if zlib.crc32(member) != checksums[span]:
                raise self.damaged(span.name, f"is damaged at byte {span.start}")
        return members

    @cached_property
    def _indexes(self) -> list[np.ndarray]:
        return [self._index(shard) for shard in self.manifest.shards]

    def _index(self, shard: Shard) -> np.ndarray:
        self.check_size(shard.tar)  # so that a run stops at its first batch, not hours later
        data = self.folder.read(shard.index.name)
        if data is None or hashlib.sha256(data).hexdigest() != shard.index.sha256:
            raise self.damaged(shard.index.name, "is missing or damaged")
        return np.load(io.BytesIO(data))

    def check_size(self, file: File) -> None:
        size = self.folder.size(file.name)
        if size is None:
            raise self.damaged(file.name, "is missing")
        if size != file.size:
            fault = "is truncated" if size < file.size else "is too long"
            raise self.damaged(file.name, f"{fault} ({size} bytes, not {file.size})")

    def damaged(self, name: str, fault: str) -> SeesayError:
        return SeesayError(f"{self.url}/{name} {fault}: copy or prepare the shards again")

    def _why_no_manifest(self) -> str:
        url = self.folder.url
        if self.folder.size(UNFINISHED) is not None:
            return f"{url} is unfinished: run the same `seesay prepare` again to finish it"
        if inner := [name for name in SPLITS if self.folder.size(f"{name}/{FINISHED}")]:
            return f"{url} holds several shard sets: name one of {url}/{{{','.join(inner)}}}"
        return f"{url} holds no shards (no {FINISHED}): make them with `seesay prepare`"


def _read_joined(folder: Folder, spans: Sequence[Span]) -> list[memoryview]:
    """Read `spans`, with one request for each run of neighbours."""
    runs: list[Span] = []
    run_of = []
    for span in spans:
        if runs and runs[-1].name == span.name and 0 <= span.start - runs[-1].stop <= GAP_BYTES:
            runs[-1] = Span(span.name, runs[-1].start, span.stop)
        else:
            runs.append(span)
        run_of.append(len(runs) - 1)
    data = [memoryview(part) for part in folder.read_spans(runs)] if runs else []
    return [
        data[run][span.start - runs[run].start : span.stop - runs[run].start]
        for span, run in zip(spans, run_of, strict=True)
    ]
