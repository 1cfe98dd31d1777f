"""Rank VisDial's options with a Flan-T5 that was never fine-tuned, for `seesay score visdial`.

It gets a prompt in plain words: seesay's own marks mean nothing to a model that has not seen them.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from seesay.dialog import Dialog
from seesay.models.packing import pack
from seesay.models.t5.decoder import Encoded
from seesay.models.t5.model import T5
from seesay.models.t5.pretrained import convert, download
from seesay.models.t5.scoring import score_candidates
from seesay.models.t5.vocabulary import Vocabulary
from seesay.shards import ShardSet

PROMPT = "Answer the last question about a photo of {caption}. {past} Q: {question} A:"


def prompts(dialog: Dialog) -> Iterator[str]:
    said = [f"Q: {turn.question} A: {turn.answer}" for turn in dialog.turns]
    for n, turn in enumerate(dialog.turns):
        yield PROMPT.format(caption=dialog.caption, past=" ".join(said[:n]), question=turn.question)


@torch.inference_mode()
def ranked(t5: T5, vocabulary: Vocabulary, dialog: Dialog) -> Iterator[dict[str, Any]]:
    asked, options = list(prompts(dialog)), [turn.options for turn in dialog.turns]
    tokens = {
        text: [*ids, vocabulary.end]
        for text, ids in vocabulary.encode(chain(asked, *options)).items()
    }
    text, owners = pack([tokens[prompt] for prompt in asked])
    encoded = Encoded(t5.encode(t5.embedding(text.tokens)[None], text), owners)
    candidates = [[tokens[option] for option in row] for row in options]
    for n, scores in enumerate(score_candidates(t5, encoded, candidates, vocabulary.start), 1):
        ranks = scores.argsort(descending=True).argsort() + 1
        yield {"image_id": int(dialog.id), "round_id": n, "ranks": ranks.tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a shard set")
    parser.add_argument("--out", type=Path, required=True, help="the file of ranks")
    parser.add_argument("--t5", default="google/flan-t5-small")
    args = parser.parse_args()
    source, tokenizer = download(args.t5)
    t5, vocabulary = convert(source).eval(), Vocabulary.adapt(tokenizer)
    rounds = (ranked(t5, vocabulary, dialog) for dialog in ShardSet(args.data).texts())
    args.out.write_text(json.dumps(list(chain.from_iterable(rounds))))


if __name__ == "__main__":
    main()
