"""Scores short written answers as the VQA benchmarks do (Antol et al., 2015)."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from seesay.dialog import Dialog, Turn
from seesay.tasks.metrics import NO_KIND, Metrics, Tally
from seesay.tasks.ratios import Ratios

ARTICLES = ("a", "an", "the")
NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
NUMBERS = {word: str(n) for n, word in enumerate(NUMBER_WORDS.split())} | {"none": "0"}
AGREEING = 3  # so many people must have given an answer for it to count in full

# An apostrophe may be left out, as may a full stop that no digit follows, and the comma of 1,000.
DROPPED = re.compile(r"['’]|\.(?!\d)|(?<=\d),(?=\d{3}(?!\d))")
# VQA's scorer parts words at these. It also drops a minus, so that -5 would pass for 5.
PARTING = re.compile(r"""[;/\[\]"{}()=+\\_><@`,?!]|(?<=\w)-|-(?!\d)""")


@lru_cache(maxsize=2**16)
def words_of(answer: str) -> tuple[str, ...]:
    text = unicodedata.normalize("NFKC", answer).casefold()
    words = PARTING.sub(" ", DROPPED.sub("", text)).split()
    kept = [NUMBERS.get(word, word) for word in words if word not in ARTICLES]
    return tuple(kept or words or text.split())  # "A" and "+" are answers too


def accuracy(true: Turn, answer: str) -> float:
    """Among many people's answers, the mean over leaving each one out of min(matches / 3, 1)."""
    references = _references(true)
    matches, people = references.count(words_of(answer)), len(references)
    if people <= AGREEING:  # too few for the rule ever to give 1: they are alternatives
        return float(matches > 0)
    without_a_match, without_another = (min(n / AGREEING, 1) for n in (matches - 1, matches))
    return (matches * without_a_match + (people - matches) * without_another) / people


def token_f1(true: Turn, answer: str) -> float:
    """Against the nearest reference, as SQuAD has it."""
    given = Counter(words_of(answer))
    shared = ((given & Counter(words), len(words)) for words in _references(true))
    return max(2 * both.total() / (given.total() + length or 1) for both, length in shared)


def _references(true: Turn) -> list[tuple[str, ...]]:
    return [words_of(answer) for answer in true.answers or [true.answer or ""]]


class VqaMetrics(Metrics):
    """For a user's own questions."""

    def study(self, dialogs: Iterable[Dialog]) -> None:
        """Finds how the commonest answer of each kind would score."""
        kinds = defaultdict(list)
        for dialog in dialogs:
            for turn in (dialog.turns[n] for n in self.written(dialog)):
                kinds[turn.kind or NO_KIND].append(Turn("", turn.answer, answers=turn.answers))
        self._majority, self._majority_by_kind = Ratios(), Ratios()
        for kind, turns in kinds.items():
            [(words, _)] = Counter(words_of(turn.answer or "") for turn in turns).most_common(1)
            for turn in turns:
                mark = {"majority_accuracy": accuracy(turn, " ".join(words))}
                self._majority.add("", mark)
                self._majority_by_kind.add(kind, mark)

    def marks(self, true: Turn, answer: str | None) -> dict[str, float]:
        return {"accuracy": accuracy(true, answer or ""), "token_f1": token_f1(true, answer or "")}

    def group(self, dialog: Dialog) -> str:
        """The questions about one picture are right and wrong together."""
        return dialog.image or dialog.id

    def details(self, tally: Tally) -> dict[str, Any]:
        if not (by_kind := tally.kinds.by_group("_by_kind")):
            return {}
        return self._majority.metrics() | by_kind | self._majority_by_kind.by_group("_by_kind")
