"""Turn dialogs and their pictures into shards to train on."""

import argparse
from collections.abc import Callable
from typing import Any

FEATURES_HELP = (
    "any of patches, cls, grid and regions, each as NAME[=MODEL or FILE][,size=N][,layer=N]: "
    "for example grid=vgg19 regions=features.h5"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tasks = parser.add_subparsers(title="tasks", dest="task", metavar="TASK", required=True)

    def task(name: str, about: str) -> argparse.ArgumentParser:
        # An option that is not given takes its default from the task's `Source`.
        parser = tasks.add_parser(
            name, help=about, description=about, argument_default=argparse.SUPPRESS
        )
        _add_common_options(parser)
        return parser

    visdial = task("visdial", "VisDial v0.9 or v1.0, one split at a time.")
    visdial.add_argument("--dense", metavar="FILE", help="dense annotations")
    comet = task("comet", "COMET's dialogs and memory graphs, one split at a time.")
    comet.add_argument("--graphs", nargs="+", action="extend", metavar="FILE", help="memory graphs")
    for published in (visdial, comet):
        published.add_argument("--dialogs", required=True, metavar="FILE", help="the split's JSON")
        published.add_argument(
            "--images", nargs="+", action="extend", metavar="DIR", help="folders of photos"
        )

    albums = task("comet-generated", "Make albums and dialogs in COMET's format, in three splits.")
    _add_sizes(albums, "albums", 300)
    albums.add_argument("--dialogs-per-album", type=int, metavar="N", help="(default: 10)")
    albums.add_argument("--memories", type=int, metavar="N", help="in an album (default: 100)")
    albums.add_argument(
        "--groups-only", action="store_true", help="ask only what an event, day or trip answers"
    )
    albums.add_argument("--timestamps", action="store_true", help="do not withhold the times")

    mnist = task("mnist-dialog", "Make MNIST Dialog as URL/train, URL/val and URL/test.")
    _add_sizes(mnist, "images", 30_000)
    mnist.add_argument("--grid", type=int, metavar="N", help="digits a side (default: 4)")
    mnist.add_argument("--dialogs-per-image", type=int, metavar="N", help="(default: 3)")

    original = task("mnist-dialog-published", "MNIST Dialog as its authors published it.")
    original.add_argument("folder", metavar="DIR", help="holds dataset.json and imgs/")

    for name, files in {"jsonl": "JSON Lines or JSON", "table": "CSV, TSV or Parquet"}.items():
        own = task(name, f"Your own questions, dialogs or chats, as {files}.")
        own.add_argument("dialogs", metavar="FILE")
        add_record_options(own.add_argument)
        own.add_argument(
            "--holdout",
            type=float,
            metavar="SHARE",
            help="write URL/train and URL/val, with this share of the pictures in val",
        )


def add_record_options(add: Callable[..., object]) -> None:
    """How to read a user's own file."""
    add("--images", metavar="DIR", help="where image paths start (default: by FILE)")
    add(
        "--columns",
        nargs="+",
        action=_Columns,
        metavar="ROLE=NAME",
        help="which column or key holds the image, question, answer or kind",
    )


class _Columns(argparse.Action):
    def __call__(self, _: Any, args: Any, values: Any, option: str | None = None) -> None:
        if unpaired := [value for value in values if not all(value.partition("="))]:
            raise argparse.ArgumentError(self, f"{unpaired[0]} is not ROLE=NAME, as in image=scan")
        earlier = getattr(args, self.dest, None) or {}
        setattr(args, self.dest, earlier | dict(value.split("=", 1) for value in values))


def _add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="URL", help="a folder or fsspec URL")
    pictures = parser.add_mutually_exclusive_group()
    pictures.add_argument(
        "--features", nargs="+", action="extend", metavar="NAME", help=FEATURES_HELP
    )
    pictures.add_argument("--text-only", action="store_true", help="read no images")
    parser.add_argument("--skip-bad", action="store_true", help="list and leave out faulty records")
    parser.add_argument(
        "--ray",
        action=argparse.BooleanOptionalAction,
        default=None,
        help="extract on Ray (default: if the job is long and Ray has more to work with)",
    )


def _add_sizes(parser: argparse.ArgumentParser, unit: str, default: int) -> None:
    parser.add_argument("--train", type=int, metavar="N", help=f"{unit} (default: {default})")
    for split in ("--val", "--test"):
        parser.add_argument(split, type=int, metavar="N", help=f"{unit} (default: train / 3)")
    parser.add_argument("--seed", type=int, metavar="N", help="(default: 0)")


def run(args: argparse.Namespace) -> None:
    from seesay.prepare import prepare
    from seesay.shards import ShardSet

    settings = {key: value for key, value in vars(args).items() if key not in ("run", "out", "ray")}
    for url in prepare(settings, args.out, ray=args.ray):
        manifest = ShardSet(url).manifest
        print(f"{url}: {manifest.dialogs:,} dialogs, {manifest.turns:,} turns")
