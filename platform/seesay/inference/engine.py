"""One thread that runs a model for many callers at once."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.draft import Draft
from seesay.inference.faults import isolating_faults
from seesay.inference.generation import GREEDY, Decoding, Generator
from seesay.inference.ranking import rank
from seesay.models.protocol import DialogModel, Explanation

RANK_BATCH_CHARACTERS = 32_000  # about 12 of VisDial's turns
STALL_S = 120
# After encoding new prompts, only decode for this share of the time that took. Otherwise a stream
# of new requests lets a long answer advance by just one token for each of them.
DECODING_SHARE = 0.3


class Overloaded(Exception):
    """The queue is full."""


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


@dataclass(eq=False)
class Request:
    prompt: Prompt
    options: Sequence[str] = ()
    decoding: Decoding = GREEDY
    on_text: Callable[[str], object] | None = None
    future: Future[Any] = field(default_factory=Future)  # stays pending, so it can be cancelled
    asked_at: float = field(default_factory=time.monotonic)
    queue_s: float = 0.0

    def settle(self, outcome: object) -> None:
        with suppress(InvalidStateError):  # the caller has left
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class Engine:
    """Cancelling a future frees its place in the queue, or its slots."""

    def __init__(
        self,
        model: DialogModel,
        slots: int = 16,
        max_tokens: int = 256,
        max_waiting: int = 256,
        on_step: Callable[[int], object] = lambda batch_size: None,
    ) -> None:
        self._model, self._slots, self._max_tokens = model, slots, max_tokens
        self._max_waiting, self._on_step = max_waiting, on_step
        self._generator = self._new_generator() if model.writes else None
        self._to_answer: deque[Request] = deque()
        self._to_rank: deque[Request] = deque()
        self._to_explain: deque[Request] = deque()
        self._writing: dict[Draft, Request] = {}
        self._reading: list[Request] = []  # being ranked or explained
        self._changed = threading.Condition()
        self._closed, self._admit_at = False, 0.0
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="seesay-engine", daemon=True)
        self._thread.start()

    def answer(
        self,
        prompt: Prompt,
        decoding: Decoding = GREEDY,
        on_text: Callable[[str], object] | None = None,
    ) -> Future[Answer]:
        """`on_text` gets each new piece of the reply, on the engine's thread."""
        request = Request(prompt, decoding=decoding, on_text=on_text)
        try:
            self._generator = self._generator or self._new_generator()  # or the model says why not
            for name, most in (("beams", self._slots), ("max_tokens", self._max_tokens)):
                if (asked := getattr(decoding, name) or 0) > most:
                    raise SeesayError(f"{name} can be at most {most} here, not {asked}")
        except SeesayError as error:
            request.settle(error)
            return request.future
        return self._enqueue(self._to_answer, request)

    def rank(self, prompt: Prompt, options: Sequence[str]) -> Future[Ranking]:
        return self._enqueue(self._to_rank, Request(prompt, options))

    def explain(self, prompt: Prompt) -> Future[Explanation]:
        return self._enqueue(self._to_explain, Request(prompt))

    @property
    def waiting(self) -> int:
        with self._changed:
            return len(self._to_answer) + len(self._to_rank) + len(self._to_explain)

    @property
    def running(self) -> int:
        return len(self._writing) + sum(not request.future.done() for request in self._reading)

    def healthy(self) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (since is None or time.monotonic() - since < STALL_S)

    def close(self) -> None:
        """Finish what was asked, then stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _new_generator(self) -> Generator:
        sizes = self._slots, self._max_tokens
        return Generator(self._model, self._model.decoder(*sizes), *sizes)

    def _enqueue(self, queue: deque[Request], request: Request) -> Future[Any]:
        def leave(future: Future[Any]) -> None:
            if future.cancelled():
                with self._changed, suppress(ValueError):  # it is running already
                    queue.remove(request)

        with self._changed:
            if self._closed:
                raise Overloaded("the engine is shutting down")
            if self.waiting >= self._max_waiting:
                raise Overloaded(f"{self._max_waiting} requests are already waiting")
            queue.append(request)
            self._changed.notify()
        request.future.add_done_callback(leave)
        return request.future

    @torch.no_grad()
    def _run(self) -> None:
        while self._await_work():
            if self._generator:
                self._write(self._generator)
            self._read(self._rank, self._to_rank, RANK_BATCH_CHARACTERS)
            self._read(self._explain, self._to_explain, 0)

    def _await_work(self) -> bool:
        with self._changed:
            self._busy_since = None
            self._changed.wait_for(lambda: self.waiting or self._writing or self._closed)
            self._busy_since = time.monotonic()
            return bool(self.waiting or self._writing)

    def _write(self, generator: Generator) -> None:
        for draft in [d for d, request in self._writing.items() if request.future.cancelled()]:
            del self._writing[draft], generator.drafts[draft]
        began, writing = time.monotonic(), len(self._writing)
        with self._changed:
            queue, paused = self._to_answer, writing and began < self._admit_at
            if not paused and (len(queue) <= generator.room or generator.wants_prompts):
                while queue and queue[0].decoding.beams <= generator.room:
                    request = _take(queue)
                    draft = Draft(self._model, request.prompt, request.decoding, request.on_text)
                    self._writing[draft] = request
                    generator.admit(draft)
        admitted = len(self._writing) > writing
        if self._writing:
            self._on_step(len(self._writing))
            for draft in generator.step():
                request = self._writing.pop(draft)
                request.settle(self._outcome(draft, request))
        if admitted:
            self._admit_at = (now := time.monotonic()) + DECODING_SHARE * (now - began)

    def _outcome(self, draft: Draft, request: Request) -> Answer | Exception | None:
        if not isinstance(draft.outcome, Turn):
            return draft.outcome
        try:
            read = self._model.prompt_tokens(request.prompt)
        except Exception as error:
            return error
        times = request.queue_s, draft.first_token_at - request.asked_at
        return Answer(draft.outcome, draft.tokens, read, draft.cut_short, *times)

    def _read(
        self, work: Callable[[list[Request]], None], queue: deque[Request], characters: int
    ) -> None:
        with self._changed:
            while queue and characters >= 0:
                self._reading.append(request := _take(queue))
                characters -= sum(map(len, request.options)) + 500  # its prompt costs something too
        isolating_faults(work, self._reading, Request.settle)
        self._reading = []

    def _rank(self, requests: list[Request]) -> None:
        self._on_step(len(requests))
        scores = rank(self._model, [r.prompt for r in requests], [r.options for r in requests])
        if any(math.isnan(sum(found)) for found in scores):  # NaN spreads through a packed batch
            raise SeesayError("a score is NaN: check the features and the model's weights")
        for request, found in zip(requests, scores, strict=True):
            request.settle(Ranking(found, request.queue_s))

    def _explain(self, requests: list[Request]) -> None:
        for request in requests:
            request.settle(self._model.explain(request.prompt))


def _take(queue: deque[Request]) -> Request:
    request = queue.popleft()
    request.queue_s = time.monotonic() - request.asked_at
    return request
