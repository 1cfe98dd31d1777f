"""What `seesay ask` does with a folder: one question about every picture in it."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

import seesay
from seesay.answer_files import as_csv, check_table, write_table
from seesay.errors import SeesayError, note
from seesay.files import PICTURE_SUFFIXES, printable
from seesay_cli.chat import report_unknown_words
from seesay_cli.options import decoding_options

COLUMNS = "image", "answer", "confidence"


def ask_folder(args: Namespace) -> None:
    folder = Path(args.image)
    if not (args.question or "").strip():
        raise SeesayError(f"{folder} is a folder: give the question to ask about each picture")
    if args.explain or args.features or args.images or args.graph_id:
        raise SeesayError("--explain, --features, --images and --graph-id do not go with a folder")
    if args.out:
        check_table(args.out, COLUMNS)
    paths = _pictures_in(folder)
    assistant = seesay.load(args.model, precision=args.precision, tiles=args.tiles)
    report_unknown_words(assistant, args.question, args.caption, *args.options or ())
    asked = args.question, [tuple(turn) for turn in args.turn], args.caption, args.options or ()
    replies = assistant.reply_to_each(paths, *asked, args.system, **decoding_options(args))

    rows = []
    interval_s = 0.1 if sys.stderr.isatty() else 15  # a log file needs few lines
    with tqdm(replies, "ask", len(paths), unit=" pictures", mininterval=interval_s) as bar:
        for reply, path in zip(bar, paths, strict=True):
            if isinstance(reply, SeesayError):
                bar.write(f"seesay: {reply}", sys.stderr)
            else:
                cells = printable(path.relative_to(folder)), reply.answer, reply.confidence
                rows.append(dict(zip(COLUMNS, cells, strict=True)))
    if not rows:
        raise SeesayError(f"no picture in {folder} can be read")
    if args.out:
        write_table(args.out, COLUMNS, rows)
    else:
        print(as_csv(COLUMNS, rows), end="")
    done = f"answered for {len(rows):,} of {len(paths):,} pictures"
    note(f"{done}{f', in {args.out}' if args.out else ''}")


def _pictures_in(folder: Path) -> list[Path]:
    """In it and below. Hidden files, such as a Mac's `._` twin of each, are none."""
    pictures: list[Path] = []
    others: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=_report, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # a link may lead back up
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            named = path.suffix.lower() in PICTURE_SUFFIXES or not path.suffix
            is_device = path.exists() and not path.is_file()  # a pipe would be read for ever
            (pictures if named and not is_device else others).append(path)
    if others:
        example = printable(others[0].relative_to(folder))
        note(f"left out {len(others):,} other files, such as {example}")
    if not pictures:
        raise SeesayError(f"{folder} holds no pictures")
    return pictures


def _report(error: OSError) -> None:
    note(f"{error.filename} cannot be read: {error.strerror}")
