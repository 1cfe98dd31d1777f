"""COMET's memory graphs, to and from `Album`."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from seesay.album import PLACE_KEYS
from seesay.dialog import Album, Memory


class _Media(Struct):
    media_id: int


class _Person(Struct):
    name: str | None


class _Activity(Struct):
    activity_name: str


class _Location(Struct):
    geo_tag: dict[str, Any] = {}


class _Memory(Struct, omit_defaults=True):
    memory_id: int
    time: str | None = None
    narrations: str | None = None
    media: list[_Media] = []
    participant: list[_Person | None] = []
    activity: list[_Activity] = []
    location: _Location | None = None


class _Event(Struct):
    memories: tuple[int, ...]  # positions, not ids


class _Day(Struct):
    events: list[_Event]


class _Trip(Struct):
    days: list[_Day]


class _Graph(Struct):
    memory_graph_id: str | int
    memories: list[_Memory]
    memory_groups: list[_Trip] = []


def parse_album(value: Any) -> Album:
    graph = msgspec.convert(value, _Graph, strict=False)
    name, memories = str(graph.memory_graph_id), tuple(map(_memory, graph.memories))
    trips = tuple(
        tuple(tuple(event.memories for event in day.events) for day in trip.days)
        for trip in graph.memory_groups
    )
    if not memories:
        raise ValueError(f"graph {name} has no memories")
    for position in (p for trip in trips for day in trip for event in day for p in event):
        if not 0 <= position < len(memories):
            raise ValueError(
                f"graph {name}: an event lists {position}, "
                f"which is no position in its {len(memories)} memories"
            )
    if len({memory.id for memory in memories}) < len(memories):
        raise ValueError(f"graph {name} has a duplicate memory_id")
    return Album(name, memories, trips)


def format_album(album: Album) -> Any:
    memories = [
        _Memory(
            memory.id,
            memory.time or None,
            memory.narration,
            [_Media(int(memory.image))] if memory.image else [],
            [_Person(name) for name in memory.participants],
            [_Activity(name) for name in memory.activities],
            _Location(dict(memory.location)),
        )
        for memory in album.memories
    ]
    trips = [_Trip([_Day([_Event(event) for event in day]) for day in t]) for t in album.trips]
    return msgspec.to_builtins(_Graph(album.id, memories, trips))


def _memory(entry: _Memory) -> Memory:
    geo_tag = entry.location.geo_tag if entry.location else {}
    return Memory(
        id=entry.memory_id,
        image=str(entry.media[0].media_id) if entry.media else None,
        time=_time(entry),
        location={key: str(geo_tag[key]).strip() for key in PLACE_KEYS if geo_tag.get(key)},
        participants=tuple(p.name.strip() for p in entry.participant if p and p.name),
        activities=tuple(activity.activity_name.strip() for activity in entry.activity),
        narration=entry.narrations or "",
    )


def _time(entry: _Memory) -> str:
    try:
        return str(datetime.fromisoformat(entry.time.strip())) if entry.time else ""
    except ValueError as error:
        raise ValueError(
            f"memory {entry.memory_id} has the time {entry.time!r}: write it as 2019-05-22 09:00:00"
        ) from error
