"""score a model on a shard set"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from seesay.scoring.report import print_metrics


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("data", metavar="DATA", help="a shard set")
    parser.add_argument(
        "--swap-images", action="store_true", help="show each dialog another dialog's picture"
    )
    parser.add_argument(
        "--submission", type=Path, metavar="FILE", help="write VisDial's ranks for EvalAI"
    )
    parser.add_argument(
        "--batch-size", type=int, default=64, metavar="N", help="turns at once (default: 64)"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")


def run(args: Namespace) -> None:
    from seesay.evaluation import evaluate
    from seesay.models.folder import load_model

    model = load_model(args.model)
    metrics = evaluate(
        model, args.data, args.swap_images, submission=args.submission, batch_size=args.batch_size
    )
    print_metrics(metrics, args.json)
    if args.submission:
        print(f"seesay: wrote {args.submission}", file=sys.stderr)
