"""Continuous batching: requests join and leave the model's batch between its steps."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

import torch

from seesay.errors import SeesayError
from seesay.inference.prefix_cache import PrefixCache
from seesay.inference.request import OPTION_WEIGHT, Completion, Request, token_limit
from seesay.inference.runner import CausalRunner, ModelRunner
from seesay.models.interface import MAX_TEXT_TOKENS, CausalModel, DialogModel

OFFLINE_STEP_TOKENS = 2**16  # with no one waiting, only memory bounds a step
GPU_FACTOR = 8  # a GPU takes so many of a CPU's steps at once
CHUNKS_IN_A_STEP = 4  # a long prompt's chunks are shorter, since each sees all before it
# After a prefill, only decode for this share of the time that it took. Otherwise a stream of new
# requests lets a long answer advance by just one token for each of them.
DECODING_SHARE = 0.3


class Scheduler:
    """For one thread. With `step_tokens`, no request holds up the others for longer than so many
    take. Without, it goes for throughput, and its batches do not depend on the clock."""

    def __init__(
        self,
        model: DialogModel,
        slots: int,
        max_tokens: int,
        step_tokens: int | None = None,
        on_step: Callable[[int], object] = lambda batch_size: None,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.runner, self._on_step = ModelRunner(model, slots, max_tokens), on_step
        self._longest_prompt = step_tokens or OFFLINE_STEP_TOKENS
        self._longest_option = step_tokens // OPTION_WEIGHT if step_tokens else MAX_TEXT_TOKENS
        self._step_tokens = self._longest_prompt * (1 if model.device.type == "cpu" else GPU_FACTOR)
        if isinstance(model, CausalModel):
            self.runner = CausalRunner(model, slots, max_tokens, prefixes or PrefixCache())
            self._longest_prompt = OFFLINE_STEP_TOKENS
        self._decoding_share = DECODING_SHARE if step_tokens else 0
        self._new: list[Request] = []  # not yet tokenized
        self._to_generate: deque[Request] = deque()
        self._to_score: deque[Request] = deque()
        self._chunked: deque[tuple[Request, Iterator[None]]] = deque()  # too long for one step
        self._prefill_at = self._score_at = 0.0

    def add(self, request: Request) -> None:
        self._new.append(request)

    @property
    def waiting(self) -> int:
        return len(self._new) + len(self._to_generate) + len(self._to_score)

    @property
    def idle(self) -> bool:
        return not (self.waiting or self._chunked or self.runner.running)

    @torch.no_grad()
    def step(self) -> None:
        for request in [r for r in self.runner.running if r.future.done()]:  # its caller has left
            del self.runner.running[request]
        self._enqueue_new()
        self._generate()
        began = time.monotonic()
        if not self.runner.running or began >= self._score_at:
            self._score()
            self._score_at = 2 * time.monotonic() - began  # decoding gets as much time

    def run(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """In order. It takes requests only as fast as it works them off."""
        requests, taken = iter(requests), deque[Request]()
        try:
            while True:
                for request in islice(requests, max(self.runner.slots - self.waiting, 0)):
                    taken.append(request)
                    self.add(request)
                if not taken:
                    return
                self.step()
                while taken and taken[0].future.done():
                    yield taken.popleft().future.result()
        finally:
            for request in taken:
                request.future.cancel()

    def _enqueue_new(self) -> None:
        new, self._new = [request for request in self._new if not request.future.done()], []
        _isolating_faults(self.runner.tokenize, new)
        for request in (request for request in new if not request.future.done()):
            queue = self._to_score if request.options or request.explains else self._to_generate
            if error := self._refusal(request):
                request.finish(error)
            elif request.started:  # a later step of its turn
                queue.appendleft(request)
            else:
                queue.append(request)

    def _refusal(self, request: Request) -> SeesayError | None:
        prompt, option = request.tokenized.length, max(map(len, request.option_tokens), default=0)
        for what, tokens, limit in (
            ("the question, with its caption and history,", prompt, self._longest_prompt),
            ("an option", option, self._longest_option),
        ):
            if tokens > limit:
                return SeesayError(f"{what} has {tokens:,} tokens, and the limit is {limit:,}")
        for name, most in ("beams", self.runner.slots), ("max_tokens", self.runner.max_tokens):
            if (asked := getattr(request.decoding, name) or 0) > most:
                return SeesayError(f"{name} can be at most {most} here, not {asked}")
        return None

    def _admit(self, queue: deque[Request], slots: float = float("inf")) -> list[Request]:
        """From the front: as many as a step has tokens and slots for, or one that costs more."""
        admitted: list[Request] = []
        tokens = self._step_tokens
        while queue:
            if not (request := queue[0]).future.done():
                tokens, slots = tokens - request.cost, slots - request.decoding.beams
                if slots < 0 or (admitted and tokens < 0) or self._reads_ahead(request, admitted):
                    break
                request.start()
                admitted.append(request)
            queue.popleft()
        return admitted

    def _reads_ahead(self, request: Request, admitted: list[Request]) -> bool:
        """Whether its prompt is too long for now. If it is first in line, a chunk is then read."""
        runner, chunk = self.runner, self._step_tokens // CHUNKS_IN_A_STEP
        if not isinstance(runner, CausalRunner) or runner.unread(request) <= chunk:
            return False
        if not admitted:
            _isolating_faults(partial(runner.read_ahead, tokens=chunk), [request])
        return True

    def _generate(self) -> None:
        runner, began, admitted = self.runner, time.monotonic(), []
        # Prefill is cheaper by the batch, so a backlog waits until half of the slots are free.
        enough_slots = runner.free_slots >= min(len(self._to_generate), runner.slots / 2)
        if enough_slots and not (runner.running and began < self._prefill_at):
            admitted = self._admit(self._to_generate, runner.free_slots)
            _isolating_faults(runner.prefill, admitted)
        if runner.running:
            self._on_step(len(runner.running))
            self._new += [request for request in runner.decode() if not request.future.done()]
        if admitted:
            self._prefill_at = (now := time.monotonic()) + self._decoding_share * (now - began)

    def _score(self) -> None:
        batch = []
        for request in self._admit(self._to_score):
            if request.explains:
                _isolating_faults(self._explain, [request])
            elif request.cost > self._step_tokens:
                chunks = self.runner.score_in_chunks(request, self._step_tokens)
                self._chunked.append((request, chunks))
            else:
                batch.append(request)
        if batch:
            self._on_step(len(batch))
            _isolating_faults(self.runner.score, batch)
        self._chunked = deque(pair for pair in self._chunked if not pair[0].future.done())
        if self._chunked:  # the long requests take turns
            request, chunks = self._chunked.popleft()
            self._on_step(1)
            _isolating_faults(lambda _: next(chunks, None), [request])
            if not request.future.done():
                self._chunked.append((request, chunks))

    def _explain(self, requests: list[Request]) -> None:
        for request in requests:
            request.finish(self.runner.model.explain(request.prompt))


def complete(model: DialogModel, requests: Iterable[Request], slots: int) -> Iterator[Completion]:
    """On a scheduler that is no larger than they need. They differ at most in their seeds."""
    requests = iter(requests)
    if first := list(islice(requests, max(slots, 1))):
        beams, limit = first[0].decoding.beams, token_limit(model, first[0].decoding)
        scheduler = Scheduler(model, beams * min(len(first), max(slots // beams, 1)), limit)
        yield from scheduler.run(chain(first, requests))


def _isolating_faults(work: Callable[[list[Request]], object], batch: list[Request]) -> None:
    """If the batch fails, try its requests one by one, so that only the guilty fail."""
    try:
        if batch:
            work(batch)
    except Exception as error:
        if len(batch) == 1:
            batch[0].finish(error)
        else:
            for request in batch:
                _isolating_faults(work, [request])
