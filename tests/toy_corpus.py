"""A few random dialogs in memory, and a tiny RAA-Net for them."""

from dataclasses import replace

import numpy as np
import torch

from seesay.dialog import Dialog, FeatureSpec, Turn
from seesay.models.raanet import RaaNet, RaaNetConfig

WORDS = ["what", "colour", "is", "it", "red", "blue", "left", "of", "two", "how", "many", "?"]


class ToyCorpus:
    """Dialogs that differ in every length: turns, sentences and local regions.

    With `options`, each turn has a few, and every other turn their relevances.
    """

    def __init__(self, count=5, options=False):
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

        def offered(number, turn):
            others = list(dict.fromkeys(t for _ in range(4) if (t := text(3)) != turn.answer))
            place = int(random.integers(len(others) + 1))
            texts = (*others[:place], turn.answer, *others[place:])
            relevance = np.roll([1.0, 0.5] + [0.0] * (len(texts) - 2), place + 1).tolist()
            judged = () if number % 2 else tuple(relevance)
            return replace(turn, options=texts, answer_index=place, relevance=judged)

        if options:
            self.dialogs = [
                replace(dialog, turns=tuple(offered(*each) for each in enumerate(dialog.turns)))
                for dialog in self.dialogs
            ]

    def texts(self):
        return iter(self.dialogs)

    def sample(self, count):
        return self.dialogs[:count]


def tiny_raanet(corpus, **settings):
    torch.manual_seed(0)
    sizes = {"width": 16, "word_width": 8, "heads": 2, "head_width": 5, "min_word_count": 1}
    return RaaNet.create(RaaNetConfig(**sizes | settings), corpus).eval()


def tiny_bert(folder):
    """Fills `folder` with a random BERT that knows `WORDS`, one of them only in two pieces."""
    from transformers import BertConfig, BertModel, BertTokenizer

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "col", "##our"]
    pieces += [word for word in WORDS if word != "colour"]
    BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 24, "intermediate_size": 16, "max_position_embeddings": 32}
    config = BertConfig(vocab_size=len(pieces), num_hidden_layers=1, num_attention_heads=2, **sizes)
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder)
    return str(folder)
