"""Writes and scores COMET's two prediction files: the API calls ("dst") and the replies."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from seesay.dialog import Call, Dialog, Turn
from seesay.errors import SeesayError
from seesay.tasks.comet.bert_score import BertScore
from seesay.tasks.comet.formats import CALL_PREFIX, SlotValues, tidy_slots
from seesay.tasks.comet.scores import CallScores, Items, frame_items, has_reply, reply_metrics
from seesay.tasks.metrics import FileFormat, Predictions
from seesay.tasks.predictions import Layout, pair_with_turns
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


def score_calls(truth: list[Dialog], path: Path) -> dict[str, float]:
    records = read_json(path, _CallFile, "a file of predicted COMET calls").dialogue_data
    layout = Layout("dialogue_idx", "turn_idx", 0, lambda turn: bool(turn.call), _parse_call)
    entries, scores = _entries(path, records, "dialogue", layout), CallScores()
    for dialog, turn, given in pair_with_turns(truth, path, entries, layout):
        scores.add(dialog.id, turn, given or Items())
    return scores.metrics()


def score_replies(
    truth: list[Dialog], path: Path, bert_score: BertScore | None
) -> dict[str, float]:
    records = read_json(path, Records, "a file of predicted COMET replies")
    layout = Layout("dialog_id", "turn_id", 0, has_reply, _parse_reply)
    paired = pair_with_turns(truth, path, _entries(path, records, "predictions", layout), layout)
    return reply_metrics([(d.id, turn, given) for d, turn, given in paired], bert_score)[0]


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


def _parse_call(entry: dict[str, Any], turn: Turn) -> Items | None:
    frames = msgspec.convert(entry, _CallEntry).transcript_annotated
    if not frames:
        return None if frames is None else Items()
    frame = frames[0]  # the official scorer reads no other
    return frame_items(frame.act, tidy_slots(frame.slots), frame.request_slots, frame.memories)


def _parse_reply(entry: dict[str, Any], turn: Turn) -> str | None:
    return msgspec.convert(entry, _ReplyEntry).response


def _format_calls(dialog: Dialog, given: Predictions) -> Records:
    """The official scorer matches turns by position, and passes over those without frames."""
    turns: Records = [{"turn_idx": n} for n in range(len(dialog.turns))]
    for n, written in given.written.items():
        turns[n]["transcript_annotated"] = [_frame(written.call)] if written.call else []
    return [{"dialogue_idx": int(dialog.id), "dialogue": turns}]


def _frame(call: Call) -> _Frame:
    slots, memories = msgspec.to_builtins(call.slots), map(str, call.memories)
    return _Frame(CALL_PREFIX + call.type, slots, list(memories), list(call.request_slots))


def _format_replies(dialog: Dialog, given: Predictions) -> Records:
    turns = [{"turn_id": n, "response": turn.answer or ""} for n, turn in given.written.items()]
    return [{"dialog_id": int(dialog.id), "predictions": turns}]


FILES = {
    "dst": FileFormat(
        "COMET's API calls",
        holds_ranks=False,
        entries=_format_calls,
        start=r'\{"dialogue_idx":\d+,"dialogue":\[\{"turn_idx":0',
        key="dialogue_data",
    ),
    "responses": FileFormat(
        "COMET's replies",
        holds_ranks=False,
        entries=_format_replies,
        start=r'\{"dialog_id":\d+,"predictions":\[',
    ),
}
