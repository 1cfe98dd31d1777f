"""One thread that runs a model for many callers at once."""

import math
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch

from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.draft import Draft
from seesay.inference.faults import isolating_faults
from seesay.inference.generation import GREEDY, Decoding, Generator
from seesay.inference.ranking import rank
from seesay.inference.request import Answer, Ranking, Request, tokens_for_a_step
from seesay.models.protocol import DialogModel, Explanation

GPU_FACTOR = 8  # a GPU takes so many of a CPU's steps at once
STALL_S = 120
# After encoding new prompts, only decode for this share of the time that took. Otherwise a stream
# of new requests lets a long answer advance by just one token for each of them.
DECODING_SHARE = 0.3


class Overloaded(Exception):
    """The queue is full."""


class Engine:
    """Cancelling a future frees its place in the queue, or its slots."""

    def __init__(
        self,
        model: DialogModel,
        slots: int = 16,
        max_tokens: int = 256,
        max_waiting: int = 256,
        on_step: Callable[[int], object] = lambda batch_size: None,
        step_tokens: int | None = None,
    ) -> None:
        self._model, self._slots, self._max_tokens = model, slots, max_tokens
        self._max_waiting, self._on_step = max_waiting, on_step
        self._generator = self._new_generator() if model.writes else None
        self._to_answer: deque[Request] = deque()
        self._to_rank: deque[Request] = deque()
        self._to_explain: deque[Request] = deque()
        self._writing: dict[Draft, Request] = {}
        self._reading: list[Request] = []  # being ranked or explained
        self._in_parts: deque[tuple[Request, Iterator[None]]] = deque()  # too long for one step
        self._most_tokens = step_tokens or tokens_for_a_step(model)
        self._step_tokens = self._most_tokens * (1 if model.device.type == "cpu" else GPU_FACTOR)
        self._changed = threading.Condition()
        self._closed, self._admit_at, self._read_at = False, 0.0, 0.0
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
        reading = sum(not request.future.done() for request in self._reading)
        return len(self._writing) + len(self._in_parts) + reading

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
            began = time.monotonic()
            if not self._writing or began >= self._read_at:
                self._read(self._rank, self._to_rank)
                self._rank_a_part()
                self._read(self._explain, self._to_explain)
                self._read_at = 2 * time.monotonic() - began  # answers get as much time

    def _await_work(self) -> bool:
        def has_work() -> bool:
            return bool(self.waiting or self._writing or self._in_parts)

        with self._changed:
            self._busy_since = None
            self._changed.wait_for(lambda: has_work() or self._closed)
            self._busy_since = time.monotonic()
            return has_work()

    def _one_steps_worth(
        self, queue: deque[Request], fits: Callable[[Request], bool] = lambda _: True
    ) -> Iterator[Request]:
        """From the front of `queue`: as many as a step has tokens for, or one that has more."""
        room, first = self._step_tokens, True
        while request := self._front(queue):
            refusal = self._count(request)
            if not (refusal or (fits(request) and (first or sum(request.costs) <= room))):
                return
            with self._changed:
                if self._front(queue) is not request:  # its caller has left
                    continue
                queue.popleft()
            request.queue_s = time.monotonic() - request.asked_at
            if refusal:
                request.settle(refusal)
            else:
                room, first = room - sum(request.costs), False
                yield request

    def _front(self, queue: deque[Request]) -> Request | None:
        with self._changed:
            return queue[0] if queue else None

    def _count(self, request: Request) -> Exception | None:
        """Gives the reason if no step could take it."""
        try:
            request.count(self._model, self._most_tokens)
        except Exception as error:
            return error
        return None

    def _write(self, generator: Generator) -> None:
        for draft in [d for d, request in self._writing.items() if request.future.cancelled()]:
            del self._writing[draft], generator.drafts[draft]
        began, writing = time.monotonic(), len(self._writing)
        queue, paused = self._to_answer, writing and began < self._admit_at
        if not paused and (len(queue) <= generator.room or generator.wants_prompts):
            for request in self._one_steps_worth(
                queue, lambda r: r.decoding.beams <= generator.room
            ):
                draft = Draft(self._model, request.prompt, request.decoding, request.on_text)
                self._writing[draft] = request
                generator.admit(draft)
        admitted = len(self._writing) > writing
        if self._writing:
            self._on_step(len(self._writing))
            for draft in generator.step():
                request = self._writing.pop(draft)
                request.settle(_outcome(draft, request))
        if admitted:
            self._admit_at = (now := time.monotonic()) + DECODING_SHARE * (now - began)

    def _read(self, work: Callable[[list[Request]], None], queue: deque[Request]) -> None:
        for request in self._one_steps_worth(queue):
            if sum(request.costs) > self._step_tokens:
                self._in_parts.append((request, self._rank_in_parts(request)))
            else:
                self._reading.append(request)
        isolating_faults(work, self._reading, Request.settle)
        self._reading = []

    def _rank_a_part(self) -> None:
        """The long requests take turns."""
        if not self._in_parts:
            return
        request, parts = self._in_parts[0]
        try:
            next(parts, None)
        except Exception as error:
            request.settle(error)
        if request.future.done():
            self._in_parts.popleft()
        else:
            self._in_parts.rotate(-1)

    def _rank_in_parts(self, request: Request) -> Iterator[None]:
        encoded, scores = self._model.encode([request.prompt]), list[float]()
        while (done := len(scores)) < len(request.options):
            yield
            self._on_step(1)
            fitting = bisect_right(list(accumulate(request.costs[1 + done :])), self._step_tokens)
            part = request.options[done : done + max(fitting, 1)]
            scores += self._model.score(encoded, [part])[0].tolist()
        _settle_rankings([request], [scores])

    def _rank(self, requests: list[Request]) -> None:
        self._on_step(len(requests))
        scores = rank(self._model, [r.prompt for r in requests], [r.options for r in requests])
        _settle_rankings(requests, scores)

    def _explain(self, requests: list[Request]) -> None:
        for request in requests:
            request.settle(self._model.explain(request.prompt))


def _settle_rankings(requests: Sequence[Request], scores: Sequence[list[float]]) -> None:
    if any(math.isnan(sum(found)) for found in scores):  # NaN spreads through a packed batch
        raise SeesayError("a score is NaN: check the features and the model's weights")
    for request, found in zip(requests, scores, strict=True):
        request.settle(Ranking(found, request.queue_s, request.prompt_tokens))


def _outcome(draft: Draft, request: Request) -> Answer | Exception | None:
    if not isinstance(draft.outcome, Turn):
        return draft.outcome
    times = request.queue_s, draft.first_token_at - request.asked_at
    return Answer(draft.outcome, draft.tokens, request.prompt_tokens, draft.cut_short, *times)
