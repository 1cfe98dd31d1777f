"""A trained model that takes pictures and text."""

from collections.abc import Sequence
from pathlib import Path

from PIL.Image import Image

from seesay.dialog import Dialog, Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import generate
from seesay.inference.ranking import rank
from seesay.models.protocol import DialogModel
from seesay.vision import Extractor, read_image

Picture = str | Path | bytes | Image
History = Sequence[tuple[str, str]]  # (question, answer), oldest first


class Assistant:
    def __init__(self, model: DialogModel) -> None:
        self.model = model
        self.extractor = Extractor(model.features, model.device)

    def answer(
        self, image: Picture, question: str, history: History = (), caption: str = ""
    ) -> str:
        (turn,) = generate(self.model, [self.prompt(image, question, history, caption)])
        return turn.answer or ""

    def rank(
        self,
        image: Picture,
        question: str,
        options: Sequence[str],
        history: History = (),
        caption: str = "",
    ) -> list[float]:
        """A score for each option. Higher is better."""
        if isinstance(options, str) or not options:
            raise SeesayError("options must be a list of one or more answers")
        return rank(self.model, [self.prompt(image, question, history, caption)], [options])[0]

    def prompt(
        self, image: Picture, question: str, history: History = (), caption: str = ""
    ) -> Prompt:
        if not question.strip():
            raise SeesayError("the question is empty")
        (features,) = self.extractor([read_image(image)])
        turns = *(Turn(asked, answered) for asked, answered in history), Turn(question)
        return Prompt(Dialog("", turns, caption=caption, features=features), len(history))
