"""The `seesay` command. Each subcommand imports its machinery only when it runs."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from seesay.errors import SeesayError, note

# Each is a module of this package with `add_arguments(parser)` and `run(args)`.
COMMANDS = [
    *("demo", "prepare", "inspect", "train", "evaluate", "score"),
    *("ask", "serve", "bundle", "export"),
]


def build_parser(chosen: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="seesay", description="Train and serve models that talk about pictures."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"seesay_cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if name in chosen:  # some have to import every task for their options
            module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser((sys.argv[1:] if argv is None else argv)[:1])
    args, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in args or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse stops taking them at the first option
        args.overrides = [*args.overrides, *rest]
    try:
        args.run(args)
    except (SeesayError, OSError) as error:
        note(str(error))
        return 1
    except KeyboardInterrupt:
        note("interrupted")
        return 130
    return 0


def launch() -> int:
    """`main` as a whole process. A fifth of a short one would go on freeing PyTorch's modules."""
    status = None

    @atexit.register  # the first, and so the last to run
    def leave_at_once() -> None:
        if status is not None:
            sys.stdout.flush()
            os._exit(status)

    gc.set_threshold(100_000)
    status = main()
    return status
