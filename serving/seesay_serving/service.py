"""A warmed-up model that many requests share."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from seesay.assistant import Assistant
from seesay.dialog import Prompt, Turn
from seesay.inference.engine import Engine
from seesay.inference.request import Completion, Request, token_limit
from seesay.inference.sampler import GREEDY, Decoding
from seesay.vision.processor import VisualInput
from seesay_serving import schemas
from seesay_serving.albums import AlbumCall
from seesay_serving.inputs import read_visual
from seesay_serving.limits import MAX_REQUESTS, SHORT_MAX_TOKENS
from seesay_serving.metrics import ServingMetrics
from seesay_serving.schemas import AnswerReply, AnswerRequest, Question, RankReply, RankRequest

REPORT_S = 0.5  # Ray exports a gauge only if it was set since the last export
WARM_UP_TOKENS = 4


def on_a_passing_thread[T](work: Callable[..., T], *arguments: object) -> T:
    """For PyTorch's work outside the engine. A thread keeps its OpenMP threads until it ends, and
    while those outnumber the cores they all sleep between operations, which slows answers down.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()


class Asked(NamedTuple):
    visual: VisualInput
    prompt: Prompt
    unknown_words: list[str]
    waited_s: float


class Service:
    def __init__(
        self,
        assistant: Assistant,
        metrics: ServingMetrics,
        slots: int = 16,
        max_requests: int = MAX_REQUESTS,
    ) -> None:
        self.assistant, self.metrics, self.max_requests = assistant, metrics, max_requests
        self.model, self.processor = assistant.model, assistant.processor
        # New pictures queue here, where a client that leaves can still withdraw its own.
        self._vision = ThreadPoolExecutor(1, "seesay-vision")
        self._preparing, self._warm = 0, False
        self.max_tokens = max(SHORT_MAX_TOKENS, token_limit(self.model, GREEDY))
        sizes = slots, self.max_tokens, max_requests
        self.engine = Engine(self.model, *sizes, self._count_step, prefixes=assistant.prefixes)
        self._warm_up()
        self.processor.cache.on_use, self._warm = metrics.count_pictures, True

    async def answer(
        self, request: AnswerRequest, on_text: Callable[[str], object] | None = None
    ) -> AnswerReply:
        decoding = request.decoding()
        asked = await self._prepare(request)
        answer = await self._complete(
            asked, Request.of(self.model, asked.prompt, (), decoding, on_text)
        )
        self.metrics.first_token_s.observe(asked.waited_s + answer.first_token_s)
        self.metrics.generation_tokens.add(answer.tokens)
        turn = answer.turn
        return AnswerReply(
            answer=turn.answer or "",
            tokens=answer.tokens,
            prompt_tokens=answer.prompt_tokens,
            cut_short=answer.cut_short,
            dropped_turns=answer.dropped_turns,
            unknown_words=asked.unknown_words,
            call=AlbumCall.model_validate(turn.call) if turn.call else None,
            memories=list(turn.shown) if self.model.reads_albums else None,
            attention=await self._attention(asked) if request.attention else None,
        )

    async def stream(self, request: AnswerRequest) -> AsyncIterator[str | AnswerReply]:
        """Each new piece of the answer, and last the whole reply."""
        pieces, loop = asyncio.Queue[str | None](), asyncio.get_running_loop()

        def on_text(piece: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        reply = asyncio.create_task(self.answer(request, on_text))
        reply.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            yield await reply
        finally:
            reply.cancel()

    async def rank(self, request: RankRequest) -> RankReply:
        asked = await self._prepare(request)
        done = await self._complete(asked, Request.of(self.model, asked.prompt, request.options))
        ranks = np.argsort(np.negative(done.scores), stable=True).argsort() + 1
        return RankReply(
            scores=done.scores,
            ranks=ranks.tolist(),
            dropped_turns=done.dropped_turns,
            unknown_words=asked.unknown_words,
        )

    async def keep_reporting(self) -> None:
        while True:
            self.metrics.waiting.set(self._preparing + self.engine.waiting)
            self.metrics.running.set(self.engine.running)
            caches = self.processor.cache, self.assistant.prefixes
            self.metrics.cache_bytes.set(sum(cache.bytes_held for cache in caches))
            await asyncio.sleep(REPORT_S)

    async def _complete(self, asked: Asked, request: Request) -> Completion:
        done: Completion = await asyncio.wrap_future(self.engine.submit(request))
        self.metrics.queue_s.observe(asked.waited_s + done.queue_s)
        self.metrics.prompt_tokens.add(done.prompt_tokens)
        return done

    async def _prepare(self, request: Question) -> Asked:
        began = time.monotonic()

        def unpack() -> Asked | VisualInput:
            visual = read_visual(request, self.model.features)
            return visual if self.processor.must_extract(visual) else ask(visual)

        def ask(visual: VisualInput) -> Asked:
            history = [turn.turn() for turn in request.history]
            turn = Turn(request.question, new_images=request.new_images)
            prompt = self.assistant.prompt(visual, turn, history, request.caption, request.system)
            texts = request.question, request.caption, *getattr(request, "options", ())
            unknown = self.assistant.unknown_words(*texts)
            return Asked(visual, prompt, unknown, time.monotonic() - began)

        self._preparing += 1
        try:
            found = await asyncio.to_thread(unpack)
            if isinstance(found, Asked):  # a follow-up never waits behind new pictures
                return found
            return await asyncio.wrap_future(self._run_vision(ask, found))
        finally:
            self._preparing -= 1

    async def _attention(self, asked: Asked) -> schemas.Attention:
        found = await asyncio.wrap_future(self.engine.explain(asked.prompt))
        boxes = await asyncio.wrap_future(self._run_vision(self.processor.boxes, asked.visual))
        rounded = {feature: rows.round(4).tolist() for feature, rows in boxes.items()}
        maps = [
            schemas.AttentionMap(stage=stage, boxes=rounded.get(feature, []), weights=weights)
            for stage, feature, weights in found.maps
        ]
        return schemas.Attention(looks=maps, history=found.history, memories=found.memories)

    def _run_vision[T](self, work: Callable[..., T], *arguments: object) -> Future[T]:
        return self._vision.submit(on_a_passing_thread, work, *arguments)

    def _count_step(self, batch_size: int) -> None:
        if self._warm:
            self.metrics.batch_size.observe(batch_size)

    def _warm_up(self) -> None:
        prompt = self._run_vision(
            self.assistant.prompt, self.processor.blank(), "what is it?"
        ).result()
        if self.model.generates:
            self.engine.answer(prompt, Decoding(WARM_UP_TOKENS)).result()
        self.engine.rank(prompt, ["yes", "no"]).result()
