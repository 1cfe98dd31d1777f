"""All that training, evaluation and serving know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec, Prompt, Steps, Turn, single_step
from seesay.errors import SeesayError
from seesay.models.packing import Movable

Tokens = Sequence[int]

MAX_TEXT_TOKENS = 2048  # of one caption, question, answer or option


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    dropout: float = 0.1
    # The baselines: "text" sees no picture, and "question" no caption or history either.
    reads: Literal["all", "text", "question"] = "all"
    # "relevance" learns the options' order from the rounds with dense annotations.
    objective: Literal["answer", "relevance"] = "answer"

    @property
    def caps(self) -> dict[str, int | None]:
        """Where training cuts a caption, a question and an answer. Answering cuts nothing."""
        return dict.fromkeys(("caption", "question", "answer"))

    @property
    def features_to_prepare(self) -> list[str]:
        """Those that a job extracts if it names none. With none here, its task chooses."""
        return []


def refuse_if_long(text: str, tokens: int) -> None:
    if tokens > MAX_TEXT_TOKENS:
        raise SeesayError(
            f"the text {text[:40]!r}… has {tokens:,} tokens, and the limit is {MAX_TEXT_TOKENS:,}"
        )


class Corpus(Protocol):
    """Training data, as a new model looks at it to fit its vocabulary and feature scales."""

    @property
    def features(self) -> Mapping[str, FeatureSpec]: ...

    def texts(self) -> Iterator[Dialog]:
        """Every dialog, without its features."""

    def sample(self, count: int) -> list[Dialog]:
        """Up to `count` dialogs with their features, the same ones every time."""


@dataclass(frozen=True)
class Batch[Inputs, Candidates](Movable):
    inputs: Inputs
    candidates: Candidates
    target_tokens: int  # of all candidates
    tokens: int  # all that the model reads and writes, without padding


class Tokenized(Protocol):
    """A prompt as a model's tokens."""

    @property
    def length(self) -> int: ...

    @property
    def dropped_turns(self) -> int:
        """The oldest ones, which do not fit in the model's context."""


class Cache(Protocol):
    """Decoding state, such as keys and values, in a fixed number of slots. The engine owns it."""

    def insert(self, slots: Sequence[int], prefilled: Any) -> Tokens:
        """Put each prompt of a `prefill` into its slot. Gives the token that each decodes first:
        a start token or, in a decoder-only model, the last of the prompt."""

    def reorder(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        """All at once, each of `slots` takes over the state of its source slot."""


class AttentionMap(NamedTuple):
    stage: str
    feature: str
    weights: list[float]  # one for each of the feature's rows


@dataclass(frozen=True)
class Explanation:
    """What a model attended to for one prompt. Each set of weights adds up to 1, or is empty."""

    maps: list[AttentionMap] = field(default_factory=list)
    history: list[float] = field(default_factory=list)  # the caption, then each earlier turn
    memories: dict[str, dict[int, float]] = field(default_factory=dict)  # by stage, then by id


def shares(weights: Tensor) -> list[float]:
    """Scaled to add up to 1, which in bf16 even a softmax misses."""
    return nn.functional.normalize(weights.double().flatten(), p=1, dim=0, eps=1e-300).tolist()


class DialogModel(nn.Module, ABC):
    Config: ClassVar[type[ModelConfig]]  # a dataclass of JSON values: a job file's `model`

    config: Any
    features: Mapping[str, FeatureSpec]  # those that the model reads
    end_token: int
    generates = True  # or it can only score options, and its `new_cache` says why
    reads_albums = False
    reads_chats = False  # with a system prompt, and any number of pictures
    borrowed: frozenset[str] = frozenset()  # weights that `restore` takes from a pretrained model
    default_max_tokens = 64
    longest_answer = 0  # in tokens, of those that it was trained on

    @classmethod
    @abstractmethod
    def create(cls, config: Any, corpus: Corpus) -> "DialogModel":
        """A model to train on `corpus`, with pretrained weights where the config names any."""

    @classmethod
    @abstractmethod
    def restore(
        cls, config: Any, features: Mapping[str, FeatureSpec], folder: Path
    ) -> "DialogModel":
        """The model that wrote `folder` with `save_assets`, ready for `load_state_dict`."""

    @abstractmethod
    def save_assets(self, folder: Path) -> None:
        """Write what `restore` needs besides config and weights, such as the tokenizer."""

    # Training. `training/objectives.py` makes a loss of the scores.

    @abstractmethod
    def collate(
        self, prompts: Sequence[Prompt], options: Sequence[Sequence[str]] | None = None
    ) -> Batch[Any, Any]:
        """On the CPU, reading no weights. A prompt's candidates are its options, or its answer."""

    @abstractmethod
    def forward(self, batch: Batch[Any, Any]) -> Tensor:
        """Each candidate's score in fp32. If the model generates, that is its log-likelihood."""

    def checkpointed_layers(self) -> Iterable[nn.Module]:
        """The modules whose activations are worth computing twice to save memory."""
        return ()

    # Inference

    @abstractmethod
    def tokenize(self, prompts: Sequence[Prompt]) -> Sequence[Tokenized]: ...

    @abstractmethod
    def tokenize_texts(self, texts: Sequence[str]) -> Sequence[Tokens]:
        """Each as an option or an answer, whole and without the end token."""

    @abstractmethod
    def detokenize(self, prompt: Prompt, tokens: Tokens) -> Turn:
        """The turn that generated tokens spell, also when they are not yet all there."""

    @abstractmethod
    def prefill(self, prompts: Sequence[Any]) -> Any:
        """Read tokenized prompts. `score` and `Cache.insert` take the result."""

    @abstractmethod
    def score(self, prefilled: Any, options: Sequence[Sequence[Tokens]]) -> Sequence[Tensor]:
        """For each prompt, a score for each of its options. Higher is better."""

    @abstractmethod
    def new_cache(self, slots: int, max_tokens: int) -> Cache: ...

    @abstractmethod
    def decode(self, cache: Any, slots: Sequence[int], tokens: Tokens) -> Tensor:
        """Feed each slot its latest token. Gives the logits of the next: [slots, vocabulary]."""

    def allowed_tokens(self, prompt: Prompt, tokens: Tokens) -> Tokens | None:
        """The only ones that may follow `tokens`, or None if any may."""
        return None

    def steps(self, prompt: Prompt, options: Sequence[str] = ()) -> Steps:
        """A model that calls tools takes several for a turn."""
        return single_step(prompt, options)

    def capture_graphs(self) -> None:
        """Called once on a GPU, when the weights will neither change nor move again."""

    def check_trained(self) -> None:
        """Refuse to answer if the model has had only a first stage of its training."""

    def unknown_words(self, text: str) -> list[str]:
        """Those that the model cannot tell from any other that it does not know."""
        return []

    def explain(self, prompt: Prompt) -> Explanation:
        return Explanation()

    @cached_property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


@dataclass(frozen=True, eq=False)
class CausalPrompt:
    tokens: list[int]
    dropped_turns: int
    states: Tensor | None = None  # [..., known, D]: the keys and values of its first tokens

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def known(self) -> int:
        return 0 if self.states is None else self.states.shape[-2]


class CausalModel(DialogModel):
    """A token's keys and values depend only on those before it, so the engine keeps prefixes, and
    reads a long prompt in chunks. It has `CausalPrompt`s, and its cache has `states(slot)`.
    """

    @abstractmethod
    def prefill(self, prompts: Sequence[Any], most_tokens: int | None = None) -> Sequence[Any]:
        """The prompts, with the states of so many more tokens: by default, of all."""
