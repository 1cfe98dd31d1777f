"""The settings that every model has."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    dropout: float = 0.1
    # The baselines: "text" sees no picture, and "question" no caption or history either.
    reads: Literal["all", "text", "question"] = "all"
    # "relevance" learns the options' order from the rounds with dense annotations.
    objective: Literal["answer", "relevance"] = "answer"
