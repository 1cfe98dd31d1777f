"""score anyone's prediction files with a task's official metrics"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from seesay.tasks import TASKS
from seesay_cli.options import add_options


def add_arguments(parser: ArgumentParser) -> None:
    tasks = parser.add_subparsers(title="tasks", metavar="TASK", required=True)
    for name, task in TASKS.items():
        if task.scorer:
            own = tasks.add_parser(name, help=task.scorer.__doc__)
            add_options(own, task.scorer)
            own.add_argument("--json", action="store_true", help="print the metrics as JSON")
            own.set_defaults(scorer=task.scorer)


def run(args: Namespace) -> None:
    files = {n: value for n, value in vars(args).items() if n not in ("run", "json", "scorer")}
    print_metrics(args.scorer(**files), args.json)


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
