"""COMET's metrics of API calls, under the names that its official scorer gives them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from math import sqrt
from typing import NamedTuple

from seesay.dialog import Call, Turn
from seesay.scoring.ratios import Ratio, Ratios
from seesay.tasks.comet.dialogs import CALL_PREFIX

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
