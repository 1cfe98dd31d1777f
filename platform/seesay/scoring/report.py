"""Prints metrics, as a table or as JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any


def print_metrics(metrics: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(metrics, indent=2))
        return
    figures = dict(metrics)
    intervals = figures.pop("intervals", {})
    for line in _lines(figures, intervals):
        print(line)


def _lines(
    figures: Mapping[str, Any], intervals: Mapping[str, list[float]], indent: str = ""
) -> Iterator[str]:
    for name, value in figures.items():
        if isinstance(value, Mapping):
            yield f"{indent}{name}"
            yield from _lines(value, {}, indent + "  ")
        else:
            interval = intervals.get(name)
            spread = "   95%: {:.4f} to {:.4f}".format(*interval) if interval else ""
            yield f"{indent + name:23} {value:8.4f}{spread}"
