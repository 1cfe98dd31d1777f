"""What `seesay.load` returns: a trained model that takes pictures and text."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from seesay import CACHE_BYTES
from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.prefix_cache import PrefixCache
from seesay.inference.request import Completion, Request, token_limit
from seesay.inference.sampler import GREEDY, Decoding
from seesay.inference.scheduler import Scheduler
from seesay.models.interface import CausalModel, DialogModel
from seesay.tasks.comet.processor import AlbumProcessor
from seesay.vision.extractor import Features
from seesay.vision.image import ImageSource
from seesay.vision.processor import ChatProcessor, ImageProcessor, Media, VisualInput

History = Sequence[tuple[str, str] | Turn]  # (question, answer) or what `reply` gave, oldest first

PICTURES_AT_ONCE = 32
PREFIX_SHARE = 0.75  # of the cache, for a model that can keep keys and values


class Assistant:
    """Every `image` is a path, bytes or a PIL image; or features by name; or an album from
    `seesay.load_album`. A model that reads only text needs none. A pretrained one also takes a
    list of pictures or None, and follows the instructions in `system`."""

    def __init__(
        self, model: DialogModel, cache_bytes: int = CACHE_BYTES, folder: Path | None = None
    ) -> None:
        kind = ChatProcessor if model.reads_chats else ImageProcessor
        kind = AlbumProcessor if model.reads_albums else kind
        self.prefixes = PrefixCache(
            int(cache_bytes * PREFIX_SHARE) * isinstance(model, CausalModel)
        )
        self.model, cache_bytes = model, cache_bytes - self.prefixes.max_bytes
        self.processor = kind(model.features, model.device, cache_bytes, folder)
        self.processor.extractor.use_dtype(next(model.parameters()).dtype)
        self._scheduler, self._running = Scheduler(model, 0, 0), threading.Lock()

    def answer(
        self,
        image: Media,
        question: str,
        history: History = (),
        caption: str = "",
        system: str = "",
        **decoding: Any,
    ) -> str:
        """`decoding` is any of max_tokens, beams, temperature, top_p and seed."""
        return self.reply(image, question, history, caption, system, **decoding).answer or ""

    def reply(
        self,
        image: Media,
        question: str,
        history: History = (),
        caption: str = "",
        system: str = "",
        **decoding: Any,
    ) -> Turn:
        """The whole turn: for an album, with the call and the memories found."""
        prompt = self.prompt(image, question, history, caption, system)
        return self.complete([prompt], (), Decoding(**decoding))[0].turn

    def rank(
        self,
        image: Media,
        question: str,
        options: Sequence[str],
        history: History = (),
        caption: str = "",
        system: str = "",
    ) -> list[float]:
        """A score for each option. Higher is better."""
        if isinstance(options, str) or not options:
            raise SeesayError("options must be a list of one or more answers")
        prompt = self.prompt(image, question, history, caption, system)
        return self.complete([prompt], options)[0].scores

    def reply_to_each(
        self,
        images: Sequence[ImageSource],
        question: str,
        history: History = (),
        caption: str = "",
        options: Sequence[str] = (),
        system: str = "",
        **decoding: Any,
    ) -> Iterator[Turn | SeesayError]:
        """In batches: for each picture the turn with its confidence, or why it cannot be read."""
        if self.model.reads_albums or not self.processor.extractor.specs:
            raise SeesayError("this model does not answer from a picture's file alone")
        settings = Decoding(**decoding | {"confidence": True})
        for start in range(0, len(images), PICTURES_AT_ONCE):
            seen = self.processor.features_of_each(images[start : start + PICTURES_AT_ONCE])
            readable = (each for each in seen if not isinstance(each, SeesayError))
            prompts = [self.prompt(each, question, history, caption, system) for each in readable]
            turns = (done.turn for done in self.complete(prompts, options, settings))
            yield from (each if isinstance(each, SeesayError) else next(turns) for each in seen)

    def explain(
        self,
        image: Media,
        question: str,
        history: History = (),
        caption: str = "",
        system: str = "",
    ) -> Image:
        """A picture of the answer, and of what the model attended to."""
        visual = VisualInput.of(image)
        if len(visual.pictures) > 1 and not visual.album:
            raise SeesayError("a figure shows one picture")
        prompt = self.prompt(visual, question, history, caption, system)
        turn = self.complete([prompt])[0].turn if self.model.generates else prompt.turn
        return self.draw(prompt, turn, visual.pictures, self.processor.boxes(visual))

    def draw(
        self, prompt: Prompt, turn: Turn, pictures: Sequence[ImageSource], boxes: Features
    ) -> Image:
        from seesay.viz.figure import draw_explanation  # slow to import, and no server needs it

        answered = prompt.following(turn.call, turn.result)
        explanation = self.model.explain(prompt)
        return draw_explanation(explanation, answered, turn.answer or "", pictures, boxes)

    def unknown_words(self, *texts: str) -> list[str]:
        """Those that the model cannot tell apart, each once."""
        found = (word for text in texts if text for word in self.model.unknown_words(text))
        return list(dict.fromkeys(found))

    def prompt(
        self,
        image: Media,
        question: str | Turn,
        history: History = (),
        caption: str = "",
        system: str = "",
    ) -> Prompt:
        turns = *map(_turn, history), Turn(question) if isinstance(question, str) else question
        if not turns[-1].question.strip():
            raise SeesayError("the question is empty")
        dialog = self.processor.dialog(VisualInput.of(image), turns, caption)
        return Prompt(replace(dialog, system=system), len(turns) - 1)

    def complete(
        self, prompts: Sequence[Prompt], options: Sequence[str] = (), decoding: Decoding = GREEDY
    ) -> list[Completion]:
        """The scheduler is kept, with its cache and CUDA graph, while the sizes stay the same."""
        sizes = len(prompts) * decoding.beams, token_limit(self.model, decoding)
        requests = [Request.of(self.model, prompt, options, decoding) for prompt in prompts]
        with self._running:
            if sizes != (self._scheduler.runner.slots, self._scheduler.runner.max_tokens):
                self._scheduler = Scheduler(self.model, *sizes, prefixes=self.prefixes)
            return list(self._scheduler.run(requests))


def _turn(item: tuple[str, str] | Turn) -> Turn:
    match item:
        case Turn():
            return item
        case [str(question), str(answer)]:
            return Turn(question, answer)
    raise SeesayError("the history must be a list of (question, answer) pairs, or of turns")
