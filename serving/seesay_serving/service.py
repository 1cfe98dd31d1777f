"""A warmed-up model that many requests share."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from seesay.assistant import Assistant
from seesay.dialog import Prompt
from seesay.inference.engine import Engine
from seesay_serving.metrics import Metrics
from seesay_serving.schemas import AnswerReply, AnswerRequest, RankReply, RankRequest


class Service:
    def __init__(self, assistant: Assistant, metrics: Metrics) -> None:
        self.assistant, self.metrics = assistant, metrics
        # One picture at a time: the vision model uses every core, and a decoded one can be large.
        self._vision = ThreadPoolExecutor(1, "seesay-vision")
        blank = Image.new("RGB", (64, 64))
        assistant.answer(blank, "what is it?")
        assistant.rank(blank, "what is it?", ["yes", "no"])
        self.engine = Engine(assistant.model, on_step=metrics.batch_size.observe)

    async def answer(self, request: AnswerRequest) -> AnswerReply:
        started_at = time.monotonic()
        prompt = await self._prompt(request)
        vision_s = time.monotonic() - started_at
        answer = await asyncio.wrap_future(self.engine.answer(prompt))
        self.metrics.first_token_s.observe(vision_s + answer.first_token_s)
        if answer.tokens:  # Ray's counters refuse 0
            self.metrics.tokens.inc(answer.tokens)
        return AnswerReply(answer=answer.turn.answer or "", tokens=answer.tokens)

    async def rank(self, request: RankRequest) -> RankReply:
        prompt = await self._prompt(request)
        scores, _ = await asyncio.wrap_future(self.engine.rank(prompt, request.options))
        best_first = sorted(range(len(scores)), key=lambda option: -scores[option])
        ranks = [best_first.index(option) + 1 for option in range(len(scores))]
        return RankReply(scores=scores, ranks=ranks)

    async def _prompt(self, request: AnswerRequest) -> Prompt:
        def read() -> Prompt:
            history = [(turn.question, turn.answer) for turn in request.history]
            image = request.image_bytes()
            return self.assistant.prompt(image, request.question, history, request.caption)

        return await asyncio.wrap_future(self._vision.submit(read))
