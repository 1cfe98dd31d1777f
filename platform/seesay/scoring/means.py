"""Means over turns, and how much they depend on which dialogs were drawn."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

RESAMPLES = 1000


class Means:
    """Keeps one sum and one count for each metric and dialog."""

    def __init__(self) -> None:
        self._tallies: dict[str, dict[str, list[float]]] = defaultdict(dict)

    def add(self, dialog_id: str, values: Mapping[str, float]) -> None:
        """One turn's value of each metric that applies to it."""
        for name, value in values.items():
            tally = self._tallies[name].setdefault(dialog_id, [0, 0])
            tally[0] += value
            tally[1] += 1

    def metrics(self) -> dict[str, float]:
        return {name: _mean(self._table(name)) for name in self._tallies}

    def intervals(self) -> dict[str, list[float]]:
        """95% percentile bootstrap. It draws whole dialogs, whose turns are not independent."""
        return {name: _interval(self._table(name)) for name in self._tallies}

    def _table(self, name: str) -> np.ndarray:
        return np.array(list(self._tallies[name].values()))  # [dialogs, (sum, count)]


def _mean(table: np.ndarray) -> float:
    return float(table[:, 0].sum() / table[:, 1].sum())


def _interval(table: np.ndarray) -> list[float]:
    random = np.random.default_rng(0)
    means = [_mean(random.choice(table, len(table))) for _ in range(RESAMPLES)]
    return np.percentile(means, [2.5, 97.5]).tolist()
