"""One turn in the making: a text or, where the model first makes a call, two."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from seesay.album import after_call
from seesay.dialog import Prompt, Turn
from seesay.inference.search import BeamSearch, Decoding, OneBeam, Search
from seesay.models.protocol import DialogModel

MAX_TOKENS, MAX_TOKENS_WITH_CALLS = 64, 160


def token_limit(model: DialogModel, decoding: Decoding) -> int:
    """By default, the longest answer of its training data fits."""
    usual = MAX_TOKENS_WITH_CALLS if model.protocol else MAX_TOKENS
    return decoding.max_tokens or max(usual, model.longest_answer + 1)


class Draft:
    def __init__(
        self,
        model: DialogModel,
        prompt: Prompt,
        decoding: Decoding,
        on_text: Callable[[str], object] | None = None,
    ) -> None:
        self.model, self.prompt, self.decoding, self.on_text = model, prompt, decoding, on_text
        self.search: Search | None = None  # None until `prompt` is encoded
        self.outcome: Turn | Exception | None = None
        self.tokens, self.cut_short = 0, False
        self.first_token_at = 0.0  # by `time.monotonic`
        self._told = ""

    def start(self, end_token: int, max_tokens: int) -> None:
        kind = BeamSearch if self.decoding.beams > 1 else OneBeam
        limit = min(token_limit(self.model, self.decoding), max_tokens)
        allowed = partial(self.model.allowed, self.prompt)
        self.search = kind(self.decoding, limit, end_token, allowed)

    def fail(self, error: Exception) -> None:
        self.outcome = error

    @property
    def beams(self) -> list[list[int]]:
        return self.search.beams if self.search else []

    def advance(self, logits: Tensor) -> list[int]:
        """As `Search.advance`."""
        search = self.search
        assert search is not None
        parents = search.advance(logits)
        self.first_token_at = self.first_token_at or time.monotonic()
        if not search.beams:
            self.tokens += len(search.tokens)
            self.cut_short |= len(search.tokens) == search.limit
            turn = self.model.read(self.prompt, search.tokens)
            if self.decoding.confidence:
                turn = replace(turn, confidence=math.exp(search.log_chance))
            self._conclude(turn)
        elif self.on_text and search.tokens:
            self._tell(self.model.read(self.prompt, search.tokens))
        return parents

    def _conclude(self, turn: Turn) -> None:
        if self.decoding.run_calls:
            if not self.prompt.after_call:
                self.prompt = after_call(self.prompt, turn.call)
                if turn.answer is None:  # the reply is a second text
                    self.search = None
                    return
            call, result = self.prompt.turn.call, self.prompt.turn.result
            shown = result.memories if result else ()
            turn = replace(turn, answer=turn.answer or "", call=call, result=result, shown=shown)
        self._tell(turn)
        self.outcome = turn

    def _tell(self, turn: Turn) -> None:
        text = turn.answer or ""
        if self.on_text and text != self._told and text.startswith(self._told):
            self.on_text(text.removeprefix(self._told))
            self._told = text
