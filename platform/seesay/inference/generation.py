"""Generation with continuous batching: turns join and leave between decoding steps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch

from seesay.dialog import Prompt, Turn
from seesay.inference.draft import Draft, token_limit
from seesay.inference.faults import isolating_faults
from seesay.inference.search import Decoding
from seesay.models.protocol import Decoder, DialogModel

__all__ = ["GREEDY", "Decoding", "Generator", "generate"]

GREEDY = Decoding()


class Generator:
    """Shares a decoder's slots among drafts, one for each beam."""

    def __init__(self, model: DialogModel, decoder: Decoder, slots: int, max_tokens: int) -> None:
        self.model, self.decoder, self.slots, self.max_tokens = model, decoder, slots, max_tokens
        self.drafts: dict[Draft, list[int]] = {}  # with their slots. Deleting one cancels it.
        self.on_cpu = model.device.type == "cpu"

    @property
    def room(self) -> int:
        return self.slots - sum(map(len, self.drafts.values()))

    @property
    def wants_prompts(self) -> bool:
        """Encoding is cheaper by the batch, so a backlog waits until half of the slots are free."""
        return 2 * self.room >= self.slots

    def admit(self, draft: Draft) -> None:
        taken = set(chain.from_iterable(self.drafts.values()))
        free = (slot for slot in range(self.slots) if slot not in taken)
        self.drafts[draft] = list(islice(free, draft.decoding.beams))

    @torch.no_grad()
    def step(self) -> list[Draft]:
        """Write one more token of each draft. Gives those that now have an outcome."""
        isolating_faults(self._start, [d for d in self.drafts if d.search is None], Draft.fail)
        if writing := [draft for draft in self.drafts if draft.outcome is None]:
            try:
                if self.on_cpu:
                    self._close_gaps(writing)
                self._write(writing)
            except Exception as error:  # of the decoder, whose slots may now be half written
                for draft in writing:
                    draft.fail(error)
        finished = [draft for draft in self.drafts if draft.outcome is not None]
        for draft in finished:
            del self.drafts[draft]
        return finished

    def run(self, drafts: Iterable[Draft]) -> Iterator[Draft]:
        """Takes drafts as slots come free, and gives them as they finish."""
        waiting = iter(drafts)
        joining = next(waiting, None)
        while joining or self.drafts:
            if self.wants_prompts:
                while joining and joining.decoding.beams <= self.room:
                    self.admit(joining)
                    joining = next(waiting, None)
            yield from self.step()

    def _start(self, drafts: list[Draft]) -> None:
        encoded = self.model.encode([draft.prompt for draft in drafts])
        self.decoder.start([self.drafts[draft][0] for draft in drafts], encoded)
        for draft in drafts:
            draft.start(self.decoder.end_token, self.max_tokens)

    def _close_gaps(self, drafts: list[Draft]) -> None:
        """A CPU pays for every slot up to the last in use, so move the last ones forward."""
        used = {slot for draft in drafts for slot in self.drafts[draft]}
        first = set(range(len(used)))
        if moves := dict(zip(used - first, first - used, strict=True)):
            self.decoder.fork(list(moves), list(moves.values()))
            for draft in drafts:
                self.drafts[draft] = [moves.get(slot, slot) for slot in self.drafts[draft]]

    def _write(self, drafts: list[Draft]) -> None:
        slots = [slot for draft in drafts for slot in self.drafts[draft][: len(draft.beams)]]
        start = self.decoder.start_token
        latest = [beam[-1] if beam else start for draft in drafts for beam in draft.beams]
        logits = self.decoder.step(slots, latest).split([len(draft.beams) for draft in drafts])
        forks: dict[int, int] = {}
        for draft, rows in zip(drafts, logits, strict=True):
            own = self.drafts[draft]
            try:
                parents = draft.advance(rows)
            except Exception as error:
                draft.fail(error)
            else:
                forks |= {own[n]: own[parent] for n, parent in enumerate(parents) if n != parent}
        if forks:
            self.decoder.fork(list(forks.values()), list(forks))


def generate(
    model: DialogModel,
    prompts: Iterable[Prompt],
    slots: int = 64,
    decoding: Decoding = GREEDY,
    seed_of: Callable[[Prompt], int] | None = None,
) -> list[Turn]:
    """The turns, in order. It takes prompts only as slots come free, and a beam takes a slot.

    `seed_of` gives each turn a seed of its own, in place of `decoding.seed`.
    """
    waiting = iter(prompts)
    first = list(islice(waiting, max(slots // decoding.beams, 1)))
    if not first:
        return []
    numbers: dict[Draft, int] = {}
    turns: dict[int, Turn] = {}

    def drafts() -> Iterator[Draft]:
        for number, prompt in enumerate(chain(first, waiting)):
            own = replace(decoding, seed=seed_of(prompt)) if seed_of else decoding
            numbers[draft := Draft(model, prompt, own)] = number
            yield draft

    sizes = len(first) * decoding.beams, token_limit(model, decoding)
    with _decoder(model, *sizes, keep=len(first) == 1) as decoder:
        for draft in Generator(model, decoder, *sizes).run(drafts()):
            if isinstance(draft.outcome, Exception):
                raise draft.outcome
            assert draft.outcome is not None
            turns[numbers.pop(draft)] = draft.outcome
    return [turns[number] for number in range(len(turns))]


class _Spare(dict[Any, Decoder]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Spare, ()  # a copy of the model must not decode with the original's weights


@contextmanager
def _decoder(model: DialogModel, slots: int, max_tokens: int, keep: bool) -> Iterator[Decoder]:
    """A kept decoder, with its cache and CUDA graph, stays with the model for the next call."""
    spare = vars(model).setdefault("_spare_decoder", _Spare())
    weight = next(model.parameters())
    modes = model.training, torch.is_inference_mode_enabled()
    key = slots, max_tokens, weight.data_ptr(), weight.dtype, modes
    decoder = spare.pop(key, None) or model.decoder(slots, max_tokens)
    yield decoder
    if keep:
        spare.clear()
        spare[key] = decoder
