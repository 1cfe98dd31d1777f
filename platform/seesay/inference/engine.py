"""One thread that runs a model for many callers at once."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seesay.dialog import Prompt
from seesay.inference.generation import MAX_TOKENS, Generator
from seesay.inference.ranking import rank
from seesay.models.protocol import DialogModel

RANK_BATCH_CHARACTERS = 32_000  # about 12 of VisDial's turns
STALL_S = 120


class Overloaded(Exception):
    """The queue is full."""


class Answer(NamedTuple):
    text: str
    tokens: int
    first_token_s: float  # from when it was asked for


@dataclass
class Request:
    prompt: Prompt
    options: Sequence[str] = ()
    future: Future[Any] = field(default_factory=Future)  # stays pending, so it can be cancelled
    asked_at: float = field(default_factory=time.monotonic)

    def settle(self, outcome: object) -> None:
        with suppress(InvalidStateError):  # the caller has left
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class Engine:
    """Cancelling a future frees its place in the queue, or its slot."""

    def __init__(
        self,
        model: DialogModel,
        slots: int = 16,
        max_tokens: int = MAX_TOKENS,
        max_waiting: int = 256,
        on_step: Callable[[int], object] = lambda batch_size: None,
    ) -> None:
        self._model, self._max_waiting, self._on_step = model, max_waiting, on_step
        self._generator = Generator[Request](model, slots, max_tokens)
        self._to_answer: deque[Request] = deque()
        self._to_rank: deque[Request] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="seesay-engine", daemon=True)
        self._thread.start()

    def answer(self, prompt: Prompt) -> Future[Answer]:
        return self._enqueue(self._to_answer, Request(prompt))

    def rank(self, prompt: Prompt, options: Sequence[str]) -> Future[list[float]]:
        return self._enqueue(self._to_rank, Request(prompt, options))

    def healthy(self) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (since is None or time.monotonic() - since < STALL_S)

    def close(self) -> None:
        """Finish what was asked, then stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _enqueue(self, queue: deque[Request], request: Request) -> Future[Any]:
        with self._changed:
            if self._closed:
                raise Overloaded("the engine is shutting down")
            waiting = [*self._to_answer, *self._to_rank]
            if sum(not other.future.cancelled() for other in waiting) >= self._max_waiting:
                raise Overloaded(f"{self._max_waiting} requests are already waiting")
            queue.append(request)
            self._changed.notify()
        return request.future

    def _run(self) -> None:
        def has_work() -> bool:
            return bool(self._to_answer or self._to_rank or self._generator.drafts)

        while True:
            with self._changed:
                self._busy_since = None
                self._changed.wait_for(lambda: has_work() or self._closed)
                if not has_work():
                    return
                self._busy_since = time.monotonic()
                room = self._generator.room
                now = len(self._to_answer) <= room or self._generator.wants_prompts
                joining = _take(self._to_answer, room if now else 0, lambda request: 1)
                ranked = _take(self._to_rank, RANK_BATCH_CHARACTERS, _ranking_size)
            _isolating_faults(self._admit, joining)
            self._step()
            _isolating_faults(self._rank, ranked)

    def _admit(self, requests: list[Request]) -> None:
        self._generator.admit([request.prompt for request in requests], requests)

    def _step(self) -> None:
        drafts = self._generator.drafts
        for slot in [slot for slot, draft in drafts.items() if draft.key.future.cancelled()]:
            del drafts[slot]
        if not drafts:
            return
        self._on_step(len(drafts))
        try:
            finished = self._generator.step()
        except Exception as error:
            while drafts:
                drafts.popitem()[1].key.settle(error)
            return
        for draft in finished:
            waited_s = (draft.first_token_at or 0) - draft.key.asked_at
            text = self._model.read(draft.prompt, draft.tokens).answer or ""
            draft.key.settle(Answer(text, len(draft.tokens), waited_s))

    def _rank(self, requests: list[Request]) -> None:
        self._on_step(len(requests))
        scores = rank(self._model, [r.prompt for r in requests], [r.options for r in requests])
        for request, found in zip(requests, scores, strict=True):
            request.settle(found)


def _take(queue: deque[Request], room: int, size: Callable[[Request], int]) -> list[Request]:
    taken = []
    while queue and room > 0:
        request = queue.popleft()
        if not request.future.cancelled():
            taken.append(request)
            room -= size(request)
    return taken


def _ranking_size(request: Request) -> int:
    return sum(map(len, request.options)) + 500  # its prompt costs something too


def _isolating_faults(work: Callable[[list[Request]], None], requests: list[Request]) -> None:
    """If the batch fails, try its requests one by one, so that only the guilty fail."""
    if not requests:
        return
    try:
        work(requests)
    except Exception as error:
        if len(requests) == 1:
            requests[0].settle(error)
        else:
            for request in requests:
                _isolating_faults(work, [request])
