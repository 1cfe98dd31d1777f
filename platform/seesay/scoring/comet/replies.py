"""COMET's metrics of written replies, under the names that its official scorer gives them."""

import sys
from collections.abc import Sequence
from math import sqrt
from statistics import pstdev

from sacrebleu import BLEU

from seesay.dialog import Turn
from seesay.errors import SeesayError
from seesay.scoring.bert_score import BertScore
from seesay.scoring.bleu import sentence_bleu
from seesay.scoring.ratios import Ratios
from seesay.scoring.words import words

ERROR_NAMES = {"bleu": "bleu_std_err", "bert_score": "bert_score_err"}


def has_reply(turn: Turn) -> bool:
    """Whether the turn's reply is scored."""
    return bool(turn.call and turn.answer)


def reply_metrics(
    replies: Sequence[tuple[str, Turn, str | None]], bert_score: BertScore | None
) -> tuple[dict[str, float], Ratios]:
    """Of (dialog id, turn, predicted reply). Also gives the means by dialog."""
    true = [turn.answer or "" for _, turn, _ in replies]
    predicted = [reply or "" for *_, reply in replies]
    sides = [list(map(words, texts)) for texts in (true, predicted)]
    scores = {"bleu": list(map(sentence_bleu, *sides))}
    if bert_score:
        try:  # the official scorer gives it the same lower-cased words as BLEU
            scores["bert_score"] = bert_score.f1(*([" ".join(w) for w in side] for side in sides))
        except SeesayError as error:
            print(f"seesay: left out BERTScore: {error}", file=sys.stderr)

    by_dialog, metrics = Ratios(), {}
    for name, values in scores.items():
        for (dialog_id, *_), value in zip(replies, values, strict=True):
            by_dialog.add(dialog_id, {name: value})
        metrics[name] = by_dialog.metrics()[name]
        metrics[ERROR_NAMES[name]] = pstdev(values) / sqrt(len(values))
    return metrics | {"sacrebleu": BLEU().corpus_score(predicted, [true]).score}, by_dialog
