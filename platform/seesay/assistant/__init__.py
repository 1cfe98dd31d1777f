"""A trained model that takes pictures and text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from seesay import CACHE_BYTES
from seesay.album import after_call, mentioned
from seesay.assistant.sight import Sight
from seesay.assistant.subject import About, Subject
from seesay.dialog import Dialog, Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import Decoding, generate
from seesay.inference.ranking import choice, rank
from seesay.models.protocol import DialogModel
from seesay.vision.image import ImageSource

History = Sequence[tuple[str, str] | Turn]  # (question, answer) or what `reply` gave, oldest first

PICTURES_AT_ONCE = 32
CALL_ONLY = Decoding(run_calls=False)


class Assistant:
    """Every `image` is a path, bytes or a PIL image; or features by name; or an album from
    `seesay.load_album`. A model that reads only text needs none."""

    def __init__(
        self, model: DialogModel, cache_bytes: int = CACHE_BYTES, folder: Path | None = None
    ) -> None:
        self.model = model
        self.sight = Sight(model, cache_bytes, folder)
        self.extractor = self.sight.extractor

    def answer(
        self, image: About, question: str, history: History = (), caption: str = "", **decoding: Any
    ) -> str:
        """`decoding` is any of max_tokens, beams, temperature, top_p and seed."""
        return self.reply(image, question, history, caption, **decoding).answer or ""

    def reply(
        self, image: About, question: str, history: History = (), caption: str = "", **decoding: Any
    ) -> Turn:
        """The whole turn: for an album, with the call and the memories found."""
        return self._write(self.prompt(image, question, history, caption), Decoding(**decoding))

    def rank(
        self,
        image: About,
        question: str,
        options: Sequence[str],
        history: History = (),
        caption: str = "",
    ) -> list[float]:
        """A score for each option. Higher is better."""
        if isinstance(options, str) or not options:
            raise SeesayError("options must be a list of one or more answers")
        prompt = self.prompt(image, question, history, caption)
        if self.model.protocol:  # the options are replies to what its own call finds
            prompt = after_call(prompt, self._write(prompt, CALL_ONLY).call)
        return rank(self.model, [prompt], [options])[0]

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
        if self.model.protocol or not self.extractor.specs:
            raise SeesayError("this model does not answer from a picture's file alone")
        writing = Decoding(**decoding | {"confidence": True})
        for start in range(0, len(images), PICTURES_AT_ONCE):
            seen = self.sight.features_of_each(images[start : start + PICTURES_AT_ONCE])
            readable = (each for each in seen if not isinstance(each, SeesayError))
            prompts = [self.prompt(features, question, history, caption) for features in readable]
            if options and prompts:
                scores = rank(self.model, prompts, [options] * len(prompts))
                turns = iter([choice(question, options, row) for row in scores])
            else:
                turns = iter(generate(self.model, prompts, decoding=writing))
            yield from (each if isinstance(each, SeesayError) else next(turns) for each in seen)

    def explain(
        self, image: About, question: str, history: History = (), caption: str = ""
    ) -> Image:
        """A picture of the answer, and of what the model attended to."""
        from seesay.pictures import draw_explanation  # slow to import, and no server needs it

        subject = Subject.of(image)
        prompt = self.prompt(subject, question, history, caption)
        answer = self._write(prompt, Decoding()).answer if self.model.writes else ""
        explanation, boxes = self.model.explain(prompt), self.sight.boxes(subject)
        return draw_explanation(
            explanation, prompt, answer or "", subject.picture, boxes, subject.photos
        )

    def unknown_words(self, *texts: str) -> list[str]:
        """Those that the model cannot tell apart, each once."""
        found = (word for text in texts if text for word in self.model.unknown_words(text))
        return list(dict.fromkeys(found))

    def prompt(
        self, image: About, question: str, history: History = (), caption: str = ""
    ) -> Prompt:
        if not question.strip():
            raise SeesayError("the question is empty")
        subject, earlier = Subject.of(image), list(map(_turn, history))
        album = subject.album if self.model.protocol else None
        if album and (unknown := set(mentioned(earlier)) - {m.id for m in album.memories}):
            raise SeesayError(f"the history names memory {min(unknown)}, which the album lacks")
        turns, features = (*earlier, Turn(question)), self.sight.features(subject)
        dialog = Dialog("", turns, caption=caption, features=features, album=album)
        return Prompt(dialog, len(earlier))

    def _write(self, prompt: Prompt, decoding: Decoding) -> Turn:
        return generate(self.model, [prompt], decoding=decoding)[0]


def _turn(item: tuple[str, str] | Turn) -> Turn:
    match item:
        case Turn():
            return item
        case [str(question), str(answer)]:
            return Turn(question, answer)
    raise SeesayError("the history must be a list of (question, answer) pairs, or of turns")
