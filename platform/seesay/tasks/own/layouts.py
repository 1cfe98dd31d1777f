"""From one record to a dialog: a question, `turns`, or a chat as LLaVA, TRL and OpenAI keep it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from seesay.dialog import Dialog, Turn
from seesay.tasks.own.keys import Keys, as_list, as_text, fits_a_layout, folded, listed, no_layout
from seesay.tasks.own.pictures import Pictures

SYSTEM = ("system", "developer")
SPEAKERS = (("human", "user"), ("gpt", "assistant", "model"))  # who asks, and who answers
PICTURE_KEYS = ("image", "image_url", "url", "path")
DESCRIBE = "Describe the picture."  # what a picture with no question asks


class DialogReader:
    def __init__(self, keys: Keys, pictures: Pictures) -> None:
        self.keys, self.pictures = keys, pictures
        self._records, self._ids = 0, Counter[str]()
        self._kinds: dict[str, str] = {}

    def read(self, record: Any) -> Dialog:
        self._records += 1
        if not isinstance(record := record() if callable(record) else record, dict):
            raise ValueError("a record must be an object, with keys")
        values = self.keys.by_role(record)
        if not fits_a_layout(values):
            raise ValueError(no_layout(record))
        name = as_text(values.get("id"), "id") or str(self._records)
        caption, system = (as_text(values.get(role), role) for role in ("caption", "system"))
        pictures = as_list(values.get("image"))
        shared = {"kind": values.get("kind")}  # holds for each turn that names none

        if values.get("turns") and values.get("messages"):
            raise ValueError("it has both turns and messages")
        if values.get("messages"):
            chat = read_chat(as_list(values["messages"]))
            system, pictures = chat.system or system, pictures + chat.pictures
            turns = [_turn(shared | {"question": q, "answer": a}, n) for n, q, a in chat.turns]
        elif values.get("turns") or "question" not in values:
            entries = as_list(values.get("turns"))
            if entries and isinstance(entries[0], str) and not caption:
                caption = as_text(entries.pop(0), "caption")  # ChatIR's layout
            turns = [_turn(shared | self._fields(e), n) for n, e in enumerate(entries, 1)]
        else:
            turns = [_turn(values, None)]
        if not values.get("turns"):  # other tools' ids often name the picture
            name = self._unique(name)
        picture = self._picture(pictures, record)
        return Dialog(name, tuple(map(self._one_spelling, turns)), picture, caption, system=system)

    def _one_spelling(self, turn: Turn) -> Turn:
        """Kinds that differ only in their letter case are one, as it was first written."""
        kind = turn.kind and self._kinds.setdefault(turn.kind.casefold(), turn.kind)
        return turn if kind == turn.kind else replace(turn, kind=kind)

    def _fields(self, entry: Any) -> dict[str, Any]:
        if isinstance(entry, dict):
            return self.keys.by_role(entry)
        question, mark, answer = as_text(entry, "turn").partition("?")
        return {"question": question + mark, "answer": answer.lstrip("? ")}

    def _unique(self, name: str) -> str:
        self._ids[name] += 1
        return name if self._ids[name] == 1 else f"{name}#{self._ids[name]}"

    def _picture(self, given: list[Any], record: Mapping[str, Any]) -> str | None:
        names = list(dict.fromkeys(filter(None, map(self.pictures.name, given))))
        if len(names) > 1:
            raise ValueError(f"it has {len(names)} pictures, and the models read one")
        if not names and self.pictures.needed:
            raise ValueError(
                f"an image is not named among {listed(record)} (--columns image=NAME says which "
                "key has it, and --text-only does without images)"
            )
        return names[0] if names else None


def _turn(values: Mapping[str, Any], number: int | None) -> Turn:
    """`number` counts a dialog's turns from 1. Only there may an answer of null hide it."""
    turn = f"turn {number}" if number else "it"
    question = as_text(values.get("question"), "question").replace("<image>", "").strip()
    if not question:
        raise ValueError(f"{turn} has an empty question")

    given = values.get("answer")
    several = isinstance(given, list)
    answers = _answers(given if several else values.get("answers"))
    answer: str | None = "" if several else as_text(given, "answer")
    if answers and not answer:
        [(answer, _)] = Counter(answers).most_common(1)
    if not answer:
        if not (number and given is None and "answer" in values):
            raise ValueError(f"{turn} has no answer")
        answer = None

    options = tuple(as_text(option, "option") for option in as_list(values.get("options")))
    if options and answer is not None and answer not in options:
        raise ValueError(f"{turn} has the answer {answer!r}, which is not among the options")
    return Turn(
        question,
        answer,
        options,
        kind=as_text(values.get("kind"), "kind") or None,
        answer_index=options.index(answer) if options and answer is not None else None,
        answers=answers if len(answers) > 1 else (),
    )


def _answers(value: Any) -> tuple[str, ...]:
    """Texts or, as in VQA v2, objects that each have an `answer`."""
    entries = (e.get("answer", e) if isinstance(e, dict) else e for e in as_list(value))
    return tuple(filter(None, (as_text(entry, "answer") for entry in entries)))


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
