"""answer a question about a picture, an album or a folder of pictures, or chat"""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from pathlib import Path

from seesay.errors import SeesayError
from seesay.files import user_path
from seesay_cli.options import add_decoding_options, add_model_options

FIGURE_TYPES = (".png", ".jpg", ".jpeg", ".webp", ".pdf")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_model_options(parser)
    add(
        "image",
        type=os.path.expanduser,
        metavar="IMAGE",
        help="a picture, a folder of pictures, an album's graph (.json), or - for none",
    )
    add("question", metavar="QUESTION", nargs="?", help="without one, a chat")
    add("--caption", default="", metavar="TEXT", help="a sentence that describes the picture")
    add("--system", default="", metavar="TEXT", help="instructions, for a pretrained model")
    add(
        "--turn",
        nargs=2,
        action="append",
        default=[],
        metavar=("QUESTION", "ANSWER"),
        help="an earlier turn; repeat it, oldest first",
    )
    add("--options", nargs="+", metavar="ANSWER", help="rank these in place of writing an answer")
    add("--explain", type=_figure, metavar="FILE", help="draw what the latest answer attended to")
    add("--out", type=user_path, metavar="FILE", help="for a folder: its answers, .csv or .jsonl")
    add("--precision", choices=["auto", "fp32", "bf16", "int8"], default="auto")
    add(
        "--features",
        type=_named_file,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="for a model trained on imported features: the file that holds those of IMAGE",
    )

    add = parser.add_argument_group("an album").add_argument
    add("--images", action="append", default=[], metavar="FOLDER", help="of its photos")
    add("--graph-id", metavar="ID", help="which graph, if the file holds several")

    add_decoding_options(parser)


def run(args: Namespace) -> None:
    if Path(args.image).is_dir():
        from seesay_cli.folder import ask_folder

        ask_folder(args)
        return
    if args.out:
        raise SeesayError(f"--out goes with a folder of pictures, and {args.image} is none")
    from seesay_cli.chat import Chat

    chat = Chat(args)
    for question in _typed_questions() if args.question is None else [args.question]:
        chat.ask(question)


def _figure(name: str) -> Path:
    path = user_path(name)
    if path.suffix.lower() not in FIGURE_TYPES:
        raise ArgumentTypeError(f"{name} must end in one of {', '.join(FIGURE_TYPES)}")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def _named_file(text: str) -> tuple[str, str]:
    name, _, file = text.partition("=")
    if not file:
        raise ArgumentTypeError(f"{text} is not NAME=FILE, such as regions=val.h5")
    return name, os.path.expanduser(file)


def _typed_questions() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` line editing)

        print("Ask a question. Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if line.strip():
            yield line.strip()
