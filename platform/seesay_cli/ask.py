"""answer a question about a picture, or chat about it"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("image", metavar="IMAGE", help="a picture file")
    parser.add_argument("question", metavar="QUESTION", nargs="?", help="without one, a chat")
    parser.add_argument("--caption", default="", help="a sentence that describes the picture")


def run(args: Namespace) -> None:
    import seesay
    from seesay.vision import read_image

    image = read_image(args.image)
    model = seesay.load(args.model)
    history: list[tuple[str, str]] = []
    for question in _typed_questions() if args.question is None else [args.question]:
        answer = model.answer(image, question, history, args.caption)
        print(answer, flush=True)
        history.append((question, answer))


def _typed_questions() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` line editing)

        print("Ask about the picture. Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if line.strip():
            yield line.strip()
