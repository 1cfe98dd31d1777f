"""T5's tokenizer, changed so that whatever a user types stays text."""

import json
from collections.abc import Iterable, Sequence
from typing import Self

from tokenizers import Tokenizer

from seesay.errors import SeesayError
from seesay.models.interface import refuse_if_long

# The tokenizer never sees a plain space, so no text spells a piece that starts with one.
UNTYPEABLE = " "
PRIVATE_USE = 0xF0000  # characters that the tokenizer leaves alone


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.start, self.end = self._special("<pad>"), self._special("</s>")
        self.question, self.answer = self.sentinel(0), self.sentinel(1)  # they mark who speaks

    @classmethod
    def adapt(
        cls, pretrained: Tokenizer, texts: Iterable[str] = (), answers: Iterable[str] = ()
    ) -> Self:
        """Hide the special tokens from text, and add the characters of `texts` that it lacks.

        Those of `answers` come back as they are, where T5's own would make "m²" "m2".
        """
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
        written = sorted({character for answer in answers for character in answer} - {" ", "\r"})
        changed = [c for c in written if normalize(c) != c or not c.isprintable()]
        if substitutes := {c: chr(PRIVATE_USE + n) for n, c in enumerate(changed)}:
            pieces += [[substitute, rarest] for substitute in substitutes.values()]
            hide = [_replacing(*pair) for pair in substitutes.items()]
            show = [_replacing(*pair[::-1]) for pair in substitutes.items()]
            steps = filter(None, [*hide, spec["normalizer"]])
            spec["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
            spec["decoder"] = {"type": "Sequence", "decoders": [spec["decoder"], *show]}

        spec |= {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
        return cls(Tokenizer.from_str(json.dumps(spec)))

    def __len__(self) -> int:
        return self.tokenizer.get_vocab_size()

    def encode(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """The tokens of each distinct text."""
        distinct = list(dict.fromkeys(texts))
        encodings = self.tokenizer.encode_batch_fast([text.strip() for text in distinct])
        return {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}

    def unknown_words(self, text: str) -> list[str]:
        encoding, unknown = self.tokenizer.encode(text), self._special("<unk>")
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return [text[start:stop].strip() for token, (start, stop) in spans if token == unknown]

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = map(self.tokenizer.id_to_token, tokens)  # None for the embedding's spare rows
        typeable = [piece for piece in pieces if piece and not piece.startswith(UNTYPEABLE)]
        return self.tokenizer.decoder.decode(typeable).strip()

    def sentinel(self, number: int) -> int:
        """A special token that a user cannot forge."""
        return self._special(f"<extra_id_{number}>")

    def _special(self, name: str) -> int:
        if (token := self.tokenizer.token_to_id(UNTYPEABLE + name)) is None:
            raise SeesayError(f"the tokenizer has no {name}, so it is not Flan-T5's")
        return token


def _replacing(old: str, new: str) -> dict[str, object]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


class Sentences(dict[str, list[int]]):
    """The tokens of any text, cut at `cap`. The `expected` ones are encoded in one batch."""

    def __init__(self, vocabulary: Vocabulary, cap: int | None, expected: Iterable[str]) -> None:
        self.vocabulary, self.cap = vocabulary, cap
        self.cut: set[str] = set()
        self._add(expected)

    def __missing__(self, text: str) -> list[int]:
        self._add([text])
        return self[text]

    def _add(self, texts: Iterable[str]) -> None:
        for text, tokens in self.vocabulary.encode(texts).items():
            self[text] = tokens[: self.cap]
            refuse_if_long(text, len(self[text]))
            if len(self[text]) < len(tokens):
                self.cut.add(text)
