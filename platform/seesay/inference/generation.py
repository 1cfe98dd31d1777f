"""Greedy generation with continuous batching: prompts join and leave between steps."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

import torch

from seesay.dialog import Prompt
from seesay.models.protocol import DialogModel

MAX_TOKENS = 64

Key = TypeVar("Key")


@dataclass
class Draft(Generic[Key]):
    """An answer in the making."""

    key: Key  # whatever the caller knows it by
    prompt: Prompt
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    first_token_at: float | None = None  # by `time.monotonic`


class Generator(Generic[Key]):
    def __init__(self, model: DialogModel, slots: int, max_tokens: int = MAX_TOKENS) -> None:
        self.model, self.slots, self.max_tokens = model, slots, max_tokens
        self.decoder = model.decoder(slots, max_tokens)
        self.drafts: dict[int, Draft[Key]] = {}  # by slot

    @property
    def room(self) -> int:
        return self.slots - len(self.drafts)

    @property
    def wants_prompts(self) -> bool:
        """Encoding is cheaper by the batch, so a backlog waits until half of the slots are free."""
        return 2 * self.room >= self.slots

    @torch.no_grad()
    def admit(self, prompts: Sequence[Prompt], keys: Sequence[Key]) -> list[Draft[Key]]:
        slots = [slot for slot in range(self.slots) if slot not in self.drafts][: len(prompts)]
        self.decoder.start(slots, self.model.encode(prompts))
        drafts = [Draft(*pair, self.max_tokens) for pair in zip(keys, prompts, strict=True)]
        self.drafts.update(zip(slots, drafts, strict=True))
        return drafts

    @torch.no_grad()
    def step(self) -> list[Draft[Key]]:
        """Write one more token of each draft. Gives those that are now finished."""
        drafts, start = dict(self.drafts), self.decoder.start_token
        latest = [draft.tokens[-1] if draft.tokens else start for draft in drafts.values()]
        chosen = self.decoder.step(list(drafts), latest).argmax(-1).tolist()
        finished = []
        for (slot, draft), token in zip(drafts.items(), chosen, strict=True):
            draft.first_token_at = draft.first_token_at or time.monotonic()
            if token != self.decoder.end_token:
                draft.tokens.append(token)
            if token == self.decoder.end_token or len(draft.tokens) == draft.max_tokens:
                finished.append(self.drafts.pop(slot))
        return finished


def generate(
    model: DialogModel, prompts: Iterable[Prompt], slots: int = 64, max_tokens: int = MAX_TOKENS
) -> list[str]:
    """The answers, in order. It takes prompts only as slots come free."""
    generator = Generator[int](model, slots, max_tokens)
    waiting = enumerate(prompts)
    answers: dict[int, str] = {}
    while True:
        if generator.wants_prompts and (joining := dict(islice(waiting, generator.room))):
            generator.admit(list(joining.values()), list(joining))
        if not generator.drafts:
            return [answers[n] for n in range(len(answers))]
        for draft in generator.step():
            answers[draft.key] = model.read(draft.prompt, draft.tokens).answer or ""
