"""All that training, evaluation and serving know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec, Prompt, Turn
from seesay.models.settings import ModelConfig


class Corpus(Protocol):
    """Training data, as a new model looks at it to fit its vocabulary and feature scales."""

    @property
    def features(self) -> Mapping[str, FeatureSpec]: ...

    def texts(self) -> Iterator[Dialog]:
        """Every dialog, without its features."""

    def sample(self, count: int) -> list[Dialog]:
        """Up to `count` dialogs with their features, the same ones every time."""


class Batch(Protocol):
    """Dialogs as tensors."""

    @property
    def targets(self) -> int:
        """How many terms the loss sums, such as answer tokens."""

    @property
    def tokens(self) -> int:
        """How many real tokens the model reads and writes."""

    def to(self, device: torch.device) -> Self: ...


class Decoder(Protocol):
    """The state of up to a fixed number of answers in the making, one in each slot."""

    start_token: int
    end_token: int

    def start(self, slots: Sequence[int], encoded: Any) -> None:
        """Begin an answer in each of `slots`, one for each encoded prompt."""

    def step(self, slots: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """Feed each slot its latest token. Gives the logits of the next: [slots, vocabulary]."""

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        """All at once, each of `slots` takes over the answer so far of its source slot."""


class Look(NamedTuple):
    """Where in a picture one stage of a model looked."""

    stage: str
    feature: str
    weights: list[float]  # one for each of the feature's rows


@dataclass(frozen=True)
class Explanation:
    """What a model attended to for one prompt. Each set of weights adds up to 1, or is empty."""

    looks: list[Look] = field(default_factory=list)
    history: list[float] = field(default_factory=list)  # the caption, then each earlier turn
    memories: dict[str, dict[int, float]] = field(default_factory=dict)  # by stage, then by id


class DialogModel(nn.Module, ABC):
    Config: ClassVar[type[ModelConfig]]  # a dataclass of JSON values: a job file's `model`

    config: Any
    features: Mapping[str, FeatureSpec]  # those that the model reads
    protocol: str | None = None  # COMET's joint, official or end-to-end; None if it makes no calls
    longest_answer = 0  # in tokens, of those that it was trained on

    @classmethod
    @abstractmethod
    def create(cls, config: Any, corpus: Corpus) -> Self:
        """A model to train on `corpus`, with pretrained weights where the config names any."""

    @classmethod
    @abstractmethod
    def restore(cls, config: Any, features: Mapping[str, FeatureSpec], folder: Path) -> Self:
        """The model that wrote `folder` with `save_assets`, ready for `load_state_dict`."""

    @abstractmethod
    def save_assets(self, folder: Path) -> None:
        """Write what `restore` needs besides config and weights, such as the tokenizer."""

    def examples(self, dialog: Dialog) -> list[Prompt]:
        """The turns that the model learns from."""
        dense = self.config.objective == "relevance"
        return [
            Prompt(dialog, n)
            for n, turn in enumerate(dialog.turns)
            if (any(turn.relevance) if dense else turn.answer is not None)
        ]

    @abstractmethod
    def collate(self, dialogs: Sequence[Dialog]) -> Batch:
        """The `examples` of `dialogs`, which must have some, on the CPU. It reads no weights."""

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """The loss in fp32, summed over `batch.targets`."""

    @abstractmethod
    def encode(self, prompts: Sequence[Prompt]) -> Any:
        """What `score` and `Decoder.start` need. Prompts of one dialog share its context."""

    @abstractmethod
    def score(self, encoded: Any, options: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each encoded prompt, a score for each of its options. Higher is better."""

    def check_trained(self) -> None:
        """Refuse to answer if the model has had only a first stage of its training."""

    @property
    def writes(self) -> bool:
        """False for a model that can only score options. Its `decoder` says why."""
        return True

    @abstractmethod
    def decoder(self, slots: int, max_tokens: int) -> Decoder: ...

    def allowed(self, prompt: Prompt, tokens: Sequence[int]) -> Sequence[int] | None:
        """The only tokens that may follow those written so far, or None if any may."""
        return None

    @abstractmethod
    def read(self, prompt: Prompt, tokens: Sequence[int]) -> Turn:
        """The turn that generated tokens spell, also when they are not yet all there.

        Its answer is None if the model must first be told what its call finds.
        """

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(text.split()) for text in texts]

    def unknown_words(self, text: str) -> list[str]:
        """Those that the model cannot tell from any other that it does not know."""
        return []

    def prompt_tokens(self, prompt: Prompt) -> int:
        """How many tokens the model reads."""
        return 0

    def dropped_turns(self, prompt: Prompt) -> int:
        """How many of the oldest turns the model has no room for."""
        return 0

    def explain(self, prompt: Prompt) -> Explanation:
        return Explanation()

    def layers(self) -> Iterable[nn.Module]:
        """The modules whose activations are worth computing twice to save memory."""
        return ()

    @cached_property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
