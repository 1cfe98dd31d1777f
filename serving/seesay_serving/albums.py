"""The parts of a request that are about an album: its graph, its photos and earlier calls."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, Literal

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from seesay.dialog import Album, Call
from seesay.errors import SeesayError
from seesay.tasks.comet.formats import parse_album
from seesay_serving.limits import MAX_GRAPH_CHARACTERS, MAX_GRAPH_PARTS, MAX_MEMORIES, Items


class AlbumCall(BaseModel, extra="forbid", from_attributes=True):
    """What a question asks of an album."""

    type: Literal["SEARCH", "REFINE_SEARCH", "GET_RELATED", "GET_INFO", "SHARE"]
    slots: dict[str, str | Items[str]] = {}
    request_slots: Items[str] = []
    memories: Items[int] = []

    def call(self) -> Call:
        slots = {name: v if isinstance(v, str) else tuple(v) for name, v in self.slots.items()}
        return Call(self.type, slots, tuple(self.request_slots), tuple(self.memories))


def photos_in_order(album: Album, photos: Mapping[str, str]) -> dict[str, str]:
    ids = [str(memory.id) for memory in album.memories]
    if missing := [memory for memory in ids if memory not in photos]:
        raise SeesayError(f"photos lacks {len(missing)} memories, first memory_id {missing[0]}")
    return {memory: photos[memory] for memory in ids}


def read_graph(graph: dict[str, Any]) -> Album:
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
