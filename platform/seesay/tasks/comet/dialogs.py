"""COMET's dialogs, to and from `Dialog`."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from seesay.album import CALL_TYPES, mentioned
from seesay.dialog import Album, Call, Dialog, Result, Turn

CALL_PREFIX, STATUS_PREFIX, INFO_PREFIX = "API_CALL_TYPE.", "API_STATUS.", "[Memory ID: "
NO_CALL = "None"  # the assistant asks which photo is meant

Nothing = tuple[()]  # the files write an empty object as [] too
SlotValues = dict[str, str | int | list[str | None]] | Nothing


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
