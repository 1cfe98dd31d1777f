"""Asks a model about pieces of a shard set, and reads no others."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from math import isnan
from random import Random

import numpy as np
import torch

from seesay.dialog import Dialog, Prompt, Turn
from seesay.errors import SeesayError
from seesay.evaluation.plan import Piece
from seesay.inference.generation import Decoding, generate
from seesay.inference.ranking import choice, rank
from seesay.models.protocol import DialogModel
from seesay.scoring.metrics import Metrics, Predictions
from seesay.scoring.ranks import ranks_from_scores
from seesay.scoring.ratios import Ratio
from seesay.shards import ShardSet

OPTION_CHARACTERS = 2000  # about what a VisDial turn's 100 options have


@dataclass(frozen=True)
class Predictor:
    data: ShardSet  # with the features that the model reads
    metrics: Metrics
    batch_size: int
    decoding: Decoding
    protocol: str | None
    loss: bool = False

    def run(
        self, model: DialogModel, pieces: Iterable[Piece]
    ) -> Generator[Predictions, None, None]:
        training = model.training
        try:
            for piece in pieces:
                yield from self._predict(model.eval(), piece)
        finally:
            model.train(training)

    def _predict(self, model: DialogModel, piece: Piece) -> list[Predictions]:
        results = [(dialog, Predictions({}, {})) for dialog in self._read(piece)]
        if model.writes:
            asked = [(Prompt(d, n), given) for d, given in results for n in self.metrics.written(d)]
            turns = self._write(model, [prompt for prompt, _ in asked])
            for (prompt, given), turn in zip(asked, turns, strict=True):
                given.written[prompt.round] = turn

        choices = [
            (self._reply_prompt(Prompt(dialog, n), given), turn, given)
            for dialog, given in results
            for n, turn in self.metrics.ranked(dialog).items()
        ]
        size = _fewer_if_long(self.batch_size, [turn for _, turn, _ in choices])
        for start in range(0, len(choices), size):
            batch = choices[start : start + size]
            scored = rank(model, [p for p, *_ in batch], [turn.options for _, turn, _ in batch])
            for (prompt, turn, given), scores in zip(batch, scored, strict=True):
                given.ranks[prompt.round] = _ranks(prompt, turn, scores)
                given.chosen[prompt.round] = choice(turn.question, turn.options, scores)
        if self.loss:
            for _, about_one in groupby(results, lambda result: self.metrics.group(result[0])):
                dialogs, predictions = zip(*about_one, strict=True)
                predictions[0].loss = _loss(model, dialogs, self.batch_size)
        return [given for _, given in results]

    def _read(self, piece: Piece) -> list[Dialog]:
        if piece.lenders == list(piece.dialogs):
            return self.data.read(piece.dialogs)
        lenders = sorted(set(piece.lenders))
        lent = dict(zip(lenders, self.data.read(lenders), strict=True))
        dialogs = self._texts.read(piece.dialogs)
        return [_shown(d, lent[n].features) for d, n in zip(dialogs, piece.lenders, strict=True)]

    @cached_property
    def _texts(self) -> ShardSet:
        return ShardSet(self.data.url, features=())

    def _write(self, model: DialogModel, prompts: Sequence[Prompt]) -> list[Turn]:
        turns = self._generate(model, prompts)
        if self.protocol != "official":
            return turns
        told = [prompt.following(prompt.turn.call, prompt.turn.result) for prompt in prompts]
        replies = self._generate(model, told)
        return [replace(t, answer=reply.answer) for t, reply in zip(turns, replies, strict=True)]

    def _generate(self, model: DialogModel, prompts: Sequence[Prompt]) -> list[Turn]:
        decoding = replace(self.decoding, run_calls=self.protocol == "end-to-end")
        return generate(model, prompts, self.batch_size, decoding, self._seed_of)

    def _seed_of(self, prompt: Prompt) -> int:
        """With one seed, all turns would be lucky or unlucky together."""
        place = self.decoding.seed, prompt.dialog.id, prompt.round, prompt.after_call
        return Random(repr(place)).getrandbits(63)

    def _reply_prompt(self, prompt: Prompt, given: Predictions) -> Prompt:
        """Options stand where the model writes its reply, after the same call and result."""
        if self.protocol is None:
            return prompt
        own = None if self.protocol == "official" else given.written.get(prompt.round)
        made = own or prompt.turn
        return prompt.following(made.call, made.result)


@torch.no_grad()
def _loss(model: DialogModel, dialogs: Sequence[Dialog], at_once: int) -> Ratio | None:
    """As in training: summed, and over how many targets."""
    answered = [dialog for dialog in dialogs if model.examples(dialog)]
    batches = (model.collate(answered[n : n + at_once]) for n in range(0, len(answered), at_once))
    parts = [(float(model(batch.to(model.device))), batch.targets) for batch in batches]
    return Ratio(*map(sum, zip(*parts, strict=True))) if parts else None


def _shown(dialog: Dialog, features: Mapping[str, np.ndarray]) -> Dialog:
    """An album needs a row for each of its memories, so another's rows are cut or repeated."""
    if dialog.album:
        rows = np.arange(len(dialog.album.memories))
        features = {name: lent.take(rows, axis=0, mode="wrap") for name, lent in features.items()}
    return replace(dialog, features=features)


def _fewer_if_long(batch_size: int, turns: Sequence[Turn]) -> int:
    """Ranking takes memory by the length of the options, and COMET's replies are long."""
    characters = sum(len(option) for turn in turns for option in turn.options)
    return max(1, min(batch_size, batch_size * len(turns) * OPTION_CHARACTERS // (characters or 1)))


def _ranks(prompt: Prompt, turn: Turn, scores: Sequence[float]) -> list[int]:
    if any(map(isnan, scores)):
        place = f"dialog {prompt.dialog.id}, round {prompt.round + 1}"
        raise SeesayError(f"{place}: the model scores an option as NaN, which has no rank")
    return ranks_from_scores(turn, scores)
