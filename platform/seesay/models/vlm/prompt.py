"""A dialog as the tokens of a model's chat template, in which what users type stays text."""

import hashlib
import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from seesay.dialog import Prompt
from seesay.errors import SeesayError
from seesay.models.interface import CausalPrompt, Tokens

FIELD = "\ue000"  # stands for each text while the template is rendered
NO_TURN = -1


class Picture(NamedTuple):
    rows: np.ndarray  # [rows, width]
    tokens: np.ndarray  # negative, and drawn from its content: equal pictures are equal prefixes

    @classmethod
    def of(cls, rows: np.ndarray) -> "Picture":
        digest = hashlib.sha256(np.ascontiguousarray(rows).data).digest()
        drawn = np.frombuffer(hashlib.shake_128(digest).digest(8 * len(rows)), np.int64)
        return cls(rows, drawn | np.iinfo(np.int64).min)


@dataclass(frozen=True, eq=False, kw_only=True)
class ChatPrompt(CausalPrompt):
    pictures: list[Picture]
    turn_of: list[int]  # for each token: 0 in the caption, n in the nth turn, or else NO_TURN
    hidden: Tensor | None = None  # of the last token that has been read


class ChatTemplate:
    def __init__(self, processor: Any, tiling: dict[str, Any], context: int) -> None:
        """`context` is the most tokens that a prompt may have."""
        self.processor, self.context = processor, context
        self.tokenizer = processor.tokenizer.backend_tokenizer
        spec = json.loads(self.tokenizer.to_str())
        self._special = {token["content"]: token["id"] for token in spec["added_tokens"]}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._at_special = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        spec |= {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
        self._plain = Tokenizer.from_str(json.dumps(spec))

        # A picture's rows take the places of the image tokens, among others that frame them.
        blank, self._placeholder = Image.new("RGB", (64, 64), "grey"), processor.image_token
        made = processor(text=self._placeholder, images=blank, add_special_tokens=False, **tiling)
        self._frame = np.array(made["input_ids"][0])
        self._is_row = self._frame == self._special[self._placeholder]
        self.picture_rows = int(self._is_row.sum())

        asked = self._render([_message("user")])
        answered = self._render([_message("user"), _message("assistant")]).removeprefix(asked)
        self._lead, _, closing = answered.partition(FIELD)  # such as a space before an answer
        self.end = self._special[self._at_special.split(closing)[1]]

    def answers(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode([self._lead + text.strip() for text in texts])

    def decode(self, tokens: Tokens) -> str:
        # A character's bytes may be several tokens, of which the last is yet to come.
        return self.tokenizer.decode(list(tokens)).rstrip("\ufffd").strip()

    def prompt(self, prompt: Prompt, pictures: Sequence[Picture]) -> ChatPrompt:
        """Without the oldest turns, if it would not fit."""
        from_turn = partial(self._from_turn, prompt=prompt, pictures=pictures)
        if (whole := from_turn(0)).length > self.context:
            turns = range(prompt.round)
            first = bisect_left(turns, True, key=lambda n: from_turn(n).length <= self.context)
            whole = from_turn(first)
        if whole.length > self.context:
            raise SeesayError(
                f"the question, with its pictures, caption and system prompt, has "
                f"{whole.length:,} tokens, and the limit is {self.context:,}"
            )
        return whole

    def _from_turn(self, first: int, prompt: Prompt, pictures: Sequence[Picture]) -> ChatPrompt:
        """The pictures of the turns before it come with it, as does the caption."""
        dialog, turns = prompt.dialog, prompt.dialog.turns[first : prompt.round + 1]
        counts = [turn.new_images if pictures else 0 for turn in turns]
        if (opening := len(pictures) - sum(counts[1:])) < 0:
            raise SeesayError(f"the turns bring {sum(counts)} pictures, of {len(pictures)} given")
        counts[0] = opening
        messages = [_message("system")] if dialog.system else []
        texts = [(dialog.system, NO_TURN)] if dialog.system else []
        for number, (turn, count) in enumerate(zip(turns, counts, strict=True), first + 1):
            messages += _message("user", count), _message("assistant")
            caption = f"{dialog.caption}\n" if dialog.caption and number == first + 1 else ""
            texts += (caption + turn.question, number), ((turn.answer or "").strip(), number)
        tokens, turn_of = self._fill(self._render(messages[:-1]), texts[:-1], pictures)
        if dialog.caption:
            start, length = turn_of.index(first + 1), len(self._encode([dialog.caption])[0])
            turn_of[start : start + length] = [0] * length
        return ChatPrompt(tokens, first, pictures=list(pictures), turn_of=turn_of)

    def _fill(
        self, rendered: str, texts: Sequence[tuple[str, int]], pictures: Sequence[Picture]
    ) -> tuple[list[int], list[int]]:
        """It is cut at the special tokens before the texts go in, so they can spell none."""
        parts, to_fill, to_show = self._at_special.split(rendered), iter(texts), iter(pictures)
        plain, owners = [], []
        for part in parts[::2]:
            start, *between = part.split(FIELD)
            own = [next(to_fill) for _ in between]
            plain.append(
                start + "".join(t + rest for (t, _), rest in zip(own, between, strict=True))
            )
            owners.append(own[0][1] if own else NO_TURN)
        tokens: list[int] = []
        turn_of: list[int] = []
        for ids, owner, special in zip(
            self._encode(plain), owners, [*parts[1::2], ""], strict=True
        ):
            tokens += ids
            turn_of += [owner] * len(ids)
            if special == self._placeholder:
                frame = self._frame.copy()
                frame[self._is_row] = next(to_show).tokens
                tokens += frame.tolist()
            elif special:
                tokens.append(self._special[special])
            turn_of += [NO_TURN] * (len(tokens) - len(turn_of))
        return tokens, turn_of

    def _render(self, messages: list[dict[str, Any]]) -> str:
        asks = messages[-1]["role"] == "user"
        return self.processor.apply_chat_template(messages, add_generation_prompt=asks)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._plain.encode_batch_fast(list(texts))]


def _message(role: str, pictures: int = 0) -> dict[str, Any]:
    text = {"type": "text", "text": FIELD}
    return {"role": role, "content": [*[{"type": "image"}] * pictures, text]}
