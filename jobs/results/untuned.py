"""VisDial's metrics for a Flan-T5 that was never fine-tuned, and what fine-tuning gains.

Its prompt is in plain words: seesay's special tokens mean nothing to a model that never saw them.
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
from seesay.models.t5.model import T5, EncoderOutput
from seesay.models.t5.pretrained import convert, download
from seesay.models.t5.scoring import score_candidates
from seesay.models.t5.vocabulary import Vocabulary
from seesay.shards import ShardSet
from seesay.tasks.metrics import Metrics, Predictions, Results, rank_metrics, ranks_from_scores
from seesay.tasks.ratios import Ratios
from seesay_cli.score import print_metrics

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
    text, segment_ids = pack([tokens[prompt] for prompt in asked])
    encoded = EncoderOutput(t5.encode(t5.embedding(text.tokens)[None], text), segment_ids)
    candidates = [[tokens[option] for option in row] for row in options]
    scores = score_candidates(t5, encoded, candidates, vocabulary.start)
    ranks = map(ranks_from_scores, dialog.turns, (row.tolist() for row in scores))
    return Predictions(written={}, ranks=dict(enumerate(ranks)))


def with_gain(results: Results, tuned_ranks: Path) -> dict[str, Any]:
    """Both models meet the same dialogs, so the gain is far surer than either figure."""
    results, gains = list(results), Ratios()
    entries = json.loads(tuned_ranks.read_bytes())
    tuned = {(str(entry["image_id"]), entry["round_id"] - 1): entry["ranks"] for entry in entries}
    for dialog, given in results:
        for n, turn in enumerate(dialog.turns):
            before, after = (rank_metrics(turn, r) for r in (given.ranks[n], tuned[dialog.id, n]))
            gains.add(dialog.id, {f"{name} gain": after[name] - before[name] for name in before})
    figures = Metrics().score(results)
    return figures | gains.metrics() | {"intervals": figures["intervals"] | gains.intervals()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=ShardSet, help="a shard set")
    parser.add_argument("tuned", type=Path, help="what `seesay evaluate --submission` wrote for it")
    parser.add_argument("--t5", default="google/flan-t5-small")
    args = parser.parse_args()
    source, tokenizer = download(args.t5)
    t5, vocabulary = convert(source).eval(), Vocabulary.adapt(tokenizer)
    results = ((dialog, ranked(t5, vocabulary, dialog)) for dialog in args.data.texts())
    print_metrics(with_gain(results, args.tuned), as_json=False)


if __name__ == "__main__":
    main()
