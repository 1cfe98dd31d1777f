"""T5's tokenizer, changed so that whatever a user types stays text."""

import json
from collections.abc import Iterable, Sequence
from typing import Self

from tokenizers import Tokenizer

# The tokenizer never sees a plain space, so no text spells a piece that starts with one.
UNTYPEABLE = " "


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.start, self.end, self.question, self.answer = (
            tokenizer.token_to_id(UNTYPEABLE + name)
            for name in ("<pad>", "</s>", "<extra_id_0>", "<extra_id_1>")
        )

    @classmethod
    def adapt(cls, pretrained: Tokenizer, texts: Iterable[str] = ()) -> Self:
        """Hide the special tokens from text, and add the characters of `texts` that it lacks."""
        spec = json.loads(pretrained.to_str())
        pieces = spec["model"]["vocab"]  # [piece, log-probability]
        for special in spec["added_tokens"]:
            pieces[special["id"] : special["id"] + 1] = [[UNTYPEABLE + special["content"], 0.0]]

        characters: set[str] = set()
        for text in texts:
            characters.update(
                pretrained.normalizer.normalize_str(text)
                if not text.isascii() and pretrained.normalizer
                else text
            )
        unknown = (
            {c for c in characters if c.isprintable()} - {piece for piece, _ in pieces} - {" "}
        )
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
