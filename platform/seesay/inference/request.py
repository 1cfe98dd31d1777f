"""What a caller asks of the engine, what that costs in tokens, and what it gets."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import GREEDY, Decoding
from seesay.models.protocol import DialogModel

STEP_TOKENS, STEP_PARAMETERS = 2048, 75_000_000  # Flan-T5-small reads so many in a second or two
MOST_STEP_TOKENS = 2**16
OPTION_WEIGHT = 2  # an option's token also passes the head, and costs about two of a prompt's


def tokens_for_a_step(model: DialogModel) -> int:
    """So that no request holds up the others for long. A smaller model gets through more."""
    in_proportion = STEP_TOKENS * STEP_PARAMETERS // model.parameter_count
    return min(max(STEP_TOKENS, in_proportion), MOST_STEP_TOKENS)


class Answer(NamedTuple):
    turn: Turn
    tokens: int  # those written, a call's included
    prompt_tokens: int
    cut_short: bool  # by `max_tokens`
    queue_s: float
    first_token_s: float  # from when it was asked for


class Ranking(NamedTuple):
    scores: list[float]
    queue_s: float
    prompt_tokens: int


@dataclass(eq=False)
class Request:
    prompt: Prompt
    options: Sequence[str] = ()
    decoding: Decoding = GREEDY
    on_text: Callable[[str], object] | None = None
    future: Future[Any] = field(default_factory=Future)  # stays pending, so it can be cancelled
    asked_at: float = field(default_factory=time.monotonic)
    queue_s: float = 0.0
    prompt_tokens: int = 0
    costs: list[int] = field(default_factory=list)  # of the prompt, then each option, once counted

    def settle(self, outcome: object) -> None:
        with suppress(InvalidStateError):  # the caller has left
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)

    def count(self, model: DialogModel, most: int) -> None:
        """Fills in `costs`, none of which may be over `most`."""
        if self.costs:
            return
        self.prompt_tokens = model.prompt_tokens(self.prompt)
        options = model.count_tokens(self.options) if self.options else []
        for what, tokens, limit in (
            ("the question, with its caption and history,", self.prompt_tokens, most),
            ("an option", max(options, default=0), most // OPTION_WEIGHT),
        ):
            if tokens > limit:
                raise SeesayError(f"{what} has {tokens:,} tokens, and the limit is {limit:,}")
        self.costs = [self.prompt_tokens, *(OPTION_WEIGHT * (tokens + 1) for tokens in options)]
