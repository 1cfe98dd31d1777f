"""score a model on a shard set"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from typing import Any


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("data", metavar="DATA", help="a shard set")
    parser.add_argument(
        "--swap-images", action="store_true", help="show each dialog another dialog's picture"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")


def run(args: Namespace) -> None:
    from seesay.evaluation import evaluate
    from seesay.models.folder import load_model

    metrics = evaluate(load_model(args.model), args.data, args.swap_images)
    print(json.dumps(metrics, indent=2) if args.json else "\n".join(_lines(metrics)))


def _lines(metrics: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield f"{indent}{name}"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent + name:24}{round(value, 4)}"
