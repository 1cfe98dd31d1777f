"""Dialogs as RAA-Net's tensors.

B dialogs, R rounds asked of each, N rounds in all, T history sentences.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seesay.dialog import Dialog, Prompt
from seesay.errors import SeesayError
from seesay.models.interface import Tokens, refuse_if_long
from seesay.models.packing import Movable, concatenate, distinct
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.lstm import Forest
from seesay.models.raanet.vocabulary import END, START, Sentence, Vocabulary


@dataclass(frozen=True)
class Sentences(Movable):
    """A table of sentences. Each distinct one is stored, and so encoded, once."""

    distinct: Any  # an LSTM's `Forest`, or BERT's `Windows` for each
    index: Tensor  # [B, R] or [B, T]


@dataclass(frozen=True)
class Regions(Movable):
    rows: Tensor  # [distinct pictures, regions, width]
    pictures: Tensor  # [B]: each dialog's index among them
    real: Tensor  # [B, regions], False for padding

    def by_dialog(self, by_picture: Tensor) -> Tensor:
        """What was computed once for each picture, as [B, …]."""
        return by_picture.index_select(0, self.pictures)


@dataclass(frozen=True)
class Rounds(Movable):
    questions: Sentences
    history: Sentences | None  # the caption, then each question with its answer
    numbers: Tensor  # [B, R], from 0: round t reads history sentences 0 to t
    local_regions: Regions | None
    global_regions: Regions | None
    indices: Tensor  # [N], where each prompt lies among the B·R
    words: int


@dataclass(frozen=True)
class Options(Movable):
    """For the discriminative decoder: one tree of all prompts' options."""

    forest: Forest
    index: Tensor  # [options]: each one's sentence in the forest
    segment_ids: Tensor  # [options]: each one's prompt


@dataclass(frozen=True)
class Answers(Movable):
    """For the generative decoder: under each prompt, a tree of the start token and the words."""

    forest: Forest
    outputs: Tensor  # what follows each of `forest.paths`: a word, or the end token


class PromptWords(NamedTuple):
    prompt: Prompt
    question: Sentence
    history: list[Sentence]
    dropped_turns: int = 0

    @property
    def length(self) -> int:
        return len(self.question) + sum(map(len, self.history))


def split_prompts(
    prompts: Sequence[Prompt],
    vocabulary: Vocabulary,
    config: RaaNetConfig,
    caps: Mapping[str, int | None],
) -> list[PromptWords]:
    reads_history = config.reads != "question"

    @cache
    def split(text: str, role: str) -> Sentence:
        words = vocabulary.split(text)[: caps.get(role)]
        refuse_if_long(text, len(words))
        return words

    def history(prompt: Prompt) -> list[Sentence]:
        turns = prompt.dialog.turns[: prompt.round]
        said = (split(t.question, "question") + split(t.answer or "", "answer") for t in turns)
        return [split(prompt.dialog.caption, "caption"), *said] if reads_history else []

    refuse_albums([prompt.dialog for prompt in prompts])
    return [PromptWords(p, split(p.turn.question, "question"), history(p)) for p in prompts]


def refuse_albums(dialogs: Sequence[Dialog]) -> None:
    if name := next((dialog.id or "-" for dialog in dialogs if dialog.album), None):
        raise SeesayError(
            f"dialog {name} is about an album, and RAA-Net reads one picture: "
            "use the crossmod model"
        )


def pack_rounds(
    prompts: Sequence[PromptWords], config: RaaNetConfig, pack: Callable[[list[Sentence]], Any]
) -> Rounds:
    # By identity: requests may well share an id.
    dialogs, rows = distinct((each.prompt.dialog for each in prompts), id)
    table: list[list[PromptWords]] = [[] for _ in dialogs]
    columns = []
    for row, each in zip(rows, prompts, strict=True):
        columns.append(len(table[row]))
        table[row].append(each)
    questions = [[each.question for each in row] for row in table]
    histories = [max((each.history for each in row), key=len) for row in table]

    def sentences(table: Sequence[Sequence[Sentence]]) -> Sentences:
        seen: dict[Sentence, int] = {}
        index = [[seen.setdefault(each, len(seen)) for each in row] for row in table]
        return Sentences(pack(list(seen)), _padded(index))

    regions = {view: _regions(dialogs, name) for view, name in config.views.items()}
    return Rounds(
        questions=sentences(questions),
        history=None if config.reads == "question" else sentences(histories),
        numbers=_padded([[each.prompt.round for each in row] for row in table]),
        local_regions=regions.get("local"),
        global_regions=regions.get("global"),
        indices=torch.tensor(rows) * max(map(len, table)) + torch.tensor(columns),
        words=sum(len(sentence) for row in questions + histories for sentence in row),
    )


def pack_sentences(sentences: Sequence[Tokens]) -> Forest:
    # An empty sentence, such as a missing caption, is read as the end token alone.
    return Forest.of([list(tokens) or [END] for tokens in sentences])


def pack_options(options: Sequence[Sequence[Tokens]]) -> Options:
    unique, index = distinct(chain(*options), tuple)
    segment_ids = torch.repeat_interleave(torch.tensor([len(row) for row in options]))
    return Options(pack_sentences(unique), concatenate([index]), segment_ids)


def pack_answers(answers: Sequence[Sequence[Tokens]], cap: int | None = None) -> Answers:
    targets = [with_end(tokens, cap) for tokens in chain(*answers)]
    roots = [prompt for prompt, row in enumerate(answers) for _ in row]
    return Answers(Forest.of([[START, *t[:-1]] for t in targets], roots), concatenate(targets))


def with_end(answer: Tokens, cap: int | None) -> Tokens:
    """An answer that is cut has no end token, or the model would learn to stop there."""
    return answer[:cap] if cap and len(answer) > cap else [*answer, END]


def _regions(dialogs: Sequence[Dialog], feature: str) -> Regions:
    arrays, pictures = distinct((dialog.features[feature] for dialog in dialogs), id)
    counts = torch.tensor([len(arrays[picture]) for picture in pictures])
    padded = pad_sequence([torch.from_numpy(np.array(rows)) for rows in arrays], batch_first=True)
    return Regions(padded, torch.tensor(pictures), torch.arange(padded.shape[1]) < counts[:, None])


def _padded(rows: Sequence[Sequence[int]]) -> Tensor:
    longest = max(map(len, rows))
    return torch.from_numpy(np.array([[*row, *[0] * (longest - len(row))] for row in rows]))
