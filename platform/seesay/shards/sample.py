"""One dialog as the members of one WebDataset sample: its JSON, then an .npy for each feature.

The dialogs about one picture follow each other, and only the first has the features.
"""

import io
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from seesay.dialog import Dialog, Turn

FEATURE_DTYPE = np.dtype("<f2")
# Beside each tar lies an array [dialogs, members] of these, so that any member can be read alone.
INDEX_DTYPE = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4")])

_RARE_FIELDS = ("system", "answers", "confidence")  # left out where they are empty

decode_text = msgspec.json.Decoder(Dialog).decode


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
