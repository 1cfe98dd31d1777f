"""Runs a model on batches of requests, and owns its cache."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, islice, pairwise
from typing import Any

from seesay.errors import SeesayError
from seesay.inference.prefix_cache import PrefixCache
from seesay.inference.request import Request
from seesay.models.interface import Cache, CausalModel, DialogModel


class ModelRunner:
    def __init__(self, model: DialogModel, slots: int, max_tokens: int) -> None:
        self.model, self.slots, self.max_tokens = model, slots, max_tokens
        self.running: dict[Request, list[int]] = {}  # with their slots, one for each beam
        self._first_tokens: dict[int, int] = {}  # by slot, for the next decoding step
        self._on_cpu = model.device.type == "cpu"

    @cached_property
    def cache(self) -> Cache:
        return self.model.new_cache(self.slots, self.max_tokens)

    @property
    def free_slots(self) -> int:
        return self.slots - sum(map(len, self.running.values()))

    def tokenize(self, requests: list[Request]) -> None:
        prompts = self.model.tokenize([request.prompt for request in requests])
        texts = [text for request in requests for text in request.options]
        options = iter(self.model.tokenize_texts(texts) if texts else ())
        for request, tokenized in zip(requests, prompts, strict=True):
            request.tokenized = tokenized
            request.option_tokens = list(islice(options, len(request.options)))

    def prefill(self, requests: list[Request]) -> None:
        taken = set(chain(*self.running.values()))
        free = (slot for slot in range(self.slots) if slot not in taken)
        slots = {request: list(islice(free, request.decoding.beams)) for request in requests}
        firsts = [own[0] for own in slots.values()]
        tokens = self.cache.insert(firsts, self._read(requests))
        for request in requests:
            request.start_sampling(self.model, self.max_tokens)
        self._first_tokens.update(zip(firsts, tokens, strict=True))
        self.running |= slots

    def decode(self) -> list[Request]:
        """One more token of each running request. Gives those whose text has ended, or failed."""
        try:
            self._decode()
        except Exception as error:  # of the cache, whose slots may now be half written
            for request in self.running:
                request.finish(error)
        ended = [r for r in self.running if r.future.done() or not r.sampler.beams]
        for request in ended:
            del self.running[request]
        return ended

    def score(self, requests: list[Request]) -> None:
        scores = self.model.score(
            self._read(requests), [request.option_tokens for request in requests]
        )
        _rank(requests, [row.tolist() for row in scores])

    def score_in_chunks(self, request: Request, chunk_tokens: int) -> Iterator[None]:
        """It pauses after the prefill, and between chunks."""
        prefilled, scores = self._read([request]), list[float]()
        while (done := len(scores)) < len(request.options):
            yield
            fitting = bisect_right(list(accumulate(request.option_costs[done:])), chunk_tokens)
            chunk = request.option_tokens[done : done + max(fitting, 1)]
            scores += self.model.score(prefilled, [chunk])[0].tolist()
        _rank([request], [scores])

    def _read(self, requests: list[Request]) -> Any:
        return self.model.prefill([request.tokenized for request in requests])

    def _decode(self) -> None:
        beams = {request: request.sampler.beams for request in self.running}
        tokens = [
            beam[-1] if beam else self._first_tokens[own[0]]
            for request, own in self.running.items()
            for beam in beams[request]
        ]
        if self._on_cpu:
            self._compact()
        slots = [slot for r, own in self.running.items() for slot in own[: len(beams[r])]]
        logits = self.model.decode(self.cache, slots, tokens)
        likeliest = logits.argmax(1).tolist()  # at once, to wait for a GPU only once
        moves: dict[int, int] = {}
        rows = pairwise(accumulate(map(len, beams.values()), initial=0))
        for (request, own), (first, end) in zip(self.running.items(), rows, strict=True):
            try:
                parents = request.sample(self.model, logits[first:end], likeliest[first])
            except Exception as error:
                request.finish(error)
            else:
                moves |= {own[n]: own[parent] for n, parent in enumerate(parents) if n != parent}
        if moves:
            self.cache.reorder(list(moves.values()), list(moves))

    def _compact(self) -> None:
        """A CPU pays for every slot up to the last in use, so move the last ones forward."""
        used = set(chain(*self.running.values()))
        first = set(range(len(used)))
        if moves := dict(zip(used - first, first - used, strict=True)):
            self.cache.reorder(list(moves), list(moves.values()))
            for own in self.running.values():
                own[:] = [moves.get(slot, slot) for slot in own]


class CausalRunner(ModelRunner):
    """It reads only what the prefix cache lacks, and can read a prompt in chunks."""

    model: CausalModel
    cache: Any

    def __init__(
        self, model: CausalModel, slots: int, max_tokens: int, prefixes: PrefixCache
    ) -> None:
        super().__init__(model, slots, max_tokens)
        self.prefixes = prefixes

    def unread(self, request: Request) -> int:
        """The prompt's tokens that are left, once it has taken what the prefix cache holds."""
        if (prompt := request.tokenized).states is None:
            request.tokenized = replace(prompt, states=self.prefixes.get(prompt.tokens[:-1]))
            request.completion.cached_tokens = request.tokenized.known
        return prompt.length - request.tokenized.known

    def read_ahead(self, requests: list[Request], tokens: int) -> None:
        for request in requests:
            (request.tokenized,) = self.model.prefill([request.tokenized], tokens)

    def decode(self) -> list[Request]:
        slots = dict(self.running)
        ended = super().decode()
        for request in ended:  # the next question will come after this answer
            if len(slots[request]) == 1 and not request.sampler.beams:
                states = self.cache.states(slots[request][0])
                tokens = request.tokenized.tokens + request.sampler.tokens
                self.prefixes.put(tokens[: states.shape[-2]], states)
        return ended

    def _read(self, requests: list[Request]) -> Any:
        prompts = super()._read(requests)
        for request, prompt in zip(requests, prompts, strict=True):
            self.prefixes.put(prompt.tokens, prompt.states)
            request.tokenized = replace(request.tokenized, states=None)  # its caller may keep it
        return prompts


def _rank(requests: Sequence[Request], scores: Sequence[list[float]]) -> None:
    if any(math.isnan(sum(row)) for row in scores):  # NaN spreads through a packed batch
        raise SeesayError("a score is NaN: check the features and the model's weights")
    for request, row in zip(requests, scores, strict=True):
        request.rank(row)
