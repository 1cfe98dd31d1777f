"""One thread that runs a scheduler for many callers at once."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from seesay.dialog import Prompt, single_step
from seesay.inference.prefix_cache import PrefixCache
from seesay.inference.request import Completion, Request
from seesay.inference.sampler import GREEDY, Decoding
from seesay.inference.scheduler import OFFLINE_STEP_TOKENS, Scheduler
from seesay.models.interface import DialogModel, Explanation

STEP_TOKENS, STEP_PARAMETERS = 2048, 75_000_000  # Flan-T5-small reads so many in a second or two
STALL_S = 120


def tokens_for_a_step(model: DialogModel) -> int:
    """So that no request holds up the others for long. A smaller model gets through more."""
    in_proportion = STEP_TOKENS * STEP_PARAMETERS // model.parameter_count
    return min(max(STEP_TOKENS, in_proportion), OFFLINE_STEP_TOKENS)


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
        prefixes: PrefixCache | None = None,
    ) -> None:
        step_tokens = step_tokens or tokens_for_a_step(model)
        self._scheduler = Scheduler(model, slots, max_tokens, step_tokens, on_step, prefixes)
        self._model, self._max_waiting = model, max_waiting
        self._open: dict[Request, bool] = {}  # with whether the scheduler has them yet
        self._changed, self._closed = threading.Condition(), False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="seesay-engine", daemon=True)
        self._thread.start()

    def answer(
        self,
        prompt: Prompt,
        decoding: Decoding = GREEDY,
        on_text: Callable[[str], object] | None = None,
    ) -> Future[Completion]:
        """`on_text` gets each new piece of the reply, on the engine's thread."""
        return self.submit(Request.of(self._model, prompt, (), decoding, on_text))

    def rank(self, prompt: Prompt, options: Sequence[str]) -> Future[Completion]:
        return self.submit(Request(single_step(prompt, options)))

    def explain(self, prompt: Prompt) -> Future[Explanation]:
        return self.submit(Request(single_step(prompt), explains=True))

    def submit(self, request: Request) -> Future[Any]:
        def forget(_: Future[Any]) -> None:
            with self._changed:
                del self._open[request]

        with self._changed:
            if self._closed:
                raise Overloaded("the engine is shutting down")
            if self.waiting >= self._max_waiting:
                raise Overloaded(f"{self._max_waiting} requests are already waiting")
            self._open[request] = False
            request.future.add_done_callback(forget)
            self._changed.notify()
        return request.future

    @property
    def waiting(self) -> int:
        with self._changed:
            return len(self._open) - self.running

    @property
    def running(self) -> int:
        with self._changed:
            return sum(request.started for request in self._open)

    def healthy(self) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (since is None or time.monotonic() - since < STALL_S)

    def close(self) -> None:
        """Finish what was asked, then stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._busy_since = None
                if self._scheduler.idle:
                    self._changed.wait_for(lambda: self._open or self._closed)
                if self._closed and not self._open:
                    return
                self._busy_since = time.monotonic()
                for request in [request for request, added in self._open.items() if not added]:
                    self._scheduler.add(request)
                    self._open[request] = True
            self._scheduler.step()
