"""All that training, evaluation and serving know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec, Prompt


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


class DialogModel(nn.Module, ABC):
    Config: ClassVar[type]  # a dataclass of JSON values with a `dropout`: a job file's `model`

    config: Any
    features: Mapping[str, FeatureSpec]  # those that the model reads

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

    @abstractmethod
    def collate(self, dialogs: Sequence[Dialog]) -> Batch:
        """Every answered turn of `dialogs`, on the CPU. It reads no weights."""

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """The loss in fp32, summed over `batch.targets`."""

    @abstractmethod
    def encode(self, prompts: Sequence[Prompt]) -> Any:
        """What `score` and `Decoder.start` need. Prompts of one dialog share its context."""

    @abstractmethod
    def score(self, encoded: Any, options: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each encoded prompt, a score for each of its options. Higher is better."""

    @abstractmethod
    def decoder(self, slots: int, max_tokens: int) -> Decoder: ...

    @abstractmethod
    def text(self, tokens: Sequence[int]) -> str:
        """The answer that generated tokens spell."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
