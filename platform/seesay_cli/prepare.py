"""Turn dialogs and their pictures into shards to train on."""

import argparse

from seesay.tasks import TASKS
from seesay_cli.options import add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tasks = parser.add_subparsers(title="tasks", dest="task", metavar="TASK", required=True)
    for name, task in TASKS.items():
        own = tasks.add_parser(name, help=task.__doc__, description=task.__doc__)
        own.add_argument("--out", required=True, metavar="URL", help="a folder or fsspec URL")
        add_options(own, task)
        own.add_argument(
            "--ray",
            action=argparse.BooleanOptionalAction,
            help="extract on Ray (default: if the job is long and Ray has more to work with)",
        )


def run(args: argparse.Namespace) -> None:
    from seesay.prepare import prepare
    from seesay.shards import ShardSet

    settings = {key: value for key, value in vars(args).items() if key not in ("run", "out", "ray")}
    for url in prepare(settings, args.out, ray=args.ray):
        manifest = ShardSet(url).manifest
        print(f"{url}: {manifest.dialogs:,} dialogs, {manifest.turns:,} turns")
