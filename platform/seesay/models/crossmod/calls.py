"""API calls and their results as tokens, and back.

A call is its type in words, then its parts. Each part starts with a mark that no text can spell:

    get related <slot> participant <value> Amy <value> Jo <request> location <memory> ALIAS
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from seesay.album import CALL_TYPES, LIST_SLOTS, PLACE_KEYS, mentioned
from seesay.dialog import Call, Prompt, Result
from seesay.errors import SeesayError
from seesay.models.crossmod.graphs import attributes
from seesay.models.t5.vocabulary import Sentences, Vocabulary


def aliases_of(prompt: Prompt, vocabulary: Vocabulary) -> dict[int, int]:
    """The token that stands for each memory's id. With no album, only those mentioned exist."""
    album = prompt.dialog.album
    earlier = prompt.dialog.turns[: prompt.round + prompt.after_call]
    ids = [memory.id for memory in album.memories] if album else mentioned(earlier)
    if len(ids) > len(vocabulary.aliases):
        raise SeesayError(
            f"{len(ids)} memories are more than the {len(vocabulary.aliases)} allowed"
        )
    return dict(zip(ids, vocabulary.aliases, strict=False))


class CallWriter:
    """Writes for one prompt. With `describe`, a memory's attributes follow its alias."""

    def __init__(self, prompt: Prompt, tokens: Sentences, describe: bool) -> None:
        self.tokens, self.marks = tokens, tokens.vocabulary
        self.aliases = aliases_of(prompt, self.marks)
        album = prompt.dialog.album
        self.described = {m.id: m for m in album.memories} if album and describe else {}

    def call(self, call: Call | None) -> list[int]:
        if call is None:
            return []
        written = [*self.tokens[_words(call.type)], *self._slots(call.slots)]
        for name in call.request_slots:
            written += [self.marks.request, *self.tokens[name]]
        for memory in filter(self.aliases.__contains__, call.memories):
            written += [self.marks.memory, self.aliases[memory]]
        return written

    def result(self, result: Result | None) -> list[int]:
        if result is None:
            return []
        return [*self.tokens[_words(result.status)], *self.memories(result.memories, result.info)]

    def memories(self, ids: Iterable[int], info: Mapping[int, Mapping[str, Any]] = {}) -> list[int]:
        written = []
        for memory in filter(self.aliases.__contains__, ids):
            written += [self.marks.memory, self.aliases[memory], *self._slots(info.get(memory, {}))]
            if memory in self.described:
                written += self.tokens["; ".join(attributes(self.described[memory]))]
        return written

    def _slots(self, slots: Mapping[str, Any]) -> Iterator[int]:
        for name, values in slots.items():
            yield from (self.marks.slot, *self.tokens[name])
            for value in slot_texts(values):
                yield from (self.marks.value, *self.tokens[value])


def slot_texts(values: Any) -> list[str]:
    """A slot holds one value, a list of them, or the parts of a place."""
    if isinstance(values, Mapping):
        values = [values[part] for part in PLACE_KEYS if part in values]
    return [str(value) for value in (values if isinstance(values, list | tuple) else [values])]


def read_call(tokens: Sequence[int], marks: Vocabulary, aliases: Mapping[int, int]) -> Call | None:
    """None unless the tokens start with a call's type."""
    parts: list[tuple[int | None, list[int]]] = [(None, [])]
    for token in tokens:
        if token in (marks.slot, marks.value, marks.request, marks.memory):
            parts.append((token, []))
        else:
            parts[-1][1].append(token)
    call_type = marks.decode(parts[0][1]).upper().replace(" ", "_")
    if call_type not in CALL_TYPES:
        return None

    ids = {alias: memory for memory, alias in aliases.items()}
    slots: dict[str, list[str]] = {}
    values: list[str] = []
    requests, memories = [], []
    for mark, part in parts[1:]:
        if mark == marks.slot:
            values = slots.setdefault(marks.decode(part), [])
        elif mark == marks.value:
            values.append(marks.decode(part))
        elif mark == marks.request:
            requests.append(marks.decode(part))
        elif part and part[0] in ids:
            memories.append(ids[part[0]])
    filled = {
        name: found[0] if len(found) == 1 and name not in LIST_SLOTS else tuple(found)
        for name, found in slots.items()
    }
    return Call(call_type, filled, tuple(requests), tuple(dict.fromkeys(memories)))


def _words(constant: str) -> str:
    return constant.lower().replace("_", " ")
