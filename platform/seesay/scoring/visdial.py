"""Writes and scores the file of ranks that VisDial's challenge on EvalAI takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.scoring.means import Means
from seesay.scoring.predictions import Layout, pair_with_turns, true_dialogs
from seesay.scoring.ranks import has_labels, rank_metrics, ranks_from_scores
from seesay.tasks.records import read_json
from seesay.tasks.visdial import VisDial


class _Entry(Struct):
    image_id: int
    round_id: int  # from 1
    ranks: list[int]


def score_visdial(dialogs: Path, ranks: Path, dense: Path | None = None) -> dict[str, float]:
    truth = true_dialogs(VisDial(dialogs=str(dialogs), dense=str(dense) if dense else None))
    entries = read_json(ranks, list[dict[str, Any]], "a VisDial submission")
    layout = Layout("image_id", "round_id", 1, has_labels, _parse_ranks)
    means = Means()
    for dialog, turn, given in pair_with_turns(truth, ranks, entries, layout):
        means.add(dialog.id, rank_metrics(turn, given or _worst_ranks(turn)))
    return means.metrics()


@contextmanager
def writing_submission(path: Path) -> Iterator[Callable[[Prompt, list[int]], None]]:
    """Gives a function that adds one turn's ranks. The file takes its name once it is whole."""
    if path.is_dir():
        raise SeesayError(f"{path} is a folder: name the submission file")
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f"{path.name}.part")
    try:
        with part.open("wb") as file:

            def add(prompt: Prompt, ranks: list[int]) -> None:
                entry = _Entry(int(prompt.dialog.id), prompt.round + 1, ranks)
                file.write((b",\n" if file.tell() > 1 else b"") + msgspec.json.encode(entry))

            file.write(b"[")
            yield add
            file.write(b"]\n")
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def _worst_ranks(turn: Turn) -> list[int]:
    return ranks_from_scores(turn, [0] * len(turn.options))


def _parse_ranks(entry: dict[str, Any], turn: Turn) -> list[int]:
    ranks, count = msgspec.convert(entry, _Entry, strict=False).ranks, len(turn.options)
    if len(ranks) != count:
        raise ValueError(f"{len(ranks)} ranks for {count} options")
    if unused := set(range(1, count + 1)).difference(ranks):
        raise ValueError(f"no option has rank {min(unused)}: give each of 1 to {count} once")
    return ranks
