"""Unpacks the picture, features or album that a request carries."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.vision.processor import VisualInput
from seesay_serving.albums import photos_in_order, read_graph
from seesay_serving.schemas import Question


def read_visual(request: Question, specs: Mapping[str, FeatureSpec]) -> VisualInput:
    features = None
    if request.features is not None:
        given = ((name, rows) for name, rows in request.features.items() if name in specs)
        features = {name: _rows(name, rows, specs[name].width) for name, rows in given}
    if request.graph is None:
        if request.photos is not None:
            raise SeesayError("photos belong to a graph, and there is none")
        images = [request.image] if isinstance(request.image, str) else request.image or []
        return VisualInput(tuple(_decode("image", text) for text in images), features)
    if request.image is not None:
        raise SeesayError("give an image or a graph, not both: a graph's pictures go in photos")
    album = read_graph(request.graph)
    photos = photos_in_order(album, request.photos) if request.photos else {}
    pictures = tuple(_decode(f"photos.{memory}", text) for memory, text in photos.items())
    return VisualInput(pictures, features, album)


def _decode(field: str, text: str) -> bytes:
    prefix = re.match(r"\s{0,200}data:[^,]{0,200};base64,", text, re.IGNORECASE)
    try:
        encoded = text[prefix.end() if prefix else 0 :].encode().translate(None, b" \t\r\n")
        return base64.b64decode(encoded, validate=True)
    except ValueError as error:
        raise SeesayError(
            f"{field} must be base64 or a data URL: the server opens no path and fetches no URL"
        ) from error


def _rows(name: str, rows: str | list[list[float]], width: int) -> Any:
    if not isinstance(rows, str):
        return rows
    data = _decode(f"features.{name}", rows)
    if len(data) % (4 * width):
        raise SeesayError(f"features.{name}: {len(data)} bytes are not rows of {width} float32")
    return np.frombuffer(data, "<f4").reshape(-1, width)
