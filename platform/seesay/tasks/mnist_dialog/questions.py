"""Ten questions about a scene. "It" and "them" are the digits that the last turn picked out."""

import random
from collections import defaultdict
from collections.abc import Sequence

from seesay.dialog import Turn
from seesay.tasks.mnist_dialog.scene import ATTRIBUTES, Scene

ROUNDS = 10
COUNTS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten",
    "eleven", "twelve", "thirteen", "fourteen", "fifteen",
)  # fmt: skip
REFERRING = ("count_among", "attribute_of_it", "neighbour")  # kinds that need the history
DIRECTIONS = {"left of": (0, -1), "right of": (0, 1), "above": (-1, 0), "below": (1, 0)}
# How a digit, or several, is called by one of its attributes.
PHRASES = {
    "number": "{value}{s}",
    "color": "{value} digit{s}",
    "background": "digit{s} on a {value} background",
    "style": "{value} digit{s}",
}
# Style is asked less often: with two values, it can be guessed without the picture.
ASKED = ("number", "color", "background") * 3 + ("style",)


def make_turns(scene: Scene, rng: random.Random) -> tuple[Turn, ...]:
    """A dialog in which at least half of the questions refer to earlier turns."""
    while True:
        turns = _Questioner(scene, rng).converse()
        if len(turns) == ROUNDS and 2 * sum(turn.kind in REFERRING for turn in turns) >= ROUNDS:
            return turns


class _Questioner:
    """Each kind of question gives None where it is ambiguous or its answer is already known."""

    def __init__(self, scene: Scene, rng: random.Random) -> None:
        self.scene, self.rng = scene, rng
        self.everywhere = range(len(scene.digits))
        self.focus: Sequence[int] = ()
        self.truth = {name: [getattr(d, name) for d in scene.digits] for name in ATTRIBUTES}
        # The values that each cell may still have, to one who has followed the dialog.
        self.possible = {
            name: [set(values) for _ in self.everywhere] for name, values in ATTRIBUTES.items()
        }

    def converse(self) -> tuple[Turn, ...]:
        turns: list[Turn] = []
        about_none = [self.count] * 2 + [self.attribute]
        about_one = about_none + [self.attribute_of_it] * 18 + [self.neighbour] * 3
        about_several = about_none + [self.count_among] * 18
        for _ in range(10 * ROUNDS):  # a small scene can run out of questions
            ask = self.rng.choice((about_none, about_one, about_several)[min(len(self.focus), 2)])
            if asked := ask(self.rng.choice(ASKED)):
                turns.append(Turn(*asked, kind=ask.__name__))
            if len(turns) == ROUNDS:
                break
        return tuple(turns)

    def count(self, name: str) -> tuple[str, str] | None:
        return self._count(name, self.everywhere, "are there")

    def count_among(self, name: str) -> tuple[str, str] | None:
        return self._count(name, self.focus, "are among them")

    def attribute(self, name: str) -> tuple[str, str] | None:
        cell = self.rng.choice(self.everywhere)
        known_by = self.rng.choice([other for other in ATTRIBUTES if other != name])
        value = self.truth[known_by][cell]
        if self.truth[known_by].count(value) > 1:
            return None
        digit = PHRASES[known_by].format(value=value, s="")
        if asked := self._reveal(name, cell, f"what is the {name} of the {digit}?"):
            self._learn(known_by, value, self.everywhere)
        return asked

    def attribute_of_it(self, name: str) -> tuple[str, str] | None:
        return self._reveal(name, self.focus[0], f"what is its {name}?")

    def neighbour(self, name: str) -> tuple[str, str] | None:
        direction, (down, across) = self.rng.choice(list(DIRECTIONS.items()))
        grid = self.scene.grid
        row, column = self.focus[0] // grid + down, self.focus[0] % grid + across
        if not (0 <= row < grid and 0 <= column < grid):
            return None
        question = f"what is the {name} of the digit {direction} it?"
        return self._reveal(name, row * grid + column, question)

    def _reveal(self, name: str, cell: int, question: str) -> tuple[str, str] | None:
        if len(self.possible[name][cell]) == 1:
            return None
        self._learn(name, self.truth[name][cell], [cell])
        self.focus = [cell]
        return question, self.truth[name][cell]

    def _count(self, name: str, cells: Sequence[int], where: str) -> tuple[str, str] | None:
        truth, possible = self.truth[name], self.possible[name]
        unsettled = set().union(*(possible[cell] for cell in cells if len(possible[cell]) > 1))
        present = [truth[cell] for cell in cells]
        by_count = defaultdict(list)
        for value in ATTRIBUTES[name]:
            if value in unsettled and (count := present.count(value)) < len(COUNTS):
                by_count[count].append(value)
        if not by_count:
            return None
        # Drawing the answer first keeps the commonest count from being a good guess.
        count = self.rng.choice(list(by_count))
        value = self.rng.choice(by_count[count])
        self._learn(name, value, cells)
        self.focus = [cell for cell in cells if truth[cell] == value]
        return f"how many {PHRASES[name].format(value=value, s='s')} {where}?", COUNTS[count]

    def _learn(self, name: str, value: str, cells: Sequence[int]) -> None:
        """Take it as told which of `cells` have `value`."""
        for cell in cells:
            if self.truth[name][cell] == value:
                self.possible[name][cell] = {value}
            else:
                self.possible[name][cell].discard(value)
