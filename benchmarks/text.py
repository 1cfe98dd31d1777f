"""The benchmarks' dialogs: from a VisDial file, or drawn with its lengths and shared prefixes."""

import json
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.harness import Options
from seesay.dialog import Dialog, Turn

WORDS = 8000


def dialogs_and_tokenizer(
    options: Options, count: int, option_count: int = 100
) -> tuple[list[Dialog], Tokenizer]:
    """Drawn text has a tokenizer of its own, one token a word, and so needs no model hub."""
    if options.dialogs is None:
        random = np.random.default_rng(0)
        return [_draw_dialog(str(n), option_count, random) for n in range(count)], word_tokenizer()
    read = islice(cycle(_read_visdial(options.dialogs)), count)
    dialogs = [replace(dialog, id=str(n)) for n, dialog in enumerate(read)]
    return dialogs, Tokenizer.from_pretrained("google/flan-t5-base")


def _read_visdial(path: Path) -> list[Dialog]:
    data = json.loads(path.read_bytes())["data"]
    questions, answers = data["questions"], data["answers"]
    return [
        Dialog(
            str(d["image_id"]),
            tuple(
                Turn(
                    questions[t["question"]] + "?",
                    answers[t["answer"]],
                    tuple(answers[o] for o in t["answer_options"]),
                )
                for t in d["dialog"]
            ),
            caption=d["caption"],
        )
        for d in data["dialogs"]
    ]


def _draw_dialog(name: str, option_count: int, random: np.random.Generator) -> Dialog:
    def sentence(length: int) -> str:
        # Sentences start with few words and then spread, which is what makes them share prefixes.
        exponents = np.maximum(1.45 - 0.15 * np.arange(length), 1.1)
        return " ".join(f"w{rank % WORDS}" for rank in random.zipf(exponents))

    def turn() -> Turn:
        answer = sentence(1 if random.random() < 0.42 else 1 + random.geometric(1 / 4.7))
        others = [sentence(random.geometric(1 / 5.0)) for _ in range(option_count - 1)]
        return Turn(sentence(3 + random.poisson(4.0)), answer, (answer, *others))

    return Dialog(name, tuple(turn() for _ in range(10)), caption=sentence(9 + random.poisson(5.5)))


def word_tokenizer() -> Tokenizer:
    """Like T5's, with a token for each drawn word."""
    special = ["<pad>", "</s>", "<unk>", *(f"<extra_id_{n}>" for n in range(8))]
    pieces = special + [f"▁w{n}" for n in range(WORDS)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    return tokenizer
