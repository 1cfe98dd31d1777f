"""One turn that a caller waits for: its state in the engine, and its result."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from seesay.dialog import Prompt, Steps, Turn, single_step
from seesay.inference.sampler import GREEDY, BeamSearch, Decoding, Sampler, TokenSampler
from seesay.models.interface import DialogModel, Tokens

OPTION_WEIGHT = 2  # an option's token also passes the head, and costs about two of a prompt's


@dataclass
class Completion:
    turn: Turn  # where options were ranked, with the best as its answer
    scores: list[float] = field(default_factory=list)  # of the options
    tokens: int = 0  # those generated, a call's included
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, how many the prefix cache held
    dropped_turns: int = 0
    cut_short: bool = False  # by `max_tokens`
    queue_s: float = 0.0
    first_token_s: float = 0.0  # from when it was asked for


def token_limit(model: DialogModel, decoding: Decoding) -> int:
    """By default, the longest answer of its training data fits."""
    return decoding.max_tokens or max(model.default_max_tokens, model.longest_answer + 1)


class Request:
    """The scheduler does one of its steps after another, until its future is done."""

    def __init__(
        self,
        steps: Steps,
        decoding: Decoding = GREEDY,
        on_text: Callable[[str], object] | None = None,
        explains: bool = False,  # its result is then the prompt's `Explanation`
    ) -> None:
        self.decoding, self.on_text, self.explains = decoding, on_text, explains
        self.future: Future[Any] = Future()  # stays pending, so that it can be cancelled
        self.prompt, self.options = next(steps)
        self.completion = Completion(self.prompt.turn)
        self.started = False
        self._steps, self._asked_at, self._streamed = steps, time.monotonic(), ""
        # Of the current step:
        self.tokenized: Any  # the model's `Tokenized`
        self.option_tokens: Sequence[Tokens] = ()
        self.sampler: Sampler

    @classmethod
    def of(
        cls,
        model: DialogModel,
        prompt: Prompt,
        options: Sequence[str] = (),
        decoding: Decoding = GREEDY,
        on_text: Callable[[str], object] | None = None,
    ) -> Self:
        steps = model.steps if decoding.run_calls else single_step
        return cls(steps(prompt, options), decoding, on_text)

    @property
    def option_costs(self) -> list[int]:
        return [OPTION_WEIGHT * (len(tokens) + 1) for tokens in self.option_tokens]

    @property
    def cost(self) -> int:
        """In tokens, of reading the prompt and scoring the options."""
        return self.tokenized.length + sum(self.option_costs)

    def start(self) -> None:
        """It has left the queue."""
        if not self.started:
            self.started, self.completion.queue_s = True, time.monotonic() - self._asked_at
            self.completion.prompt_tokens = self.tokenized.length
            self.completion.dropped_turns = self.tokenized.dropped_turns

    def start_sampling(self, model: DialogModel, max_tokens: int) -> None:
        kind = BeamSearch if self.decoding.beams > 1 else TokenSampler
        limit = min(token_limit(model, self.decoding), max_tokens)
        allowed = partial(model.allowed_tokens, self.prompt)
        self.sampler = kind(self.decoding, limit, model.end_token, allowed)

    def sample(self, model: DialogModel, logits: Tensor, likeliest: int) -> list[int]:
        """As `Sampler.advance`."""
        sampler, completion = self.sampler, self.completion
        parents = sampler.advance(logits, likeliest)
        completion.first_token_s = completion.first_token_s or time.monotonic() - self._asked_at
        if not sampler.beams:
            completion.tokens += len(sampler.tokens)
            completion.cut_short |= len(sampler.tokens) == sampler.limit
            turn = model.detokenize(self.prompt, sampler.tokens)
            if self.decoding.confidence:
                turn = replace(turn, confidence=math.exp(sampler.log_probability))
            self._next_step(turn)
        elif self.on_text and sampler.tokens:
            self._stream(model.detokenize(self.prompt, sampler.tokens))
        return parents

    def rank(self, scores: list[float]) -> None:
        """The best option is the answer, with its share of the probability of them all."""
        self.completion.scores, self.completion.prompt_tokens = scores, self.tokenized.length
        share, best = torch.tensor(scores, dtype=torch.float64).softmax(0).max(0)
        answer = self.options[int(best)]
        self._next_step(Turn(self.prompt.turn.question, answer, confidence=float(share)))

    def finish(self, outcome: object) -> None:
        with suppress(InvalidStateError):  # the caller has left
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)

    def _next_step(self, turn: Turn) -> None:
        try:
            self.prompt, self.options = self._steps.send(turn)
        except StopIteration as stop:
            self.completion.turn = stop.value
            self._stream(stop.value)
            self.finish(self.completion)

    def _stream(self, turn: Turn) -> None:
        text = turn.answer or ""
        if self.on_text and text != self._streamed and text.startswith(self._streamed):
            self.on_text(text.removeprefix(self._streamed))
            self._streamed = text
