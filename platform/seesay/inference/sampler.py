"""How the next token is chosen: greedily, by sampling, or by beam search."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seesay.errors import SeesayError

Allowed = Callable[[Sequence[int]], Sequence[int] | None]


@dataclass(frozen=True)
class Decoding:
    max_tokens: int | None = None  # by default, the model's
    beams: int = 1
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0  # samples among the likeliest tokens, which together have this probability
    seed: int | None = None
    run_calls: bool = True
    confidence: bool = False  # also give each answer's probability, at a small cost

    def __post_init__(self) -> None:
        def require(name: str, kind: Any, good: Callable[[Any], bool], wanted: str) -> None:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not good(value):
                raise SeesayError(f"{name} must be {wanted}, not {value!r}")

        require("max_tokens", int | None, lambda n: n is None or n > 0, "a whole number above 0")
        require("beams", int, lambda n: n > 0, "a whole number above 0")
        require("temperature", int | float, lambda t: 0 <= t < math.inf, "0 or more")
        require("top_p", int | float, lambda p: 0 < p <= 1, "above 0 and at most 1")
        require("seed", int | None, lambda seed: True, "a whole number")
        if self.beams > 1 and self.temperature:
            raise SeesayError("beam search does not sample: set beams to 1 or temperature to 0")


GREEDY = Decoding()


class Sampler(ABC):
    """Chooses the tokens of one text. It is done when no beam is left."""

    def __init__(self, decoding: Decoding, limit: int, end: int, allowed: Allowed) -> None:
        self.decoding, self.limit, self.end, self.allowed = decoding, limit, end, allowed
        self.beams: list[list[int]] = [[]]  # the texts that are still growing
        self.tokens: list[int] = []  # those that are certain so far, without the end token
        self.log_probability = 0.0  # of the whole text, once it is over, if `decoding.confidence`

    @abstractmethod
    def advance(self, logits: Tensor, likeliest: int | None = None) -> list[int]:
        """Takes a row for each beam, and the first row's argmax if that is known.

        Gives, for each new beam, the one that it grew from.
        """

    def _constrained(self, scores: Tensor) -> Tensor:
        for row, beam in zip(scores, self.beams, strict=True):
            if (allowed := self.allowed(beam)) is not None:
                indices = torch.tensor(allowed, dtype=torch.int64, device=row.device)
                kept = row[indices]
                row.fill_(-math.inf)[indices] = kept
        return scores


class TokenSampler(Sampler):
    def __init__(self, decoding: Decoding, limit: int, end: int, allowed: Allowed) -> None:
        super().__init__(decoding, limit, end, allowed)
        self.random = random.Random(decoding.seed)  # its own, so that neighbours change nothing

    def advance(self, logits: Tensor, likeliest: int | None = None) -> list[int]:
        (row,) = self._constrained(logits)
        if likeliest is None or self.allowed(self.tokens) is not None:
            likeliest = int(row.argmax())
        token = self._sample(row) if self.decoding.temperature else likeliest
        if self.decoding.confidence:
            self.log_probability += float(row.log_softmax(0, dtype=torch.float32)[token])
        if token != self.end:
            self.tokens.append(token)
        self.beams = [] if token == self.end or len(self.tokens) == self.limit else [self.tokens]
        return [0] * len(self.beams)

    def _sample(self, logits: Tensor) -> int:
        probabilities = ((logits - logits.max()).double() / self.decoding.temperature).softmax(0)
        if self.decoding.top_p < 1:
            ordered, order = probabilities.sort(descending=True)
            probabilities[order[ordered.cumsum(0) - ordered >= self.decoding.top_p]] = 0
        bounds = probabilities.cumsum(0)
        return int(torch.searchsorted(bounds, bounds[-1] * (1 - self.random.random())))


class BeamSearch(Sampler):
    """Finds the best mean log-probability of a token, and stops by transformers' default rule."""

    def __init__(self, decoding: Decoding, limit: int, end: int, allowed: Allowed) -> None:
        super().__init__(decoding, limit, end, allowed)
        self.totals = [0.0]  # each beam's log-probability
        self.finished: list[tuple[float, list[int]]] = []  # the best first

    def advance(self, logits: Tensor, likeliest: int | None = None) -> list[int]:
        width, length = self.decoding.beams, len(self.beams[0]) + 1
        scores = self._constrained(logits.log_softmax(-1, dtype=torch.float32))
        scores += scores.new_tensor(self.totals)[:, None]
        # At most half of these end, one for each beam.
        totals, indices = scores.flatten().topk(min(2 * width, scores.numel()))

        growing = []
        for rank, (total, index) in enumerate(zip(totals.tolist(), indices.tolist(), strict=True)):
            if total == -math.inf:
                break
            parent, token = divmod(index, scores.shape[1])
            text = self.beams[parent] + [token] * (token != self.end)
            if token != self.end and length < self.limit:
                growing.append((total, text, parent))
            elif rank < width:
                self.finished.append((total / length, text))
        self.finished = sorted(self.finished, key=lambda found: -found[0])[:width]

        to_beat = self.finished[-1][0] if len(self.finished) == width else -math.inf
        growing = growing[:width] if growing and growing[0][0] / length > to_beat else []
        self.totals = [total for total, _, _ in growing]
        self.beams = [text for _, text, _ in growing]
        if not growing:
            mean, self.tokens = self.finished[0]
            self.log_probability = mean * min(len(self.tokens) + 1, self.limit)
        return [parent for _, _, parent in growing]
