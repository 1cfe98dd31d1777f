"""A user's own dialogs, as JSON Lines or a JSON list: seesay's layout, LLaVA's or ChatIR's."""

import difflib
import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError
from seesay.tasks.records import collect, describe, numbered, read_utf8
from seesay.tasks.source import Reading, Source

SYNONYMS = {"img": "image", "file": "image", "dialog": "turns"}
SPEAKERS = (("human", "user"), ("gpt", "assistant"))  # who asks, and who answers


class _Turn(Struct):
    question: str
    answer: str | None  # null hides it; leaving it out is more likely a slip
    options: list[str] | None = None


class _Message(Struct):
    speaker: str = msgspec.field(name="from")
    value: str


class _Record(Struct):
    id: str | None = None
    image: str | None = None
    caption: str | None = None
    turns: list[_Turn | str] = []
    conversations: list[_Message] = []


@dataclass(frozen=True, kw_only=True)
class Jsonl(Source):
    task = "jsonl"
    paths = ("dialogs", "images")

    dialogs: str
    images: str | None = None  # the folder that image paths start from; the file's own if None

    def files(self) -> list[Path]:
        return [Path(self.dialogs)]

    def read(self, split: str) -> Reading:
        path = Path(self.dialogs)
        folder = Path(self.images) if self.images else path.parent
        records = ((place, (n, record)) for n, (place, record) in enumerate(_records(path), 1))
        return Reading(*collect(records, lambda pair: _dialog(*pair)), folder.joinpath)


def _records(path: Path) -> Iterable[tuple[str, Any]]:
    data = read_utf8(path)
    lines = [(n, line) for n, line in enumerate(data.splitlines(), 1) if line.strip()]
    first = lines[0][1].strip()
    if first != b"{" and not first.startswith(b"["):
        return ((f"{path}, line {number}", line) for number, line in lines)
    try:
        document = _loads(data)
    except (ValueError, RecursionError) as error:
        raise SeesayError(f"{path} is neither JSON nor JSON Lines: {describe(error)}") from error
    return numbered(path, "record", document if isinstance(document, list) else [document])


def _loads(data: bytes) -> Any:
    # A number stays as it was typed: an answer of 2.50 is the text "2.50".
    return json.loads(data, parse_int=str, parse_float=str)


def _dialog(number: int, value: Any) -> Dialog:
    try:
        value = _loads(value) if isinstance(value, bytes) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}: {error.msg}") from error
    record = msgspec.convert(_tidy(value), _Record)
    caption, entries = record.caption or "", record.turns
    if record.conversations and entries:
        raise ValueError("it has both turns and conversations")
    if record.conversations:
        entries = list(_from_llava(record.conversations))
    elif entries and isinstance(entries[0], str) and not caption:
        caption, entries = entries[0], entries[1:]  # ChatIR's layout
    turns = tuple(_turn(n, entry) for n, entry in enumerate(entries, 1))
    image = posixpath.normpath(record.image.replace("\\", "/")) if record.image else None
    return Dialog(record.id or str(number), turns, image, caption)


def _tidy(value: Any) -> Any:
    """The same JSON, with standard keys and no space around its strings."""
    if isinstance(value, str):
        value.encode()  # refuses half a surrogate pair, which no tokenizer takes
        return value.strip()
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    if not isinstance(value, dict):
        return value
    tidy = {key.strip().lower(): item for key, item in value.items()}
    tidy = {SYNONYMS[key]: item for key, item in tidy.items() if key in SYNONYMS} | tidy
    for key in tidy:
        if (meant := _optional_key_like(key)) and meant not in tidy:
            raise ValueError(f"unknown key {key!r}: is it {meant!r}?")
    return {key: _tidy(item) for key, item in tidy.items()}


@lru_cache
def _optional_key_like(key: str) -> str | None:
    """Other keys are ignored, but a misspelt optional one would lose its value unnoticed."""
    return next(iter(difflib.get_close_matches(key, ["caption", "options"], 1, 0.85)), None)


def _from_llava(messages: list[_Message]) -> Iterable[_Turn]:
    for position, message in enumerate(messages):
        if message.speaker.lower() not in (expected := SPEAKERS[position % 2]):
            found = message.speaker
            raise ValueError(f"message {position + 1} is from {found!r}, not {expected[0]!r}")
    if len(messages) % 2:
        raise ValueError("the last question has no answer")
    for question, answer in zip(messages[::2], messages[1::2], strict=True):
        yield _Turn(question.value.replace("<image>", "").strip(), answer.value)


def _turn(number: int, entry: _Turn | str) -> Turn:
    if isinstance(entry, str):
        question, mark, answer = entry.partition("?")
        entry = _Turn(question + mark, answer.lstrip("? "))
    if not entry.question or entry.answer == "":
        raise ValueError(f"turn {number} has an empty {'answer' if entry.question else 'question'}")
    options, index = tuple(entry.options or ()), None
    if options and entry.answer is not None:
        if entry.answer not in options:
            raise ValueError(f"turn {number}: the answer {entry.answer!r} is not among the options")
        index = options.index(entry.answer)
    return Turn(entry.question, entry.answer, options, answer_index=index)
