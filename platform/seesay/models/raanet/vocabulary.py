"""RAA-Net's words: those that the training text uses often enough, and how answers spell them."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import regex

from seesay.dialog import Dialog

# `split` breaks these names up, so no text can spell one.
SPECIAL = ("<unk>", "<start>", "<end>")
UNKNOWN, START, END = range(len(SPECIAL))

# In scripts that put no spaces between words, each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTERS = rf"[\w--[{_UNSPACED}]]+"  # here \w has the marks of Indic scripts, as `re`'s has not
WORD = regex.compile(rf"(\s*+)({_LETTERS}(?:['-]{_LETTERS})*|\X)", regex.VERSION1)

Sentence = tuple[str, ...]


class Vocabulary:
    """Text is read in lower case. An answer's word that has capitals, or something other than a
    space before it, has an entry of its own, in brackets: "3.5 KG" is `3` `[.]` `[5]` `[ KG]`.
    """

    def __init__(self, words: Sequence[str], spellings: Mapping[str, str] | None = None) -> None:
        self.words = list(words)
        self.spellings = dict(spellings or {})  # for words that no answer has in their plain form
        self._tokens = {word: token for token, word in enumerate(words)}

    @classmethod
    def fit(cls, dialogs: Iterable[Dialog], min_count: int, spelled: bool = True) -> Self:
        texts, answers = Counter[str](), Counter[str]()  # most recur, and are split only once
        for dialog in dialogs:
            texts.update([dialog.caption, *(turn.question for turn in dialog.turns)])
            answers.update(turn.answer or "" for turn in dialog.turns)
        counts = Counter[str]()
        for text, times in (texts + answers).items():
            for word in cls.split(text):
                counts[word] += times
        words = sorted(word for word, count in counts.items() if count >= min_count)

        written: dict[str, Counter[str]] = defaultdict(Counter)
        for text, times in answers.items() if spelled else ():
            for word, entry in _spelled(text):
                if counts[word] >= min_count:
                    written[word][entry] += times
        entries = sorted({entry for seen in written.values() for entry in seen} - set(words))
        usual = {w: seen.most_common(1)[0][0] for w, seen in written.items() if w not in seen}
        return cls([*SPECIAL, *words, *entries], usual)

    @staticmethod
    def from_json(text: bytes) -> "Vocabulary":
        stored = json.loads(text)
        return PlainVocabulary(stored) if isinstance(stored, list) else Vocabulary(**stored)

    def to_json(self) -> str:
        return json.dumps(self._stored(), indent=0)

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: str) -> bool:
        return word in self._tokens

    @property
    def plain_words(self) -> list[str]:
        return [word for word in self.words[len(SPECIAL) :] if not _is_spelling(word)]

    @staticmethod
    def split(text: str) -> Sentence:
        return tuple(word for word, _ in _spelled(text))

    def encode(self, sentence: Sentence) -> list[int]:
        return [self._tokens.get(word, UNKNOWN) for word in sentence]

    def read(self, text: str) -> list[int]:
        return self.encode(self.split(text))

    def spell(self, answer: str) -> list[int]:
        """A token for each word. A spelling that training never had becomes one that it had."""
        known = (
            entry if entry != word and entry in self else self.spellings.get(word, word)
            for word, entry in _spelled(answer)
        )
        return self.encode(tuple(known))

    def decode(self, tokens: Sequence[int]) -> str:
        entries = (self.words[token] for token in tokens if token not in (START, END))
        return "".join(e[1:-1] if _is_spelling(e) else f" {e}" for e in entries).lstrip()

    def _stored(self) -> Any:
        return {"words": self.words, "spellings": self.spellings}


class PlainVocabulary(Vocabulary):
    """That of model folders up to format 3, which write lower-case words with spaces between."""

    @staticmethod
    def split(text: str) -> Sentence:
        return tuple(re.findall(r"\w+(?:['-]\w+)*|[^\w\s]", text.lower()))

    def spell(self, answer: str) -> list[int]:
        return self.read(answer)

    def decode(self, tokens: Sequence[int]) -> str:
        return re.sub(r" ([.,;:!?])", r"\1", super().decode(tokens))

    def _stored(self) -> Any:
        return self.words


def _is_spelling(entry: str) -> bool:
    return entry.startswith("[") and entry.endswith("]")


def _spelled(text: str) -> Iterator[tuple[str, str]]:
    """Each word as it is read, and its entry as it is written."""
    for gap, typed in WORD.findall(f" {text.strip()}"):
        word = unicodedata.normalize("NFC", typed.lower())
        yield word, word if (gap, typed) == (" ", word) else f"[{gap}{typed}]"
