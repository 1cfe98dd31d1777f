"""score anyone's prediction files with a task's official metrics"""

from argparse import ArgumentParser, Namespace

from seesay.files import user_path
from seesay.scoring.bert_score import BertScore
from seesay.scoring.report import print_metrics

# For each task: its files, as (option, whether it is required, help).
FILES = {
    "visdial": [
        ("--dialogs", True, "VisDial's file of the split, with the true answers"),
        ("--ranks", True, "the ranks of every round's options, as EvalAI takes them"),
        ("--dense", False, "the dense annotations, for NDCG"),
    ],
    "comet": [
        ("--dialogs", True, "COMET's file of the split"),
        ("--dst", True, "the predicted API calls"),
        ("--responses", False, "the predicted replies, for BLEU"),
    ],
}


def add_arguments(parser: ArgumentParser) -> None:
    tasks = parser.add_subparsers(title="tasks", dest="task", required=True)
    for name, files in FILES.items():
        task = tasks.add_parser(name, help=", ".join(option for option, *_ in files))
        for option, required, text in files:
            task.add_argument(option, type=user_path, metavar="FILE", required=required, help=text)
        task.add_argument("--json", action="store_true", help="print the metrics as JSON")
    add = tasks.choices["comet"].add_argument
    add(
        "--bert-score",
        nargs="?",
        const=BertScore.model,
        metavar="MODEL",
        help="add the replies' BERTScore (MODEL is %(const)s if left out)",
    )
    add("--bert-score-layer", type=int, metavar="N", help="(default: BERTScore's authors' choice)")


def run(args: Namespace) -> None:
    if args.task == "visdial":
        from seesay.scoring.visdial import score_visdial

        metrics = score_visdial(args.dialogs, args.ranks, args.dense)
    else:
        from seesay.scoring.comet.files import score_comet

        bert_score = BertScore(args.bert_score, args.bert_score_layer) if args.bert_score else None
        metrics = score_comet(args.dialogs, args.dst, args.responses, bert_score)
    print_metrics(metrics, args.json)
