"""Scores COMET's two prediction files: the API calls ("dst") and the replies."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError
from seesay.scoring.bleu import reply_metrics
from seesay.scoring.calls import Items, call_items, call_metrics
from seesay.scoring.predictions import Layout, pair_with_turns, true_dialogs
from seesay.tasks.comet import Comet
from seesay.tasks.comet.dialogs import CALL_PREFIX, SlotValues, tidy_slots
from seesay.tasks.records import read_json

Records = list[dict[str, Any]]


class _CallFile(Struct):
    dialogue_data: Records


class _Frame(Struct):
    act: str
    slots: SlotValues
    memories: list[str | int]
    request_slots: list[str] = []


class _CallEntry(Struct):
    transcript_annotated: list[_Frame] | None = None  # empty where the output did not parse


class _ReplyEntry(Struct):
    response: str | None


def score_comet(dialogs: Path, dst: Path, responses: Path | None = None) -> dict[str, float]:
    truth = true_dialogs(Comet(dialogs=str(dialogs), text_only=True))
    return _score_calls(truth, dst) | (_score_replies(truth, responses) if responses else {})


def _score_calls(truth: list[Dialog], path: Path) -> dict[str, float]:
    records = read_json(path, _CallFile, "a file of predicted COMET calls").dialogue_data
    layout = Layout("dialogue_idx", "turn_idx", 0, lambda turn: bool(turn.call), _parse_call)
    paired = pair_with_turns(truth, path, _entries(path, records, "dialogue", layout), layout)
    return call_metrics([(_true_items(turn), given or Items()) for _, turn, given in paired])


def _score_replies(truth: list[Dialog], path: Path) -> dict[str, float]:
    records = read_json(path, Records, "a file of predicted COMET replies")
    layout = Layout("dialog_id", "turn_id", 0, lambda t: bool(t.call and t.answer), _parse_reply)
    paired = pair_with_turns(truth, path, _entries(path, records, "predictions", layout), layout)
    return reply_metrics(
        [turn.answer or "" for _, turn, _ in paired], [given or "" for _, _, given in paired]
    )


def _entries(
    path: Path, records: Records, turns_key: str, layout: Layout[Any]
) -> Iterator[dict[str, Any]]:
    """Each turn's entry with its dialog's id. One that has no number goes by its position."""
    for record in records:
        name = record.get(layout.dialog_key)
        try:
            entries = msgspec.convert(record.get(turns_key), Records)
        except ValueError as error:
            place = f"{path}, {layout.dialog_key} {name}"
            raise SeesayError(f"{place}: `{turns_key}` is not a list of turns") from error
        for position, entry in enumerate(entries):
            yield {layout.turn_key: position} | entry | {layout.dialog_key: name}


def _true_items(turn: Turn) -> Items:
    call = turn.call
    assert call
    return call_items(CALL_PREFIX + call.type, call.slots, call.request_slots, call.memories)


def _parse_call(entry: dict[str, Any], turn: Turn) -> Items | None:
    frames = msgspec.convert(entry, _CallEntry).transcript_annotated
    if not frames:
        return None if frames is None else Items()
    frame = frames[0]  # the official scorer reads no other
    return call_items(frame.act, tidy_slots(frame.slots), frame.request_slots, frame.memories)


def _parse_reply(entry: dict[str, Any], turn: Turn) -> str | None:
    return msgspec.convert(entry, _ReplyEntry).response
