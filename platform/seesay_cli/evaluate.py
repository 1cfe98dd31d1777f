"""score a model on a shard set, or on a file of questions"""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from seesay.errors import note
from seesay.tasks import TASKS
from seesay_cli.options import (
    add_decoding_options,
    add_model_options,
    add_options,
    decoding_options,
)
from seesay_cli.score import print_metrics

FILE_OPTIONS = "images", "columns", "skip_bad"
OWN_OPTIONS = "swap_images", "workers", "batch_size", "precision", "loss", "predictions", "report"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_model_options(parser)
    add("data", metavar="DATA", help="a shard set, or your own JSON, CSV, TSV or Parquet file")
    add("--swap-images", action="store_true", help="show other pictures, and give the gain")
    add("--loss", action="store_true", help="also give the loss for each token of the answers")
    add("--predictions", metavar="FILE", help="write every answer, as .csv or .jsonl")
    add("--report", metavar="FILE", help="write a page (.html) of the wrong answers")
    add("--json", action="store_true", help="print the metrics as JSON")

    add_options(parser.add_argument_group("your own file"), TASKS["jsonl"], FILE_OPTIONS)

    add = parser.add_argument_group("running").add_argument
    add("--workers", type=int, default=1, metavar="N", help="more than 1 run on Ray (default: 1)")
    add("--batch-size", type=int, default=64, metavar="N", help="turns at once (default: 64)")
    add(
        "--precision",
        choices=["fp32", "bf16", "int8", "auto"],
        default="fp32",
        help="the others can be faster, and move the figures a little (default: fp32)",
    )

    add_decoding_options(parser)

    added = {"seed"}
    for name, task in TASKS.items():
        group, names = parser.add_argument_group(name), {f.name for f in fields(task.metrics)}
        add_options(group, task.metrics, names - added)
        for file, layout in task.metrics.files.items():
            if file not in added:
                group.add_argument(f"--{file}", metavar="FILE", help=f"write {layout.help}")
        added |= names | task.metrics.files.keys()
    parser.set_defaults(seed=0, passed_on=(*added, *FILE_OPTIONS, *OWN_OPTIONS))


def run(args: Namespace) -> None:
    from seesay.evaluation import Decoding, evaluate
    from seesay.models.folder import with_tiles

    options = {name: value for name, value in vars(args).items() if name in args.passed_on}
    decoding = Decoding(**decoding_options(args))
    metrics = evaluate(with_tiles(args.model, args.tiles), args.data, decoding=decoding, **options)
    if args.swap_images and not args.json:
        print("With swapped pictures. A gain is what the right ones add.", file=sys.stderr)
    print_metrics(metrics, args.json)
    official = dict.fromkeys(name for task in TASKS.values() for name in task.metrics.files)
    for path in filter(None, map(options.get, (*official, "predictions", "report"))):
        note(f"wrote {path}")
