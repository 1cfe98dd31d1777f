"""T5's tokenizer, changed so that whatever a user types stays text."""

import json
from collections.abc import Iterable, Sequence
from typing import Self

from tokenizers import Tokenizer

from seesay.errors import SeesayError

# The tokenizer never sees a plain space, so no text spells a piece that starts with one.
UNTYPEABLE = " "


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.start, self.end = self._special("<pad>"), self._special("</s>")
        # These mark who speaks, in one token that a user cannot forge.
        self.question, self.answer = self._special("<extra_id_0>"), self._special("<extra_id_1>")

    @classmethod
    def adapt(cls, pretrained: Tokenizer, texts: Iterable[str] = ()) -> Self:
        """Hide the special tokens from text, and add the characters of `texts` that it lacks."""
        spec = json.loads(pretrained.to_str())
        pieces = spec["model"]["vocab"]  # [piece, log-probability]
        for special in spec["added_tokens"]:
            pieces[special["id"] : special["id"] + 1] = [[UNTYPEABLE + special["content"], 0.0]]

        normalize = pretrained.normalizer.normalize_str if pretrained.normalizer else str
        characters: set[str] = set()
        for text in texts:
            characters.update(text if text.isascii() else normalize(text))
        unknown = set(filter(str.isprintable, characters)) - {" ", *(piece for piece, _ in pieces)}
        rarest = min(score for _, score in pieces)
        pieces += [[character, rarest] for character in sorted(unknown)]

        spec |= {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
        return cls(Tokenizer.from_str(json.dumps(spec)))

    def __len__(self) -> int:
        return self.tokenizer.get_vocab_size()

    def encode(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """The tokens of each distinct text."""
        distinct = list(dict.fromkeys(texts))
        encodings = self.tokenizer.encode_batch_fast([text.strip() for text in distinct])
        return {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = map(self.tokenizer.id_to_token, tokens)  # None for the embedding's spare rows
        typeable = [piece for piece in pieces if piece and not piece.startswith(UNTYPEABLE)]
        return self.tokenizer.decoder.decode(typeable).strip()

    def _special(self, name: str) -> int:
        if (token := self.tokenizer.token_to_id(UNTYPEABLE + name)) is None:
            raise SeesayError(f"the tokenizer has no {name}, so it is not Flan-T5's")
        return token
