"""VisDial's metrics for a Flan-T5 that was never fine-tuned.

It gets a prompt in plain words: seesay's own marks mean nothing to a model that has not seen them.
"""

import argparse
from collections.abc import Iterator
from itertools import chain

import torch

from seesay.dialog import Dialog
from seesay.models.packing import pack
from seesay.models.t5.decoder import Encoded
from seesay.models.t5.model import T5
from seesay.models.t5.pretrained import convert, download
from seesay.models.t5.scoring import score_candidates
from seesay.models.t5.vocabulary import Vocabulary
from seesay.scoring.metrics import Metrics, Predictions
from seesay.scoring.ranks import ranks_from_scores
from seesay.scoring.report import print_metrics
from seesay.shards import ShardSet

PROMPT = "Answer the last question about a photo of {caption}. {past} Q: {question} A:"


def prompts(dialog: Dialog) -> Iterator[str]:
    said = [f"Q: {turn.question} A: {turn.answer}" for turn in dialog.turns]
    for n, turn in enumerate(dialog.turns):
        yield PROMPT.format(caption=dialog.caption, past=" ".join(said[:n]), question=turn.question)


@torch.inference_mode()
def ranked(t5: T5, vocabulary: Vocabulary, dialog: Dialog) -> Predictions:
    asked, options = list(prompts(dialog)), [turn.options for turn in dialog.turns]
    tokens = {
        text: [*ids, vocabulary.end]
        for text, ids in vocabulary.encode(chain(asked, *options)).items()
    }
    text, owners = pack([tokens[prompt] for prompt in asked])
    encoded = Encoded(t5.encode(t5.embedding(text.tokens)[None], text), owners)
    candidates = [[tokens[option] for option in row] for row in options]
    scores = score_candidates(t5, encoded, candidates, vocabulary.start)
    ranks = map(ranks_from_scores, dialog.turns, (row.tolist() for row in scores))
    return Predictions(written={}, ranks=dict(enumerate(ranks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a shard set")
    parser.add_argument("--t5", default="google/flan-t5-small")
    args = parser.parse_args()
    source, tokenizer = download(args.t5)
    t5, vocabulary = convert(source).eval(), Vocabulary.adapt(tokenizer)
    results = ((dialog, ranked(t5, vocabulary, dialog)) for dialog in ShardSet(args.data).texts())
    print_metrics(Metrics().score(results), as_json=False)


if __name__ == "__main__":
    main()
