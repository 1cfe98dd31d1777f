"""Runs a model's API calls on an album, by the rules of COMET's simulator.

Where the simulator draws at random, this takes the first, so that a call has one result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from seesay.dialog import Album, Call, Memory, Prompt, Result, Step, Steps, Turn

Slots = Mapping[str, str | tuple[str, ...]]

CALL_TYPES = ("SEARCH", "REFINE_SEARCH", "GET_RELATED", "GET_INFO", "SHARE")
LIST_SLOTS = ("participant", "activity")
PLACE_KEYS = ("place", "city", "state", "country")
MOST_MEMORIES = 4096  # in an album that a model reads
MOST_FOUND = 2
RELATIVE_TIMES = ("right before", "right after", "on the same day")


def after_call(prompt: Prompt, call: Call | None) -> Prompt:
    """The prompt for the reply, once `call` has run on the dialog's album, if it has one."""
    album, earlier = prompt.dialog.album, prompt.dialog.turns[: prompt.round]
    return prompt.following(call, run_call(album, call, earlier) if album and call else None)


def call_then_reply(
    prompt: Prompt,
    options: Sequence[str] = (),
    run: Callable[[Prompt, Call | None], Prompt] = after_call,
) -> Steps:
    """Write a call, run it, then reply or rank. A joint model writes its reply with the call."""
    turn, call = Turn(""), prompt.turn.call
    if not prompt.after_call:
        turn = yield Step(prompt)
        call, prompt = turn.call, run(prompt, turn.call)
    if options or turn.answer is None:
        turn = yield Step(prompt, options)
    result = prompt.turn.result
    shown = result.memories if result else ()
    return replace(turn, answer=turn.answer or "", call=call, result=result, shown=shown)


def run_call(album: Album, call: Call, earlier: Sequence[Turn]) -> Result:
    if call.type == "SHARE":
        return Result("SHARED", call.memories)
    if call.type == "GET_INFO":
        info = {memory.id: _requested(memory, call.request_slots) for memory in _named(album, call)}
        return Result("INFO_FOUND", tuple(info), info)
    found = tuple(memory.id for memory in search(album, call, earlier)[:MOST_FOUND])
    return Result("SEARCH_FOUND" if found else "SEARCH_NOT_FOUND", found)


def search(album: Album, call: Call, earlier: Sequence[Turn]) -> list[Memory]:
    """All that a SEARCH, REFINE_SEARCH or GET_RELATED call could show."""
    if call.type == "GET_RELATED" and call.slots.get("time") in RELATIVE_TIMES:
        return _around(album, call)
    filters = _filters(album, call)
    if call.type == "REFINE_SEARCH":
        searches = [t.call for t in earlier if t.call and t.call.type in ("SEARCH", "GET_RELATED")]
        filters |= _filters(album, searches[-1]) if searches else {}
    seen = {*call.memories, *mentioned(earlier)} if call.type != "SEARCH" else set()
    return [m for m in album.memories if m.id not in seen and _matches(m, filters)]


def mentioned(turns: Sequence[Turn]) -> list[int]:
    """The ids of the memories that `turns` speak of, by their first mention."""
    ids: list[int] = []
    for turn in turns:
        ids += [memory for part in (turn.call, turn.result) if part for memory in part.memories]
        ids += turn.shown
    return list(dict.fromkeys(ids))


def slot_values(memory: Memory) -> dict[str, tuple[str, ...]]:
    """What a search can ask of a memory, for each slot that it has."""
    values = {
        "participant": memory.participants,
        "location": (memory.location.get("place", ""),),
        "activity": memory.activities,
        "time": (memory.time[:4], memory.time[:7]),
    }
    return {name: found for name, found in values.items() if any(found)}


def attributes(memory: Memory) -> list[str]:
    """Not its narration, which would tell the model what the picture shows."""
    place = ", ".join(memory.location.values())
    return list(filter(None, [memory.time[:10], place, *memory.participants, *memory.activities]))


def slot_texts(values: Any) -> list[str]:
    """A slot holds one value, a list of them, or the parts of a place."""
    if isinstance(values, Mapping):
        values = [values[part] for part in PLACE_KEYS if part in values]
    return [str(value) for value in (values if isinstance(values, list | tuple) else [values])]


def describe_call(turn: Turn, album: Album | None) -> Iterator[str]:
    """Lines for a terminal: the turn's call, and what it found."""
    if call := turn.call:
        parts = [f"{name}={', '.join(slot_texts(v))}" for name, v in call.slots.items()]
        parts += [f"{name}?" for name in call.request_slots]
        parts += [f"#{memory}" for memory in call.memories]
        yield f"call   {call.type} {'; '.join(parts)}".rstrip()
    if turn.result and album:
        by_id = {memory.id: memory for memory in album.memories}
        found = [f"#{n} {'; '.join(attributes(by_id[n]))}" for n in turn.result.memories]
        yield from (f"found  {text}" for text in found or ["nothing"])


def _named(album: Album, call: Call) -> list[Memory]:
    by_id = {memory.id: memory for memory in album.memories}
    return [by_id[memory] for memory in call.memories if memory in by_id]


def _requested(memory: Memory, names: Sequence[str]) -> dict[str, object]:
    known = slot_values(memory) | {"time": memory.time, "location": memory.location}
    return {name: known[name] for name in names if known.get(name)}


def _filters(album: Album, call: Call) -> dict[str, str | tuple[str, ...]]:
    filters = {name: value for name, value in call.slots.items() if value not in RELATIVE_TIMES}
    for memory in _named(album, call)[:1] if call.type == "GET_RELATED" else ():
        values = slot_values(memory)
        shared = (
            call.request_slots or [name for name in ("activity", *values) if name in values][:1]
        )
        filters = {name: values[name] for name in shared if name in values} | filters
    return filters


def _matches(memory: Memory, filters: Slots) -> bool:
    values = slot_values(memory)
    return all(_folded(wanted) <= _folded(values.get(name, ())) for name, wanted in filters.items())


def _folded(values: str | tuple[str, ...]) -> set[str]:
    return {value.casefold() for value in ([values] if isinstance(values, str) else values)}


def _around(album: Album, call: Call) -> list[Memory]:
    """The other memories of the event that the call's first memory belongs to."""
    for event in (event for trip in album.trips for day in trip for event in day):
        memories = [album.memories[position] for position in event]
        for at, memory in enumerate(memories):
            if memory.id in call.memories[:1]:
                before, after = memories[:at], memories[at + 1 :]
                sides = before, after, before + after
                return sides[RELATIVE_TIMES.index(str(call.slots["time"]))]
    return []
