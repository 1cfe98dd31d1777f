"""Metrics that are one sum over another, and how much they depend on which dialogs were drawn."""

from collections import defaultdict
from collections.abc import Mapping
from math import fsum
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000


class Ratio(NamedTuple):
    part: float
    whole: float

    @property
    def value(self) -> float:
        return self.part / self.whole if self.whole else 0.0


class Ratios:
    """Keeps the two sums for each metric and group of turns: a dialog, or a kind of turn."""

    def __init__(self) -> None:
        self.tallies: dict[str, dict[str, Ratio]] = defaultdict(dict)

    def add(self, group: str, values: Mapping[str, float | Ratio]) -> None:
        """One turn's share of each metric that applies to it. Plain numbers are averaged."""
        for name, value in values.items():
            part, whole = value if isinstance(value, Ratio) else (value, 1)
            before = self.tallies[name].get(group, Ratio(0, 0))
            self.tallies[name][group] = Ratio(before.part + part, before.whole + whole)

    def gain_over(self, other: "Ratios") -> "Ratios":
        """Group by group, how far each metric is above that of another run on the same turns."""
        gains = Ratios()
        for name, groups in self.tallies.items():
            for group, (part, whole) in groups.items():
                gain = Ratio(part - other.tallies[name][group].part, whole)
                gains.add(group, {f"{name}_gain": gain})
        return gains

    def totals(self) -> dict[str, Ratio]:
        """Exact sums, which do not depend on the order of the groups."""
        return {
            name: Ratio(*map(fsum, zip(*groups.values(), strict=True)))
            for name, groups in self.tallies.items()
        }

    def metrics(self) -> dict[str, float]:
        return {name: total.value for name, total in self.totals().items()}

    def by_group(self, suffix: str) -> dict[str, dict[str, float]]:
        """Each metric in every group that has something to count. Numbers sort as numbers."""
        return {
            name + suffix: {
                group: groups[group].value
                for group in sorted(groups, key=lambda g: (len(g) * g.isdigit(), g))
                if groups[group].whole
            }
            for name, groups in self.tallies.items()
        }

    def intervals(self) -> dict[str, list[float]]:
        """95% percentile bootstrap. It draws whole groups, whose turns are not independent."""
        return {name: _interval(np.array([*g.values()])) for name, g in self.tallies.items()}


def _interval(table: np.ndarray) -> list[float]:
    random = np.random.default_rng(0)
    values = [Ratio(*random.choice(table, len(table)).sum(0)).value for _ in range(RESAMPLES)]
    return np.percentile(values, [2.5, 97.5]).tolist()
