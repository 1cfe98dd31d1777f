"""What `seesay.load` returns: a trained model that takes pictures and text."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from seesay import CACHE_BYTES
from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.request import Completion, Request, token_limit
from seesay.inference.sampler import GREEDY, Decoding
from seesay.inference.scheduler import Scheduler
from seesay.models.interface import DialogModel
from seesay.tasks.comet.processor import AlbumProcessor
from seesay.vision.extractor import Features
from seesay.vision.image import ImageSource
from seesay.vision.processor import ImageProcessor, Media, VisualInput

History = Sequence[tuple[str, str] | Turn]  # (question, answer) or what `reply` gave, oldest first

PICTURES_AT_ONCE = 32


class Assistant:
    """Every `image` is a path, bytes or a PIL image; or features by name; or an album from
    `seesay.load_album`. A model that reads only text needs none."""

    def __init__(
        self, model: DialogModel, cache_bytes: int = CACHE_BYTES, folder: Path | None = None
    ) -> None:
        kind = AlbumProcessor if model.reads_albums else ImageProcessor
        self.model, self.processor = model, kind(model.features, model.device, cache_bytes, folder)
        self._scheduler, self._running = Scheduler(model, 0, 0), threading.Lock()

    def answer(
        self, image: Media, question: str, history: History = (), caption: str = "", **decoding: Any
    ) -> str:
        """`decoding` is any of max_tokens, beams, temperature, top_p and seed."""
        return self.reply(image, question, history, caption, **decoding).answer or ""

    def reply(
        self, image: Media, question: str, history: History = (), caption: str = "", **decoding: Any
    ) -> Turn:
        """The whole turn: for an album, with the call and the memories found."""
        prompt = self.prompt(image, question, history, caption)
        return self.complete([prompt], (), Decoding(**decoding))[0].turn

    def rank(
        self,
        image: Media,
        question: str,
        options: Sequence[str],
        history: History = (),
        caption: str = "",
    ) -> list[float]:
        """A score for each option. Higher is better."""
        if isinstance(options, str) or not options:
            raise SeesayError("options must be a list of one or more answers")
        prompt = self.prompt(image, question, history, caption)
        return self.complete([prompt], options)[0].scores

    def reply_to_each(
        self,
        images: Sequence[ImageSource],
        question: str,
        history: History = (),
        caption: str = "",
        options: Sequence[str] = (),
        **decoding: Any,
    ) -> Iterator[Turn | SeesayError]:
        """In batches: for each picture the turn with its confidence, or why it cannot be read."""
        if self.model.reads_albums or not self.processor.extractor.specs:
            raise SeesayError("this model does not answer from a picture's file alone")
        settings = Decoding(**decoding | {"confidence": True})
        for start in range(0, len(images), PICTURES_AT_ONCE):
            seen = self.processor.features_of_each(images[start : start + PICTURES_AT_ONCE])
            readable = (each for each in seen if not isinstance(each, SeesayError))
            prompts = [self.prompt(features, question, history, caption) for features in readable]
            turns = (done.turn for done in self.complete(prompts, options, settings))
            yield from (each if isinstance(each, SeesayError) else next(turns) for each in seen)

    def explain(
        self, image: Media, question: str, history: History = (), caption: str = ""
    ) -> Image:
        """A picture of the answer, and of what the model attended to."""
        visual = VisualInput.of(image)
        prompt = self.prompt(visual, question, history, caption)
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
        self, image: Media, question: str, history: History = (), caption: str = ""
    ) -> Prompt:
        if not question.strip():
            raise SeesayError("the question is empty")
        turns = *map(_turn, history), Turn(question)
        return Prompt(self.processor.dialog(VisualInput.of(image), turns, caption), len(turns) - 1)

    def complete(
        self, prompts: Sequence[Prompt], options: Sequence[str] = (), decoding: Decoding = GREEDY
    ) -> list[Completion]:
        """The scheduler is kept, with its cache and CUDA graph, while the sizes stay the same."""
        sizes = len(prompts) * decoding.beams, token_limit(self.model, decoding)
        requests = [Request.of(self.model, prompt, options, decoding) for prompt in prompts]
        with self._running:
            if sizes != (self._scheduler.runner.slots, self._scheduler.runner.max_tokens):
                self._scheduler = Scheduler(self.model, *sizes)
            return list(self._scheduler.run(requests))


def _turn(item: tuple[str, str] | Turn) -> Turn:
    match item:
        case Turn():
            return item
        case [str(question), str(answer)]:
            return Turn(question, answer)
    raise SeesayError("the history must be a list of (question, answer) pairs, or of turns")
