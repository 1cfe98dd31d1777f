"""COMET's memory graphs and dialogs, to and from `Album` and `Dialog`."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct, field

from seesay.dialog import Album, Call, Dialog, Memory, Result, Turn
from seesay.tasks.comet.album import CALL_TYPES, PLACE_KEYS, mentioned

CALL_PREFIX, STATUS_PREFIX, INFO_PREFIX = "API_CALL_TYPE.", "API_STATUS.", "[Memory ID: "
NO_CALL = "None"  # the assistant asks which photo is meant

Nothing = tuple[()]  # the files write an empty object as [] too
SlotValues = dict[str, str | int | list[str | None]] | Nothing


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


class _UserAttributes(Struct):
    slot_values: SlotValues = {}
    request_slots: list[str] | dict[str, None] = []
    memories: tuple[int, ...] = ()


class _UserFrame(Struct):
    act_attributes: _UserAttributes = field(default_factory=_UserAttributes)


class _SystemAttributes(Struct):
    memories: tuple[int, ...] = ()


class _SystemFrame(Struct):
    act_attributes: _SystemAttributes = field(default_factory=_SystemAttributes)


class _Call(Struct):
    call_type: str | None  # its `parameters` hold filters that the user never said


class _Results(Struct):
    retrieved_memories: tuple[int, ...] = ()
    retrieved_info: dict[str, dict[str, Any]] | Nothing = ()


class _Result(Struct):
    status: str | None = None
    results: _Results = field(default_factory=_Results)


class _Turn(Struct):
    turn_idx: int
    transcript: str
    transcript_annotated: list[_UserFrame]
    system_transcript: str | None
    system_transcript_annotated: list[_SystemFrame]
    api_call: _Call
    api_result: _Result
    kind: str | None = None  # only generated dialogs have one


class _Dialog(Struct):
    dialogue_idx: int
    memory_graph_id: str | int
    dialogue: list[_Turn]
    mentioned_memory_ids: list[int] = []


def parse_dialog(value: Any, albums: Mapping[str, Album] | None) -> Dialog:
    record = msgspec.convert(value, _Dialog, strict=False)
    name, graph = str(record.dialogue_idx), str(record.memory_graph_id)
    turns = tuple(map(_turn, record.dialogue))
    if albums is None:
        return Dialog(name, turns)
    if graph not in albums:
        raise ValueError(f"dialogue_idx {name}: no sound graph has memory_graph_id {graph!r}")
    if unknown := set(mentioned(turns)) - {memory.id for memory in albums[graph].memories}:
        raise ValueError(f"dialogue_idx {name}: graph {graph} has no memory {min(unknown)}")
    return Dialog(name, turns, album=albums[graph])


def format_dialog(dialog: Dialog) -> Any:
    assert dialog.album
    turns = [_format_turn(number, turn) for number, turn in enumerate(dialog.turns)]
    record = _Dialog(int(dialog.id), dialog.album.id, turns, sorted(mentioned(dialog.turns)))
    return msgspec.to_builtins(record)


def tidy_slots(values: SlotValues) -> dict[str, str | tuple[str, ...]]:
    return {
        name: tuple(item for item in value if item) if isinstance(value, list) else str(value)
        for name, value in dict(values).items()
    }


def _turn(entry: _Turn) -> Turn:
    call_type = (entry.api_call.call_type or NO_CALL).removeprefix(CALL_PREFIX)
    call = result = None
    if call_type != NO_CALL:
        if call_type not in CALL_TYPES:
            raise ValueError(f"turn_idx {entry.turn_idx}: unknown call_type {call_type!r}")
        if not entry.transcript_annotated:
            raise ValueError(f"turn_idx {entry.turn_idx}: the call has no user frame")
        call = _call(call_type, entry.transcript_annotated[0].act_attributes)
        result = _result(entry.api_result)
    frames = entry.system_transcript_annotated
    return Turn(
        entry.transcript.strip(),
        entry.system_transcript and entry.system_transcript.strip(),
        kind=entry.kind or call_type.lower(),
        call=call,
        result=result,
        shown=frames[0].act_attributes.memories if frames else (),
    )


def _call(call_type: str, said: _UserAttributes) -> Call:
    return Call(call_type, tidy_slots(said.slot_values), tuple(said.request_slots), said.memories)


def _result(entry: _Result) -> Result:
    found = entry.results
    info = {
        int(key.removeprefix(INFO_PREFIX).rstrip("]")): slots
        for key, slots in dict(found.retrieved_info).items()
    }
    return Result((entry.status or "").removeprefix(STATUS_PREFIX), found.retrieved_memories, info)


def _format_turn(number: int, turn: Turn) -> _Turn:
    call, result = turn.call, turn.result
    assert call and result
    slots = msgspec.to_builtins(call.slots)
    info = {f"{INFO_PREFIX}{memory}]": dict(values) for memory, values in result.info.items()}
    return _Turn(
        number,
        turn.question,
        [_UserFrame(_UserAttributes(slots, list(call.request_slots), call.memories))],
        turn.answer,
        [_SystemFrame(_SystemAttributes(turn.shown))],
        _Call(CALL_PREFIX + call.type),
        _Result(STATUS_PREFIX + result.status, _Results(result.memories, info or ())),
        turn.kind,
    )
