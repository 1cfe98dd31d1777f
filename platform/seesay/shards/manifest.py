"""What a shard set says of itself. Every later release must open what this writes."""

import hashlib
from typing import Any

import msgspec

from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.shards.store import Store

FORMAT = 2  # raised only when an older reader would misread: unknown keys are ignored
FINISHED = "manifest.json"
UNFINISHED = "unfinished.json"  # the manifest so far, while shards are being written


class File(msgspec.Struct, frozen=True):
    name: str
    size: int
    sha256: str


class Shard(msgspec.Struct, frozen=True):
    tar: File
    index: File
    dialogs: int
    turns: int


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    task: str
    settings: dict[str, Any] = {}  # of the source, without its paths
    inputs: str = ""  # a digest of the source's files
    pictures: str = ""  # a digest of the pictures' content, where features were made from files
    skipped: int = 0  # faulty records, left out at the user's wish
    features: dict[str, FeatureSpec] = {}
    shards: list[Shard] = []

    @property
    def dialogs(self) -> int:
        return sum(shard.dialogs for shard in self.shards)

    @property
    def turns(self) -> int:
        return sum(shard.turns for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """A digest of the content, wherever it lies and whatever files it came from."""
        return hashlib.sha256("".join(s.tar.sha256 for s in self.shards).encode()).hexdigest()


class _Version(msgspec.Struct):
    format: int


def read_manifest(store: Store, name: str = FINISHED) -> Manifest | None:
    data = store.read(name)
    if data is None:
        return None
    try:
        version = msgspec.json.decode(data, type=_Version).format
        if version > FORMAT:
            raise SeesayError(
                f"{store.url} has shard format {version}, and this seesay reads up to {FORMAT}: "
                "upgrade seesay"
            )
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise SeesayError(f"{store.url}/{name} is not a shard manifest: {error}") from error


def write_manifest(store: Store, name: str, manifest: Manifest) -> None:
    store.write(name, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
