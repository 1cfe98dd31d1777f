"""What is wrong with records, told in a line for each cause."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

PLACES_SHOWN = 3
CAUSES_SHOWN = 20
LONGEST_TEXT = 600  # a message may quote a value of any length
PARTICULARS = re.compile(r"""(?<!\w)'.*?'(?!\w)|".*?"|\d+""")


class Fault(NamedTuple):
    place: str  # such as "train.csv, line 7"
    text: str
    cause: str = (
        ""  # what it shares with others of its kind; by default, all but values and numbers
    )

    def __str__(self) -> str:
        cut = "…" * (len(self.text) > LONGEST_TEXT)
        return f"{self.place}: {self.text[:LONGEST_TEXT]}{cut}"


def summary(faults: Iterable[Fault]) -> list[str]:
    groups = defaultdict(list)
    for fault in faults:
        groups[PARTICULARS.sub("", fault.cause or fault.text[:LONGEST_TEXT])].append(fault)
    causes = list(groups.values())
    lines = [_line(*group) for group in causes[:CAUSES_SHOWN]]
    if rest := sum(map(len, causes[CAUSES_SHOWN:])):
        lines.append(f"and {rest:,} with other causes")
    return lines


def _line(first: Fault, *others: Fault) -> str:
    if not others:
        return str(first)
    file = first.place.rpartition(", ")[0]
    places = [fault.place.removeprefix(f"{file}, ") for fault in others[: PLACES_SHOWN - 1]]
    more = ", …" * (len(others) > len(places))
    return f"{first} ({1 + len(others):,} records like this: also {', '.join(places)}{more})"
