"""COMET's scores of API calls and of replies, under the names that its official scorer has."""

from collections.abc import Iterable, Mapping, Sequence, Set
from math import sqrt
from statistics import pstdev
from typing import NamedTuple

from seesay.dialog import Call, Turn
from seesay.errors import SeesayError, note
from seesay.tasks.comet.bert_score import BertScore
from seesay.tasks.comet.bleu import sentence_bleu, words
from seesay.tasks.comet.formats import CALL_PREFIX
from seesay.tasks.ratios import Ratio, Ratios

ERROR_NAMES = {"bleu": "bleu_std_err", "bert_score": "bert_score_err"}
BY_KIND = ("act_rec", "object_f1", "slot_f1", "joint_accuracy")  # the paper's four
GROUP_KINDS = ("group_event", "group_day", "group_trip")  # only a group tells the memory meant


class Items(NamedTuple):
    """A call as the four sets that are compared. A missing call has nothing in any."""

    act: Set[str] = frozenset()
    slot: Set[tuple[str, frozenset[str]]] = frozenset()
    request_slot: Set[str] = frozenset()
    object: Set[str] = frozenset()  # memory ids


def frame_items(
    act: str,
    slots: Mapping[str, str | Sequence[str]],
    request_slots: Iterable[str],
    memories: Iterable[int | str],
) -> Items:
    """A slot counts as a whole, whatever the order and the repeats of its values."""
    whole_slots = {
        (name, frozenset(filter(None, [value] if isinstance(value, str) else value)))
        for name, value in slots.items()
    }
    return Items({act}, whole_slots, set(request_slots), set(map(str, memories)))


def call_items(call: Call | None) -> Items:
    if call is None:
        return Items()
    return frame_items(CALL_PREFIX + call.type, call.slots, call.request_slots, call.memories)


class CallScores:
    """Precision, recall and F1 are micro averages."""

    def __init__(self) -> None:
        self.by_dialog, self.by_kind = Ratios(), Ratios()

    def add(self, dialog_id: str, turn: Turn, predicted: Items) -> None:
        true = call_items(turn.call)
        shares = {"joint_accuracy": Ratio(true == predicted, 1)}
        for part, wanted, given in zip(Items._fields, true, predicted, strict=True):
            right = len(wanted & given)
            shares[f"{part}_rec"] = Ratio(right, len(wanted))
            shares[f"{part}_prec"] = Ratio(right, len(given))
            shares[f"{part}_f1"] = Ratio(2 * right, len(wanted) + len(given))
        if turn.kind in GROUP_KINDS:
            shares["group_object_f1"] = shares["object_f1"]
        self.by_dialog.add(dialog_id, shares)
        self.by_kind.add(turn.kind or "other", {name: shares[name] for name in BY_KIND})

    def metrics(self) -> dict[str, float]:
        totals, metrics = self.by_dialog.totals(), {}
        for name, total in totals.items():
            metrics[name] = total.value
            if (part := name.removesuffix("_f1")) in Items._fields:
                rates = totals[f"{part}_rec"], totals[f"{part}_prec"]
                metrics[f"{name}_stderr"] = _f1_error(total.value, rates) if total.part else 0.0
        return metrics


def _f1_error(f1: float, rates: Iterable[Ratio]) -> float:
    """The binomial errors of recall and precision, carried through 2/F = 1/R + 1/P."""
    return f1**2 / 2 * sum(sqrt(r.value * (1 - r.value) / r.whole) / r.value**2 for r in rates)


def has_reply(turn: Turn) -> bool:
    """Whether the turn's reply is scored."""
    return bool(turn.call and turn.answer)


def reply_metrics(
    replies: Sequence[tuple[str, Turn, str | None]], bert_score: BertScore | None
) -> tuple[dict[str, float], Ratios]:
    """Of (dialog id, turn, predicted reply). Also gives the means by dialog."""
    from sacrebleu import BLEU  # slow to import

    true = [turn.answer or "" for _, turn, _ in replies]
    predicted = [reply or "" for *_, reply in replies]
    sides = [list(map(words, texts)) for texts in (true, predicted)]
    scores = {"bleu": list(map(sentence_bleu, *sides))}
    if bert_score:
        try:  # the official scorer gives it the same lower-cased words as BLEU
            scores["bert_score"] = bert_score.f1(*([" ".join(w) for w in side] for side in sides))
        except SeesayError as error:
            note(f"left out BERTScore: {error}")

    by_dialog, metrics = Ratios(), {}
    for name, values in scores.items():
        for (dialog_id, *_), value in zip(replies, values, strict=True):
            by_dialog.add(dialog_id, {name: value})
        metrics[name] = by_dialog.metrics()[name]
        metrics[ERROR_NAMES[name]] = pstdev(values) / sqrt(len(values))
    return metrics | {"sacrebleu": BLEU().corpus_score(predicted, [true]).score}, by_dialog
