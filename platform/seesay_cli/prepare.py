"""Turn dialogs and their pictures into shards to train on."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tasks = parser.add_subparsers(title="tasks", dest="task", required=True)

    def task(name: str, about: str) -> argparse.ArgumentParser:
        # An option that is not given takes its default from the task's `Source`.
        parser = tasks.add_parser(
            name, help=about, description=about, argument_default=argparse.SUPPRESS
        )
        parser.add_argument("--out", required=True, metavar="URL", help="a folder or fsspec URL")
        return parser

    mnist = task("mnist-dialog", "Generate MNIST Dialog as URL/train, URL/val and URL/test.")
    mnist.add_argument("--grid", type=int, metavar="N", help="digits a side (default: 4)")
    mnist.add_argument("--train", type=int, metavar="N", help="images (default: 30000)")
    for split in ("--val", "--test"):
        mnist.add_argument(split, type=int, metavar="N", help="images (default: train / 3)")
    mnist.add_argument("--dialogs-per-image", type=int, metavar="N", help="(default: 3)")
    mnist.add_argument("--seed", type=int, metavar="N", help="(default: 0)")


def run(args: argparse.Namespace) -> None:
    from seesay.prepare import prepare
    from seesay.shards import ShardSet

    settings = {key: value for key, value in vars(args).items() if key not in ("run", "out")}
    for url in prepare(settings, args.out):
        manifest = ShardSet(url).manifest
        print(f"{url}: {manifest.dialogs:,} dialogs, {manifest.turns:,} turns")
