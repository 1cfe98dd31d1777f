"""Features that users already own: VisDial's HDF5 files, and bottom-up attention's TSV."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import h5py
import numpy as np

from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.files import refuse_lfs_pointer


class FeatureFile(ABC):
    """Rows by image id. A picture's id is its name, or the number that ends its name."""

    width: int
    grid: tuple[int, int] | None = None

    def __init__(self, path: Path, ids: Iterable[tuple[str, int]]) -> None:
        self.path = path
        self._positions: dict[str, list[int]] = {}
        for image_id, position in ids:
            self._positions.setdefault(_plain(image_id), []).append(position)

    @property
    def spec(self) -> FeatureSpec:
        # No file name: the train and val files of one extractor must match each other.
        return FeatureSpec(self.width, self.grid, {"name": "imported"})

    def rows(self, picture: str) -> np.ndarray:
        positions = self._find(picture)
        try:
            rows, *repeats = map(self._read, positions)
            if not all(np.array_equal(rows, repeat) for repeat in repeats):
                raise ValueError("its id is there twice, with different features")
            if not (np.abs(rows) <= np.finfo(np.float16).max).all():
                raise ValueError("a value is not finite in 16 bits")
        except (ValueError, OSError) as error:
            raise SeesayError(f"{self.path}, image {picture}: {error}") from error
        return rows.astype(np.float16)

    def boxes(self, picture: str) -> np.ndarray | None:
        """Where the file says that the rows lie, in the form of `Extractor.boxes`."""
        return None

    def _find(self, picture: str) -> list[int]:
        stem = PurePosixPath(picture).stem
        ids = (picture, stem, *re.findall(r"(?<=_)\d{12}$", stem))
        positions = next(filter(None, (self._positions.get(_plain(i)) for i in ids)), None)
        if positions is None:
            raise SeesayError(f"{self.path} has no features for image {picture}")
        return positions

    @abstractmethod
    def _read(self, position: int) -> np.ndarray:
        """[rows, width]"""


class Hdf5File(FeatureFile):
    def __init__(self, path: Path) -> None:
        file = h5py.File(path, "r")
        ids = file.get("image_id", file.get("image_ids"))
        if ids is None or "features" not in file:
            raise ValueError(f"it needs image_id and features, but has {', '.join(file)}")
        self._features = file["features"]
        count, *shape = self._features.shape
        if len(ids) != count or not 1 <= len(shape) <= 3:
            raise ValueError(f"it has {len(ids)} ids for features of shape {(count, *shape)}")
        self._channels_first = len(shape) == 3 and shape[1] == shape[2] != shape[0]
        if self._channels_first:
            shape = [*shape[1:], shape[0]]
        self.width = shape[-1]
        self.grid = (shape[0], shape[1]) if len(shape) == 3 else None
        names = [i.decode() if isinstance(i, bytes) else str(int(i)) for i in ids[:].ravel()]
        super().__init__(path, zip(names, range(count), strict=True))

    def _read(self, position: int) -> np.ndarray:
        rows = self._features[position]
        return (np.moveaxis(rows, 0, -1) if self._channels_first else rows).reshape(-1, self.width)


class TsvFile(FeatureFile):
    COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")

    def __init__(self, path: Path) -> None:
        ids, offset = [], 0
        with path.open("rb") as file:
            for line in file:
                image_id = line[:256].partition(b"\t")[0].decode("utf-8-sig").strip()
                if image_id and image_id != self.COLUMNS[0]:
                    ids.append((image_id, offset))
                offset += len(line)
        if not ids:
            raise ValueError("it is empty")
        super().__init__(path, ids)
        self.width = self._parse(ids[0][1]).shape[1]

    def boxes(self, picture: str) -> np.ndarray:
        try:
            _, width, height, count, corners, _ = self._cells(self._find(picture)[0])
            pixels = np.frombuffer(base64.b64decode(corners), "<f4").reshape(int(count), 4)
            if not (float(width) > 0 and float(height) > 0 and np.isfinite(pixels).all()):
                raise ValueError("a size is not above 0, or a corner is not finite")
        except ValueError as error:
            raise SeesayError(f"{self.path}, the boxes of image {picture}: {error}") from error
        return (pixels / (2 * [float(width), float(height)])).clip(0, 1)

    def _read(self, position: int) -> np.ndarray:
        rows = self._parse(position)
        if rows.shape[1] != self.width:
            raise ValueError(f"its features are {rows.shape[1]} wide, not {self.width}")
        return rows

    def _cells(self, offset: int) -> list[bytes]:
        with self.path.open("rb") as file:
            file.seek(offset)
            cells = file.readline().strip().split(b"\t")
        if len(cells) != len(self.COLUMNS):
            raise ValueError(f"a line has {len(cells)} columns, not {', '.join(self.COLUMNS)}")
        return cells

    def _parse(self, offset: int) -> np.ndarray:
        cells = self._cells(offset)
        boxes, data = int(cells[3]), base64.b64decode(cells[5], validate=True)
        if boxes < 1 or not data or len(data) % (4 * boxes):
            raise ValueError(f"{len(data)} bytes of features do not fill {boxes} boxes")
        return np.frombuffer(data, "<f4").reshape(boxes, -1)


FILE_TYPES: dict[str, type[Hdf5File | TsvFile]] = {
    ".h5": Hdf5File,
    ".hdf5": Hdf5File,
    ".tsv": TsvFile,
}


def is_feature_file(source: str) -> bool:
    return Path(source).suffix.lower() in FILE_TYPES


def open_feature_file(path: Path) -> FeatureFile:
    if not is_feature_file(path.name):
        raise SeesayError(f"{path} is no file of features, which ends in {', '.join(FILE_TYPES)}")
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        return FILE_TYPES[path.suffix.lower()](path)
    except (OSError, ValueError) as error:
        raise SeesayError(f"{path} cannot be read as features: {error}") from error


def _plain(image_id: str) -> str:
    return image_id.lstrip("0") or "0" if image_id.isdecimal() else image_id
