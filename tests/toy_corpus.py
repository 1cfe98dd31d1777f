"""A few random dialogs in memory, and a tiny RAA-Net for them."""

import numpy as np
import torch

from seesay.dialog import Dialog, FeatureSpec, Turn
from seesay.models.raanet import RaaNet, RaaNetConfig

WORDS = ["what", "colour", "is", "it", "red", "blue", "left", "of", "two", "how", "many", "?"]


class ToyCorpus:
    """Dialogs that differ in every length: turns, sentences and local regions."""

    def __init__(self, count=5):
        random = np.random.default_rng(0)

        def text(longest):
            return " ".join(random.choice(WORDS, random.integers(1, longest + 1)))

        self.features = {
            "patches": FeatureSpec(6, None, {"model": "toy", "size": (32, 32)}),
            "grid": FeatureSpec(10, (2, 2), {"model": "toy"}),
        }
        self.dialogs = [
            Dialog(
                id=str(number),
                turns=tuple(Turn(text(6), text(3)) for _ in range(2 + number % 4)),
                caption=text(8) if number % 2 else "",
                features={
                    "patches": random.normal(3, 2, (3 + number % 3, 6)).astype(np.float16),
                    "grid": random.normal(0, 1, (4, 10)).astype(np.float16),
                },
            )
            for number in range(count)
        ]

    def texts(self):
        return iter(self.dialogs)

    def sample(self, count):
        return self.dialogs[:count]


def tiny_raanet(corpus, **settings):
    torch.manual_seed(0)
    sizes = {"width": 16, "word_width": 8, "heads": 2, "head_width": 5, "min_word_count": 1}
    return RaaNet.create(RaaNetConfig(**sizes | settings), corpus).eval()
