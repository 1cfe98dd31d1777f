"""Conversations as LLaVA, LLaMA-Factory, TRL and OpenAI's protocol keep them."""

from typing import Any, NamedTuple

from seesay.tasks.own.keys import folded
from seesay.tasks.own.values import as_list, as_text

SYSTEM = ("system", "developer")
SPEAKERS = (("human", "user"), ("gpt", "assistant", "model"))  # who asks, and who answers
PICTURE_KEYS = ("image", "image_url", "url", "path")
DESCRIBE = "Describe the picture."  # what a picture with no question asks


class Chat(NamedTuple):
    system: str
    turns: list[tuple[int, str, str]]  # the number from 1, the question and the answer
    pictures: list[Any]


def read_chat(messages: list[Any]) -> Chat:
    system: list[str] = []
    said: list[str] = []
    pictures: list[Any] = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict):
            raise ValueError(f"message {number} is not an object with a role and its content")
        fields = {folded(key): value for key, value in message.items() if value is not None}
        speaker = as_text(fields.get("role", fields.get("from")), "role").lower()
        text, shown = _content(fields.get("content", fields.get("value")))
        if speaker in SYSTEM and not said:
            system.append(text)
            continue
        if speaker not in (expected := SPEAKERS[len(said) % 2]):
            raise ValueError(f"message {number} is from {speaker!r}, not {expected[0]!r}")
        if len(said) % 2 == 0 and (shown or "<image>" in text):
            text = text.replace("<image>", "").strip() or DESCRIBE
        said.append(text)
        pictures += shown
    if len(said) % 2:
        raise ValueError("the last question has no answer")
    turns = [(n // 2 + 1, said[n], said[n + 1]) for n in range(0, len(said), 2)]
    return Chat("\n".join(system), turns, pictures)


def _content(content: Any) -> tuple[str, list[Any]]:
    """Its text and its pictures. A picture's part may only hold its place, and then gives None."""
    texts, pictures = [], []
    for part in as_list(content):
        if not isinstance(part, dict):
            texts.append(part)
        elif (kind := part.get("type") or "text") in ("text", "input_text", "output_text"):
            texts.append(part.get("text"))
        elif kind in ("image", "image_url", "input_image"):
            pictures.append(next(filter(None, map(part.get, PICTURE_KEYS)), None))
        else:
            raise ValueError(f"a message has a part of type {kind!r}, which is no text or picture")
    return "\n".join(filter(None, (as_text(text, "message") for text in texts))), pictures
