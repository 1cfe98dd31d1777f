"""What a model is trained for. An objective chooses turns, and makes a loss of their scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seesay.dialog import Dialog, Prompt, Turn
from seesay.errors import SeesayError
from seesay.models.crossmod import CrossMod
from seesay.models.crossmod.inputs import distinct_tokens, pack_inputs
from seesay.models.interface import DialogModel
from seesay.models.packing import Movable, concatenate


@dataclass(frozen=True)
class TrainingBatch(Movable):
    inputs: Any
    targets: int  # how many terms the loss sums
    tokens: int  # that the model reads and writes, without padding
    labels: Any = None


class Objective(nn.Module, ABC):
    needs = "answered turn"

    def __init__(self, model: DialogModel) -> None:
        super().__init__()
        self.model = model

    def learns_from(self, turn: Turn) -> bool:
        return turn.answer is not None

    def examples(self, dialog: Dialog) -> list[Prompt]:
        return [Prompt(dialog, n) for n, turn in enumerate(dialog.turns) if self.learns_from(turn)]

    def collate(self, dialogs: Sequence[Dialog]) -> TrainingBatch:
        """They must have some `examples`."""
        return self._collate(list(chain(*map(self.examples, dialogs))))

    @abstractmethod
    def _collate(self, prompts: Sequence[Prompt]) -> TrainingBatch: ...

    @abstractmethod
    def forward(self, batch: TrainingBatch) -> Tensor:
        """The loss in fp32, summed over `batch.targets`."""


class Likelihood(Objective):
    """The cross-entropy of each token of the answers."""

    def _collate(self, prompts: Sequence[Prompt]) -> TrainingBatch:
        inputs = self.model.collate(prompts)
        return TrainingBatch(inputs, inputs.target_tokens, inputs.tokens)

    def forward(self, batch: TrainingBatch) -> Tensor:
        return -self.model(batch.inputs).sum()


class Relevance(Objective):
    """The cross-entropy from the options' relevances to the softmax of their scores."""

    needs = "dense annotation"

    def learns_from(self, turn: Turn) -> bool:
        return any(self._relevances(turn))

    def _relevances(self, turn: Turn) -> Sequence[float]:
        return turn.relevance

    def _collate(self, prompts: Sequence[Prompt]) -> TrainingBatch:
        inputs = self.model.collate(prompts, [prompt.turn.options for prompt in prompts])
        shares = [torch.tensor(r) / sum(r) for r in (self._relevances(p.turn) for p in prompts)]
        return TrainingBatch(inputs, len(prompts), inputs.tokens, shares)

    def forward(self, batch: TrainingBatch) -> Tensor:
        scores = self.model(batch.inputs).split([len(shares) for shares in batch.labels])
        pairs = zip(scores, batch.labels, strict=True)
        return -torch.stack([s.log_softmax(0) @ shares.to(s.device) for s, shares in pairs]).sum()


class NPair(Relevance):
    """For a model that only ranks: the answer is the one relevant option."""

    needs = Objective.needs

    def examples(self, dialog: Dialog) -> list[Prompt]:
        for number, turn in enumerate(dialog.turns, 1):
            if turn.answer is not None and turn.answer not in turn.options:
                raise SeesayError(
                    f"dialog {dialog.id}, turn {number} has no options with its answer among "
                    "them, and the discriminative decoder learns from those: give every answered "
                    "turn options, or set model.decoder=generative"
                )
        return super().examples(dialog)

    def learns_from(self, turn: Turn) -> bool:
        return turn.answer is not None

    def _relevances(self, turn: Turn) -> Sequence[float]:
        right = turn.options.index(turn.answer)
        return [float(n == right) for n in range(len(turn.options))]


class Alignment(Objective):
    """Cross-modulation's first stage, without T5's layers: the mean of the queries is a bag of the
    answer's words, in T5's embedding space. T5 then has only to copy them."""

    model: CrossMod

    def _collate(self, prompts: Sequence[Prompt]) -> TrainingBatch:
        tokenized = self.model.tokenize(prompts, self.model.config.max_sentence_tokens)
        inputs, segment_ids = pack_inputs(tokenized, self.model.grid)
        answers = [each.target() for each in tokenized]
        classes, index = distinct_tokens(inputs.words, tokens := concatenate(answers))
        rows = torch.repeat_interleave(torch.tensor([len(answer) for answer in answers]))
        labels = _BagsOfWords(classes, rows, index[tokens])
        return TrainingBatch(inputs, len(tokens), len(segment_ids) + len(tokens), labels)

    def forward(self, batch: TrainingBatch) -> Tensor:
        model, bags = self.model, batch.labels
        prefix, _ = model.modulate(batch.inputs, model.t5.embedding(batch.inputs.words))
        means = prefix.unflatten(0, (-1, model.config.queries)).mean(dim=1) / model.prefix_scale
        logits = means @ F.normalize(model.t5.embedding(bags.classes)).T
        return F.cross_entropy(logits.float()[bags.prompts], bags.words, reduction="sum")


@dataclass(frozen=True)
class _BagsOfWords(Movable):
    classes: Tensor  # the distinct tokens of the batch
    prompts: Tensor  # for each token of each answer
    words: Tensor  # and its index in `classes`


def objective_for(model: DialogModel) -> Objective:
    if model.config.objective == "relevance":
        return Relevance(model)
    if isinstance(model, CrossMod) and model.config.align:
        return Alignment(model)
    return Likelihood(model) if model.generates else NPair(model)
