"""The settings that every model has."""

from dataclasses import dataclass
from typing import Literal

from seesay.errors import SeesayError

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


def refuse_if_long(text: str, tokens: int) -> None:
    if tokens > MAX_TEXT_TOKENS:
        raise SeesayError(
            f"the text {text[:40]!r}… has {tokens:,} tokens, and the limit is {MAX_TEXT_TOKENS:,}"
        )
