"""What the model makes of an album: its graph, and API calls as tokens.

A call is its type in words, then its parts, each behind a special token:

    get related <slot> participant <value> Amy <value> Jo <request> location <memory> ALIAS
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, get_args

from seesay.dialog import Album, Call, Prompt, Result
from seesay.errors import SeesayError
from seesay.models.crossmod.config import Hierarchy
from seesay.models.t5.vocabulary import Sentences, Vocabulary
from seesay.tasks.comet.album import (
    CALL_TYPES,
    LIST_SLOTS,
    MOST_MEMORIES,
    attributes,
    mentioned,
    slot_texts,
)


class Kind(IntEnum):
    """Of an album's node. Kinds that an edge can join lie a distance apart that no others do.

    So the operator's bias for each distance is a bias for each kind of edge.
    """

    ATTRIBUTE = 0
    MEMORY = 1
    EVENT = 3
    DAY = 6
    TRIP = 12


class AlbumGraph(NamedTuple):
    """The memories come first, in the album's order."""

    kinds: list[Kind]
    names: list[int | str]  # an attribute's text, or the number of a node among those of its kind
    edges: list[tuple[int, int]]  # each once, in either direction


def album_graph(album: Album, hierarchy: Hierarchy) -> AlbumGraph:
    nodes: dict[tuple[Kind, int | str], int] = {
        (Kind.MEMORY, n): n for n in range(len(album.memories))
    }
    edges: list[tuple[int, int]] = []

    def add(kind: Kind, name: int | str, joined: Iterable[int]) -> int:
        node = nodes.setdefault((kind, name), len(nodes))
        edges.extend((node, other) for other in joined)
        return node

    for n, memory in enumerate(album.memories):
        for text in attributes(memory):
            add(Kind.ATTRIBUTE, text, [n])

    days = list(chain(*album.trips))
    events = list(chain(*days))
    levels: dict[Kind, Sequence[Any]] = {Kind.EVENT: events, Kind.DAY: days, Kind.TRIP: album.trips}
    below: list[tuple[int, Sequence[int]]] = []  # each group of the last level, and its memories
    for kind in list(levels)[: get_args(Hierarchy).index(hierarchy)]:
        parts, below = iter(below), []
        for number, group in enumerate(levels[kind]):
            children = [] if kind is Kind.EVENT else [next(parts) for _ in group]
            memories = group if kind is Kind.EVENT else [m for _, ms in children for m in ms]
            below.append((add(kind, number, [*memories, *(c for c, _ in children)]), memories))
        if kind is not Kind.EVENT:
            edges += pairwise(node for node, _ in below)
    return AlbumGraph([kind for kind, _ in nodes], [name for _, name in nodes], edges)


class CallTokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.call, self.result, self.memory = map(vocabulary.sentinel, (2, 3, 4))
        self.slot, self.value, self.request = map(vocabulary.sentinel, (5, 6, 7))

    @cached_property
    def aliases(self) -> list[int]:
        """Tokens to stand for memory ids: the rarest whole words, which T5 can already copy."""
        piece, tokens = self.vocabulary.tokenizer.id_to_token, range(len(self.vocabulary))[::-1]
        words = (token for token in tokens if re.fullmatch("▁[a-z]{4,}", piece(token) or ""))
        return list(islice(words, MOST_MEMORIES))

    def aliases_of(self, prompt: Prompt) -> dict[int, int]:
        """By memory id. With no album, only the memories that were mentioned exist."""
        album = prompt.dialog.album
        earlier = prompt.dialog.turns[: prompt.round + prompt.after_call]
        ids = [memory.id for memory in album.memories] if album else mentioned(earlier)
        if len(ids) > len(self.aliases):
            raise SeesayError(f"{len(ids)} memories are more than the {len(self.aliases)} allowed")
        return dict(zip(ids, self.aliases, strict=False))

    def parse(self, prompt: Prompt, tokens: Sequence[int]) -> Call | None:
        """None unless the tokens start with a call's type."""
        parts: list[tuple[int | None, list[int]]] = [(None, [])]
        for token in tokens:
            if token in (self.slot, self.value, self.request, self.memory):
                parts.append((token, []))
            else:
                parts[-1][1].append(token)
        call_type = self.vocabulary.decode(parts[0][1]).upper().replace(" ", "_")
        if call_type not in CALL_TYPES:
            return None

        ids = {alias: memory for memory, alias in self.aliases_of(prompt).items()}
        slots: dict[str, list[str]] = {}
        values: list[str] = []
        requests, memories = [], []
        for special, part in parts[1:]:
            if special == self.slot:
                values = slots.setdefault(self.vocabulary.decode(part), [])
            elif special == self.value:
                values.append(self.vocabulary.decode(part))
            elif special == self.request:
                requests.append(self.vocabulary.decode(part))
            elif part and part[0] in ids:
                memories.append(ids[part[0]])
        filled = {
            name: found[0] if len(found) == 1 and name not in LIST_SLOTS else tuple(found)
            for name, found in slots.items()
        }
        return Call(call_type, filled, tuple(requests), tuple(dict.fromkeys(memories)))


class CallWriter:
    """Writes for one prompt. With `describe`, a memory's attributes follow its alias."""

    def __init__(
        self, prompt: Prompt, tokens: Sentences, special: CallTokens, describe: bool
    ) -> None:
        self.tokens, self.special, self.aliases = tokens, special, special.aliases_of(prompt)
        album = prompt.dialog.album
        self.described = {m.id: m for m in album.memories} if album and describe else {}

    def call(self, call: Call | None) -> list[int]:
        if call is None:
            return []
        written = [*self.tokens[_words(call.type)], *self._slots(call.slots)]
        for name in call.request_slots:
            written += [self.special.request, *self.tokens[name]]
        for memory in filter(self.aliases.__contains__, call.memories):
            written += [self.special.memory, self.aliases[memory]]
        return written

    def result(self, result: Result | None) -> list[int]:
        if result is None:
            return []
        return [*self.tokens[_words(result.status)], *self.memories(result.memories, result.info)]

    def memories(self, ids: Iterable[int], info: Mapping[int, Mapping[str, Any]] = {}) -> list[int]:
        written = []
        for memory in filter(self.aliases.__contains__, ids):
            written += [self.special.memory, self.aliases[memory]]
            written += self._slots(info.get(memory, {}))
            if memory in self.described:
                written += self.tokens["; ".join(attributes(self.described[memory]))]
        return written

    def _slots(self, slots: Mapping[str, Any]) -> Iterator[int]:
        for name, values in slots.items():
            yield from (self.special.slot, *self.tokens[name])
            for value in slot_texts(values):
                yield from (self.special.value, *self.tokens[value])


def _words(constant: str) -> str:
    return constant.lower().replace("_", " ")
