"""The format of a shard set, which every later release must open: its manifest and its samples.

A dialog is one WebDataset sample: its JSON, then an .npy for each feature. The dialogs about one
picture follow each other, and only the first has the features.
"""

import hashlib
import io
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from seesay.dialog import Dialog, FeatureSpec, Turn
from seesay.errors import SeesayError
from seesay.storage import Folder

FORMAT = 2  # raised only when an older reader would misread: unknown keys are ignored
FINISHED = "manifest.json"
UNFINISHED = "unfinished.json"  # the manifest so far, while shards are being written

FEATURE_DTYPE = np.dtype("<f2")
# Beside each tar lies an array [dialogs, members] of these, so that any member can be read alone.
INDEX_DTYPE = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4")])

_RARE_FIELDS = ("system", "answers", "new_images", "confidence")  # left out where they are empty

decode_text = msgspec.json.Decoder(Dialog).decode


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


def read_manifest(folder: Folder, name: str = FINISHED) -> Manifest | None:
    data = folder.read(name)
    if data is None:
        return None
    try:
        version = msgspec.json.decode(data, type=_Version).format
        if version > FORMAT:
            raise SeesayError(
                f"{folder.url} has shard format {version}, and this seesay reads up to {FORMAT}: "
                "upgrade seesay"
            )
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise SeesayError(f"{folder.url}/{name} is not a shard manifest: {error}") from error


def write_manifest(folder: Folder, name: str, manifest: Manifest) -> None:
    folder.write(name, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def encode_text(dialog: Dialog) -> bytes:
    return msgspec.json.encode(_stored(dialog) | {"turns": list(map(_stored, dialog.turns))})


def _stored(record: Dialog | Turn) -> dict[str, Any]:
    values = ((name, getattr(record, name)) for name in record.__slots__ if name != "features")
    return {name: value for name, value in values if value or name not in _RARE_FIELDS}


def encode_rows(rows: np.ndarray) -> bytes:
    return _npy_header(rows.shape) + rows.astype(FEATURE_DTYPE, copy=False).tobytes()


def decode_rows(npy: memoryview, width: int) -> np.ndarray:
    # The manifest gives type and width, which spares `np.load` its slow parsing of the header.
    header_bytes = 10 + int.from_bytes(npy[8:10], "little")
    return np.frombuffer(npy, FEATURE_DTYPE, offset=header_bytes).reshape(-1, width).copy()


@lru_cache
def _npy_header(shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    layout = {"descr": FEATURE_DTYPE.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, layout)
    return header.getvalue()
