"""prepare data, train both models, evaluate them and serve one"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from seesay.files import user_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--quick", action="store_true", help="every step, but too little training to learn"
    )
    parser.add_argument(
        "--out",
        type=user_path,
        default=Path("runs/demo"),
        metavar="DIR",
        help="default: %(default)s",
    )


def run(args: Namespace) -> None:
    from seesay_cli.run_demo import run_demo

    run_demo(args.out, args.quick)
