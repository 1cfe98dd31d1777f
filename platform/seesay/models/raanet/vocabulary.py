"""RAA-Net's words: those that the training text uses often enough."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from seesay.dialog import Dialog

# `split` breaks these names up, so no text can spell one.
SPECIAL = ("<unk>", "<start>", "<end>")
UNKNOWN, START, END = range(len(SPECIAL))

WORD = re.compile(r"\w+(?:['-]\w+)*|[^\w\s]")

Sentence = tuple[str, ...]


def split(text: str, max_words: int | None = None) -> Sentence:
    return tuple(WORD.findall(text.lower())[:max_words])


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._tokens = {word: token for token, word in enumerate(words)}

    @classmethod
    def fit(cls, dialogs: Iterable[Dialog], min_count: int) -> Self:
        texts: Counter[str] = Counter()  # most of them recur, and are split only once
        for dialog in dialogs:
            texts[dialog.caption] += 1
            texts.update(text for t in dialog.turns for text in (t.question, t.answer or ""))
        counts: Counter[str] = Counter()
        for text, times in texts.items():
            for word in split(text):
                counts[word] += times
        return cls([*SPECIAL, *sorted(word for word, n in counts.items() if n >= min_count)])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, sentence: Sentence) -> list[int]:
        return [self._tokens.get(word, UNKNOWN) for word in sentence]

    def decode(self, tokens: Sequence[int]) -> str:
        text = " ".join(self.words[token] for token in tokens if token not in (START, END))
        return re.sub(r" ([.,;:!?])", r"\1", text)
