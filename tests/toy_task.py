"""A task, whole: to name a picture's colour, judged by an error rate."""

import random
from dataclasses import dataclass
from itertools import zip_longest
from typing import Annotated

from PIL import Image

from seesay.dialog import Dialog, Turn
from seesay.tasks import Flag
from seesay.tasks.metrics import Metrics
from seesay.tasks.task import Generated, Reading

COLOURS = "red", "green", "blue"
QUESTION = "colour?"


class LetterErrors(Metrics):
    lower_is_better = (*Metrics.lower_is_better, "error_rate")

    def marks(self, true, answer):
        wrong = [a != b for a, b in zip_longest(true.answer, answer)]
        return {"error_rate": sum(wrong) / len(wrong)}


@dataclass(frozen=True, kw_only=True)
class Colours(Generated):
    """Make pictures of one colour each."""

    name, metrics = "colours", LetterErrors

    darkest: Annotated[int, Flag("of 255")] = 100

    def default_features(self):
        return ("grid=resnet18,size=32,layer=1,cells=1",)

    def read(self, split):
        shades, dialogs, pictures = random.Random(f"{split} {self.seed}"), {}, {}
        for number in range(self.sizes()[split]):
            name, colour = f"{split}-{number}", COLOURS[number % 3]
            channels = tuple(shades.randint(self.darkest, 255) * (c == colour) for c in COLOURS)
            pictures[name] = Image.new("RGB", (32, 32), channels)
            dialogs[name] = Dialog(name, (Turn(QUESTION, colour),), image=name)
        return Reading(dialogs, [], pictures.__getitem__)
