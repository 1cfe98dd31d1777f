"""Answers to many prompts at once."""

from collections.abc import Iterable

from seesay.dialog import Prompt, Turn
from seesay.inference.request import Request
from seesay.inference.sampler import GREEDY, Decoding
from seesay.inference.scheduler import complete
from seesay.models.interface import DialogModel

__all__ = ["Decoding", "generate"]


def generate(
    model: DialogModel, prompts: Iterable[Prompt], slots: int = 64, decoding: Decoding = GREEDY
) -> list[Turn]:
    """The turns, in order. Each beam takes a slot."""
    requests = (Request.of(model, prompt, decoding=decoding) for prompt in prompts)
    return [completion.turn for completion in complete(model, requests, slots)]
