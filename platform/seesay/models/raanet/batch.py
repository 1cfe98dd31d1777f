"""Dialogs as RAA-Net's tensors.

B dialogs, R rounds asked of each, N rounds in all, T history sentences, L words.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seesay.dialog import Dialog, Prompt
from seesay.models.packing import Movable
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.vocabulary import END, START, Vocabulary

Words = tuple[int, ...]


@dataclass(frozen=True)
class Sentences(Movable):
    """A table of sentences. Each distinct one is stored, and so encoded, once."""

    words: Tensor  # [distinct, L]
    lengths: Tensor  # [distinct]
    index: Tensor  # [B, R] or [B, T]


@dataclass(frozen=True)
class Regions(Movable):
    rows: Tensor  # [B, regions, width]
    real: Tensor  # [B, regions], False for padding


@dataclass(frozen=True)
class Rounds(Movable):
    questions: Sentences
    history: Sentences  # the caption, then each question with its answer
    numbers: Tensor  # [B, R], from 0: round t reads history sentences 0 to t
    local_regions: Regions
    global_regions: Regions
    places: Tensor  # [N], where each prompt lies among the B·R


@dataclass(frozen=True)
class Answers(Movable):
    inputs: Tensor  # [N, L]: the start token, then the words
    places: Tensor  # [targets], the real ones among the N·L
    outputs: Tensor  # [targets]: the words, then the end token


@dataclass(frozen=True)
class RaaNetBatch(Movable):
    rounds: Rounds
    answers: Answers
    targets: int
    tokens: int


def pack_batch(
    dialogs: Sequence[Dialog], vocabulary: Vocabulary, config: RaaNetConfig
) -> RaaNetBatch:
    prompts, texts = [], []
    for dialog in dialogs:
        for number, turn in enumerate(dialog.turns):
            if turn.answer is not None:
                prompts.append(Prompt(dialog, number))
                texts.append(turn.answer)
    rounds = pack_rounds(prompts, vocabulary, config)
    answers = pack_answers(texts, vocabulary, config)
    read = rounds.questions.lengths.sum() + rounds.history.lengths.sum()
    return RaaNetBatch(rounds, answers, len(answers.outputs), int(read) + len(answers.outputs))


def pack_rounds(prompts: Sequence[Prompt], vocabulary: Vocabulary, config: RaaNetConfig) -> Rounds:
    rows: dict[int, int] = {}  # by identity: requests may well share an id
    dialogs: list[Dialog] = []
    numbers: list[list[int]] = []
    places = []
    for dialog, number, _ in prompts:
        row = rows.setdefault(id(dialog), len(rows))
        if row == len(dialogs):
            dialogs.append(dialog)
            numbers.append([])
        places.append((row, len(numbers[row])))
        numbers[row].append(number)

    questions, histories = [], []
    for dialog, asked in zip(dialogs, numbers, strict=True):
        turns = dialog.turns[: max(asked) + 1]
        words = [vocabulary.encode(turn.question, config.question_words) for turn in turns]
        questions.append([words[number] for number in asked])
        history = [vocabulary.encode(dialog.caption, config.caption_words)]
        for question, turn in zip(words, turns[:-1], strict=False):
            history.append(question + vocabulary.encode(turn.answer or "", config.answer_words))
        histories.append(history)

    most = max(map(len, numbers))
    return Rounds(
        questions=_sentences(questions),
        history=_sentences(histories),
        numbers=_padded(numbers),
        local_regions=_regions(dialogs, config.local_features),
        global_regions=_regions(dialogs, config.global_features),
        places=torch.tensor([row * most + column for row, column in places]),
    )


def pack_answers(texts: Sequence[str], vocabulary: Vocabulary, config: RaaNetConfig) -> Answers:
    answers = [vocabulary.encode(text, config.answer_words) for text in texts]
    inputs = _padded([(START, *words) for words in answers])
    real = _within([len(words) + 1 for words in answers])
    outputs = torch.tensor([token for words in answers for token in (*words, END)])
    return Answers(inputs, real.flatten().nonzero()[:, 0], outputs)


def _sentences(table: Sequence[Sequence[Words]]) -> Sentences:
    distinct: dict[Words, int] = {}
    # An empty sentence, such as a missing caption, is read as the end token alone.
    index = [[distinct.setdefault(s or (END,), len(distinct)) for s in row] for row in table]
    lengths = torch.tensor([len(words) for words in distinct])
    return Sentences(_padded(list(distinct)), lengths, _padded(index))


def _regions(dialogs: Sequence[Dialog], feature: str) -> Regions:
    rows = [torch.from_numpy(np.array(dialog.features[feature])) for dialog in dialogs]
    return Regions(pad_sequence(rows, batch_first=True), _within([len(r) for r in rows]))


def _padded(rows: Sequence[Sequence[int]]) -> Tensor:
    longest = max(map(len, rows))
    return torch.from_numpy(np.array([[*row, *[0] * (longest - len(row))] for row in rows]))


def _within(lengths: Sequence[int]) -> Tensor:
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
