"""The one record that every reader gives and every model takes."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, slots=True)
class Memory:
    """One photo of an album. What is unknown or withheld is empty."""

    id: int
    image: str | None = None
    time: str = ""  # 2021-04-10 10:00:00
    location: Mapping[str, str] = field(default_factory=dict, hash=False)  # place, city, ...
    participants: tuple[str, ...] = ()
    activities: tuple[str, ...] = ()
    narration: str = ""


Event = tuple[int, ...]  # positions in `Album.memories`, not ids
Day = tuple[Event, ...]
Trip = tuple[Day, ...]


@dataclass(frozen=True, slots=True)
class Album:
    """A memory graph. Each of its dialogs' features has one row for each memory, in order."""

    id: str
    memories: tuple[Memory, ...]
    trips: tuple[Trip, ...] = ()


@dataclass(frozen=True, slots=True)
class Call:
    """What a question asks of an album."""

    type: str  # SEARCH, REFINE_SEARCH, GET_RELATED, GET_INFO or SHARE
    slots: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict, hash=False)
    request_slots: tuple[str, ...] = ()
    memories: tuple[int, ...] = ()  # ids


@dataclass(frozen=True, slots=True)
class Result:
    """What the album gave for a call."""

    status: str  # SEARCH_FOUND, SEARCH_NOT_FOUND, INFO_FOUND or SHARED
    memories: tuple[int, ...] = ()  # ids
    info: Mapping[int, Mapping[str, Any]] = field(default_factory=dict, hash=False)  # by id


@dataclass(frozen=True, slots=True)
class Turn:
    question: str
    answer: str | None = None  # None where it is hidden or yet to be given
    options: tuple[str, ...] = ()
    kind: str | None = None  # the task's name for this kind of question
    answer_index: int | None = None  # of the answer in `options`, from 0
    relevance: tuple[float, ...] = ()  # of each option, from 0 to 1, where people judged them
    call: Call | None = None
    result: Result | None = None
    shown: tuple[int, ...] = ()  # ids of the memories that come with the answer
    answers: tuple[str, ...] = ()  # where several people answered, all that they said
    new_images: int = 0  # that come with this question. The first turn has all others
    confidence: float | None = field(default=None, compare=False)  # of an answer that a model wrote


@dataclass(frozen=True, slots=True)
class Dialog:
    id: str
    turns: tuple[Turn, ...]
    image: str | None = None  # names the picture: dialogs about one picture share it
    caption: str = ""
    features: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)  # [rows, width]
    album: Album | None = None  # stands in place of an image
    system: str = ""  # a chat's instructions, which only a pretrained model reads

    @property
    def image_names(self) -> list[str | None]:
        """Of every picture that the dialog is about, or None for one that has no name."""
        return [memory.image for memory in self.album.memories] if self.album else [self.image]

    @property
    def images(self) -> tuple[str, ...]:
        return tuple(name for name in self.image_names if name is not None)


class Prompt(NamedTuple):
    """One question to answer. A model reads the turns before it, and never its answer."""

    dialog: Dialog
    round: int  # from 0
    after_call: bool = False  # the turn's call has been made: the model reads it and its result

    @property
    def turn(self) -> Turn:
        return self.dialog.turns[self.round]

    def following(self, call: Call | None, result: Result | None) -> "Prompt":
        """The prompt for the reply, once `call` has given `result`."""
        turn = replace(self.turn, call=call, result=result)
        dialog = replace(self.dialog, turns=(*self.dialog.turns[: self.round], turn))
        return Prompt(dialog, self.round, after_call=True)


class Step(NamedTuple):
    """One use of a model: it ranks the options or, if there are none, generates."""

    prompt: Prompt
    options: Sequence[str] = ()


# It yields steps, is sent the turn that each gave, and returns the whole. Only the last may rank.
Steps = Generator[Step, Turn, Turn]


def single_step(prompt: Prompt, options: Sequence[str] = ()) -> Steps:
    return (yield Step(prompt, options))


@dataclass(frozen=True, slots=True)
class FeatureSpec:
    """The shape of one entry of `Dialog.features`, and how to make it from an image."""

    width: int
    grid: tuple[int, int] | None  # (down, across) where the rows are cells in reading order
    extractor: Mapping[str, Any]  # JSON: the vision model's name, revision and preprocessing
