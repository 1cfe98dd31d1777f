"""A cross-modulation model with a vocabulary of a few hundred words, and dialogs for it."""

import random
import re
from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.models import TINY_BLOCKS, TINY_T5, random_t5
from seesay.dialog import Dialog, FeatureSpec, Turn
from seesay.models.crossmod.model import assemble
from seesay.models.crossmod.prompt import sentences_of
from seesay.models.t5.pretrained import convert
from seesay.models.t5.vocabulary import Vocabulary
from seesay.tasks.comet.generated import make_album, make_turns

FEATURES = {"patches": FeatureSpec(8, (2, 2), {}), "cls": FeatureSpec(8, None, {})}
COLOURS = ("red", "green", "blue")
CALL_WORDS = (
    "search refine get related info share shared found not time location participant activity"
)


class Dialogs(list):
    features = FEATURES

    def texts(self):
        return iter(self)

    def sample(self, count):
        return self[:count]


def rows(count, seed):
    return np.random.default_rng(seed).normal(size=(count, 8)).astype(np.float16)


def picture_dialogs(apart=False):
    """Only the picture tells the answers, unless the questions differ too."""

    def turns(n):
        judged = {"options": COLOURS, "relevance": tuple(float(i == n) for i in range(3))}
        name = f" {'abc'[n]}" if apart else ""
        return Turn(f"which colour{name}", COLOURS[n], **judged), Turn(
            f"again{name}", f"so {COLOURS[n]}"
        )

    return [Dialog(str(n), turns(n), features={"patches": rows(4, n)}) for n in range(3)]


def album_dialogs(sizes=(8, 11), turns=3):
    dialogs = []
    for n, size in enumerate(sizes):
        rng = random.Random(n)
        album = make_album(str(n), size, True, rng)
        said = make_turns(album, rng)[:turns]
        dialogs.append(Dialog(str(n), said, album=album, features={"cls": rows(size, n)}))
    return dialogs


def small_crossmod(dialogs, **settings):
    torch.manual_seed(0)
    texts = [CALL_WORDS, *(text for dialog in dialogs for text in sentences_of(dialog))]
    special = ["<pad>", "</s>", "<unk>", *(f"<extra_id_{n}>" for n in range(8))]
    aliases = [f"alias{a}{b}" for a in "abcd" for b in "abcdefgh"]
    words = [*sorted(set(re.findall(r"\S+", " ".join(texts)))), *aliases]
    pieces = [(piece, -1.0) for piece in [*special, *(f"▁{word}" for word in words)]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    vocabulary = Vocabulary.adapt(tokenizer)

    feature = "cls" if settings.get("protocol") else "patches"
    config = replace(TINY_BLOCKS, **{"dropout": 0.0, "groups": 1, "feature": feature} | settings)
    t5 = convert(random_t5(TINY_T5 | {"vocab_size": len(vocabulary), "num_layers": 1}))
    return assemble(config, FEATURES, t5, vocabulary).eval()
