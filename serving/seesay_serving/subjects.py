"""Unpacks the picture, features or album that a request carries."""

import base64
import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException

from seesay.assistant.subject import Subject
from seesay.dialog import Album, FeatureSpec
from seesay.errors import SeesayError
from seesay.tasks.comet.graphs import parse_album
from seesay_serving.limits import MAX_GRAPH_CHARACTERS, MAX_GRAPH_PARTS, MAX_MEMORIES
from seesay_serving.schemas import Question


def read_subject(request: Question, specs: Mapping[str, FeatureSpec]) -> Subject:
    features = None
    if request.features is not None:
        given = ((name, rows) for name, rows in request.features.items() if name in specs)
        features = {name: _rows(name, rows, specs[name].width) for name, rows in given}
    if request.graph is None:
        if request.photos is not None:
            raise SeesayError("photos belong to a graph, and there is none")
        pictures = () if request.image is None else (_decode("image", request.image),)
        return Subject(pictures, features)
    if request.image is not None:
        raise SeesayError("give an image or a graph, not both: a graph's pictures go in photos")
    album = _album(request.graph)
    return Subject(_photos(album, request.photos) if request.photos else (), features, album)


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


def _photos(album: Album, photos: Mapping[str, str]) -> tuple[bytes, ...]:
    ids = [str(memory.id) for memory in album.memories]
    if missing := [memory for memory in ids if memory not in photos]:
        raise SeesayError(f"photos lacks {len(missing)} memories, first memory_id {missing[0]}")
    return tuple(_decode(f"photos.{memory}", photos[memory]) for memory in ids)


def _album(graph: dict[str, Any]) -> Album:
    try:
        album = parse_album(graph)
        texts = [
            text.encode()  # half a surrogate pair is valid JSON, but not text
            for m in album.memories
            for text in (m.time, m.narration, *m.location.values(), *m.participants, *m.activities)
            if text
        ]
    except ValueError as error:
        raise HTTPException(422, f"graph: {error}") from error
    days = list(chain(*album.trips))
    events = list(chain(*days))
    parts = sum(map(len, (album.memories, texts, album.trips, days, events, *events)))
    for count, most, unit in (
        (len(album.memories), MAX_MEMORIES, "memories"),
        (parts, MAX_GRAPH_PARTS, "memories, attributes, groups and members of groups"),
        (sum(len(text.decode()) for text in texts), MAX_GRAPH_CHARACTERS, "characters of text"),
    ):
        if count > most:
            raise HTTPException(422, f"graph: it has {count} {unit}, and may have at most {most}")
    return album
