"""Writes and scores the file of ranks that VisDial's challenge on EvalAI takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from seesay.dialog import Dialog, Turn
from seesay.scoring.metrics import FileFormat, Metrics, Predictions
from seesay.scoring.predictions import Layout, pair_with_turns, true_dialogs
from seesay.scoring.ranks import has_labels, rank_metrics, ranks_from_scores
from seesay.scoring.ratios import Ratios
from seesay.tasks.records import read_json
from seesay.tasks.visdial import VisDial


class _Entry(Struct):
    image_id: int
    round_id: int  # from 1
    ranks: list[int]


def _format_ranks(dialog: Dialog, given: Predictions) -> list[_Entry]:
    return [_Entry(int(dialog.id), n + 1, ranks) for n, ranks in given.ranks.items()]


class VisDialMetrics(Metrics):
    files: ClassVar[Mapping[str, FileFormat]] = {
        "submission": FileFormat(
            holds_ranks=True,
            entries=_format_ranks,
            start=r'\{"image_id":\d+,"round_id":\d+,"ranks":\[.*\]\}',
        )
    }


def score_visdial(dialogs: Path, ranks: Path, dense: Path | None = None) -> dict[str, float]:
    truth = true_dialogs(VisDial(dialogs=str(dialogs), dense=str(dense) if dense else None))
    entries = read_json(ranks, list[dict[str, Any]], "a VisDial submission")
    layout = Layout("image_id", "round_id", 1, has_labels, _parse_ranks)
    means = Ratios()
    for dialog, turn, given in pair_with_turns(truth, ranks, entries, layout):
        means.add(dialog.id, rank_metrics(turn, given or _worst_ranks(turn)))
    return means.metrics()


def _worst_ranks(turn: Turn) -> list[int]:
    return ranks_from_scores(turn, [0] * len(turn.options))


def _parse_ranks(entry: dict[str, Any], turn: Turn) -> list[int]:
    ranks, count = msgspec.convert(entry, _Entry, strict=False).ranks, len(turn.options)
    if len(ranks) != count:
        raise ValueError(f"{len(ranks)} ranks for {count} options")
    if unused := set(range(1, count + 1)).difference(ranks):
        raise ValueError(f"no option has rank {min(unused)}: give each of 1 to {count} once")
    return ranks
