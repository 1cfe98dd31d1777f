"""COMET's metrics of API calls, under the names that its official scorer gives them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from math import sqrt
from statistics import fmean
from typing import NamedTuple


class Items(NamedTuple):
    """A call as the four sets that are compared. A missing call has nothing in any."""

    act: Set[str] = frozenset()
    slot: Set[tuple[str, frozenset[str]]] = frozenset()
    request_slot: Set[str] = frozenset()
    object: Set[str] = frozenset()  # memory ids


def call_items(
    act: str,
    slots: Mapping[str, str | Sequence[str]],
    request_slots: Iterable[str],
    memories: Iterable[int | str],
) -> Items:
    """A slot counts as a whole, whatever the order and the repeats of its values."""
    whole_slots = {
        (name, frozenset([value] if isinstance(value, str) else value))
        for name, value in slots.items()
    }
    return Items({act}, whole_slots, set(request_slots), set(map(str, memories)))


def call_metrics(pairs: Sequence[tuple[Items, Items]]) -> dict[str, float]:
    """Of (true, predicted) pairs. Precision, recall and F1 are micro averages."""
    metrics = {"joint_accuracy": fmean(true == predicted for true, predicted in pairs)}
    for n, part in enumerate(Items._fields):
        figures = _f1(
            right=sum(len(true[n] & predicted[n]) for true, predicted in pairs),
            true=sum(len(true[n]) for true, _ in pairs),
            predicted=sum(len(predicted[n]) for _, predicted in pairs),
        )
        metrics |= {f"{part}_{name}": value for name, value in figures.items()}
    return metrics


def _f1(right: int, true: int, predicted: int) -> dict[str, float]:
    if not right:
        return dict.fromkeys(("rec", "prec", "f1", "f1_stderr"), 0.0)
    recall, precision, f1 = right / true, right / predicted, 2 * right / (true + predicted)
    # The binomial errors of both rates, carried through 2/F = 1/R + 1/P.
    error = sum(sqrt(x * (1 - x) / n) / x**2 for x, n in ((recall, true), (precision, predicted)))
    return {"rec": recall, "prec": precision, "f1": f1, "f1_stderr": f1**2 / 2 * error}
