"""Dialogs as RAA-Net's tensors.

B dialogs, R rounds asked of each, N rounds in all, T history sentences.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seesay.dialog import Dialog, Prompt
from seesay.errors import SeesayError
from seesay.models.packing import Movable, concatenate, distinct
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.lstm import Forest, grow
from seesay.models.raanet.vocabulary import END, START, Sentence, Vocabulary
from seesay.models.settings import refuse_if_long


@dataclass(frozen=True)
class Sentences(Movable):
    """A table of sentences. Each distinct one is stored, and so encoded, once."""

    distinct: Any  # an LSTM's `Forest`, or BERT's `Windows` for each
    index: Tensor  # [B, R] or [B, T]


@dataclass(frozen=True)
class Regions(Movable):
    rows: Tensor  # [distinct pictures, regions, width]
    pictures: Tensor  # [B]: each dialog's among them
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
    places: Tensor  # [N], where each prompt lies among the B·R
    words: int


@dataclass(frozen=True)
class Options(Movable):
    """For the discriminative decoder: one tree of all prompts' options."""

    forest: Forest
    index: Tensor  # [options]: each one's sentence in the forest
    prompts: Tensor  # [options]


@dataclass(frozen=True)
class Answers(Movable):
    """For the generative decoder: under each prompt, a tree of the start token and the words."""

    forest: Forest
    outputs: Tensor  # what follows each of `forest.paths`: a word, or the end token


@dataclass(frozen=True)
class RaaNetBatch(Movable):
    rounds: Rounds
    candidates: Options | Answers
    counts: list[int]  # of each prompt's candidates
    shares: Tensor | None  # how right each candidate is; None where the answer is the only one
    targets: int
    tokens: int


def refuse_album(dialog: Dialog) -> None:
    if dialog.album is not None:
        raise SeesayError(
            f"dialog {dialog.id} is about an album, and RAA-Net reads one picture: "
            "use the crossmod model"
        )


@dataclass(frozen=True)
class Splitter:
    """Texts as sentences: cut at `caps` in training, and otherwise whole."""

    vocabulary: Vocabulary
    caps: Mapping[str, int | None]

    def __call__(self, text: str, role: str) -> Sentence:
        words = self.vocabulary.split(text)[: self.caps.get(role)]
        refuse_if_long(text, len(words))
        return words

    def targets(self, answer: str) -> list[int]:
        """An answer that is cut has no end token, or the model would learn to stop there."""
        tokens, cap = self.vocabulary.spell(answer), self.caps.get("answer")
        refuse_if_long(answer, len(tokens[:cap]))
        return tokens[:cap] if cap and len(tokens) > cap else [*tokens, END]


def sentences_up_to(
    prompt: Prompt, config: RaaNetConfig, split: Splitter
) -> tuple[list[Sentence], list[Sentence]]:
    """The questions so far, the prompt's own among them, and the history that it reads."""
    turns = prompt.dialog.turns[: prompt.round + 1]
    questions = [split(turn.question, "question") for turn in turns]
    if config.reads == "question":
        return questions, []
    history = [split(prompt.dialog.caption, "caption")]
    for question, turn in zip(questions, turns[:-1], strict=False):
        history.append(question + split(turn.answer or "", "answer"))
    return questions, history


def pack_rounds(
    prompts: Sequence[Prompt],
    config: RaaNetConfig,
    split: Splitter,
    pack: Callable[[list[Sentence]], Any],
) -> Rounds:
    rows: dict[int, int] = {}  # by identity: requests may well share an id
    dialogs: list[Dialog] = []
    numbers: list[list[int]] = []
    places = []
    for dialog, number, _ in prompts:
        row = rows.setdefault(id(dialog), len(rows))
        if row == len(dialogs):
            refuse_album(dialog)
            dialogs.append(dialog)
            numbers.append([])
        places.append((row, len(numbers[row])))
        numbers[row].append(number)

    questions, histories = [], []
    for dialog, asked in zip(dialogs, numbers, strict=True):
        so_far, history = sentences_up_to(Prompt(dialog, max(asked)), config, split)
        questions.append([so_far[number] for number in asked])
        histories.append(history)

    def sentences(table: Sequence[Sequence[Sentence]]) -> Sentences:
        seen: dict[Sentence, int] = {}
        index = [[seen.setdefault(each, len(seen)) for each in row] for row in table]
        return Sentences(pack(list(seen)), _padded(index))

    most = max(map(len, numbers))
    regions = {view: _regions(dialogs, name) for view, name in config.views.items()}
    return Rounds(
        questions=sentences(questions),
        history=None if config.reads == "question" else sentences(histories),
        numbers=_padded(numbers),
        local_regions=regions.get("local"),
        global_regions=regions.get("global"),
        places=torch.tensor([row * most + column for row, column in places]),
        words=sum(len(sentence) for row in questions + histories for sentence in row),
    )


def pack_sentences(sentences: Sequence[Sentence], vocabulary: Vocabulary) -> Forest:
    # An empty sentence, such as a missing caption, is read as the end token alone.
    return grow([vocabulary.encode(sentence) or [END] for sentence in sentences])


def pack_options(texts: Sequence[Sequence[str]], split: Splitter) -> Options:
    options, index = distinct(chain(*texts), str)
    forest = pack_sentences([split(text, "answer") for text in options], split.vocabulary)
    prompts = torch.repeat_interleave(torch.tensor([len(row) for row in texts]))
    return Options(forest, concatenate([index]), prompts)


def pack_answers(texts: Sequence[Sequence[str]], split: Splitter) -> Answers:
    targets = [split.targets(text) for row in texts for text in row]
    roots = [prompt for prompt, row in enumerate(texts) for _ in row]
    return Answers(grow([[START, *each[:-1]] for each in targets], roots), concatenate(targets))


def _regions(dialogs: Sequence[Dialog], feature: str) -> Regions:
    arrays, pictures = distinct((dialog.features[feature] for dialog in dialogs), id)
    counts = torch.tensor([len(arrays[picture]) for picture in pictures])
    padded = pad_sequence([torch.from_numpy(np.array(rows)) for rows in arrays], batch_first=True)
    return Regions(padded, torch.tensor(pictures), torch.arange(padded.shape[1]) < counts[:, None])


def _padded(rows: Sequence[Sequence[int]]) -> Tensor:
    longest = max(map(len, rows))
    return torch.from_numpy(np.array([[*row, *[0] * (longest - len(row))] for row in rows]))
