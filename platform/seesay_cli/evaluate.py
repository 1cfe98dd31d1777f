"""score a model on a shard set, or on a file of questions"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from seesay.scoring.bert_score import BertScore
from seesay.scoring.report import print_metrics
from seesay_cli.prepare import add_record_options

FILES = {
    "submission": "VisDial's ranks, for EvalAI",
    "dst": "COMET's API calls",
    "responses": "COMET's replies",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder")
    add("data", metavar="DATA", help="a shard set, or your own JSON, CSV, TSV or Parquet file")
    add("--swap-images", action="store_true", help="show other pictures, and give the gain")
    add("--loss", action="store_true", help="also give the loss for each token of the answers")
    add("--predictions", metavar="FILE", help="write every answer, as .csv or .jsonl")
    add("--report", metavar="FILE", help="write a page (.html) of the wrong answers")
    add("--seed", type=int, default=0, metavar="N", help="for sampling and candidates (default: 0)")
    add("--json", action="store_true", help="print the metrics as JSON")

    add = parser.add_argument_group("your own file").add_argument
    add_record_options(add)
    add("--skip-bad", action="store_true", help="list and leave out faulty records")

    add = parser.add_argument_group("running").add_argument
    add("--workers", type=int, default=1, metavar="N", help="more than 1 run on Ray (default: 1)")
    add("--batch-size", type=int, default=64, metavar="N", help="turns at once (default: 64)")
    add(
        "--precision",
        choices=["fp32", "bf16", "int8", "auto"],
        default="fp32",
        help="the others can be faster, and move the figures a little (default: fp32)",
    )

    add = parser.add_argument_group("writing answers").add_argument
    add("--beams", type=int, default=1, metavar="N", help="for beam search (default: 1, greedy)")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample (default: 0)")
    add("--top-p", type=float, default=1.0, metavar="P", help="with a temperature (default: 1)")
    add("--max-tokens", type=int, metavar="N", help="of an answer (default: 64; 160 for COMET)")

    add = parser.add_argument_group("official prediction files").add_argument
    for name, content in FILES.items():
        add(f"--{name}", type=Path, metavar="FILE", help=f"write {content}")

    comet = parser.add_argument_group("COMET")
    comet.add_argument(
        "--protocol",
        choices=["joint", "official", "end-to-end"],
        help="a model of either of the last two can follow both (default: the model's own)",
    )
    comet.add_argument(
        "--candidates",
        type=int,
        default=100,
        metavar="N",
        help="replies to rank for retrieval, or 0 to leave it out (default: 100)",
    )
    add = comet.add_mutually_exclusive_group().add_argument
    add("--bert-score", default=BertScore.model, metavar="MODEL", help="(default: %(default)s)")
    add("--no-bert-score", action="store_true", help="leave out BERTScore, and download nothing")
    comet.add_argument(
        "--bert-score-layer", type=int, metavar="N", help="(default: BERTScore's authors' choice)"
    )


def run(args: Namespace) -> None:
    from seesay.evaluation import Decoding, evaluate

    files = {name: getattr(args, name) for name in (*FILES, "predictions", "report")}
    decoding = Decoding(
        max_tokens=args.max_tokens, beams=args.beams, temperature=args.temperature, top_p=args.top_p
    )
    metrics = evaluate(
        args.model,
        args.data,
        args.swap_images,
        workers=args.workers,
        batch_size=args.batch_size,
        precision=args.precision,
        decoding=decoding,
        protocol=args.protocol,
        candidates=args.candidates,
        bert_score=None
        if args.no_bert_score
        else BertScore(args.bert_score, args.bert_score_layer),
        seed=args.seed,
        loss=args.loss,
        images=args.images,
        columns=args.columns,
        skip_bad=args.skip_bad,
        **files,
    )
    if args.swap_images and not args.json:
        print("With swapped pictures. A gain is what the right ones add.", file=sys.stderr)
    print_metrics(metrics, args.json)
    for path in filter(None, files.values()):
        print(f"seesay: wrote {path}", file=sys.stderr)
