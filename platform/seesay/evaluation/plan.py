"""Cuts a shard set into pieces of work, which are the same for any number of workers."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from seesay.scoring.metrics import Metrics
from seesay.scoring.ranks import has_labels
from seesay.shards import ShardSet

PIECE_TURNS = 512  # a worker holds the features of one piece at a time


class Piece(NamedTuple):
    dialogs: range
    lenders: list[int]  # for each, the dialog whose pictures it is shown: itself, unless swapped


@dataclass
class Plan:
    """What one pass over the text found."""

    dialogs: int = 0
    to_write: bool = False
    to_rank: bool = False
    has_true_ranks: bool = False
    has_albums: bool = False
    piece_starts: list[int] = field(default_factory=list)
    picture_starts: list[int] = field(default_factory=list)  # of runs that share their pictures
    ends_as_it_starts: bool = False  # with the same pictures

    def pieces(self, swap_images: bool) -> list[Piece]:
        lenders = self._other_pictures() if swap_images else list(range(self.dialogs))
        bounds = pairwise([*self.piece_starts, self.dialogs])
        return [Piece(range(start, stop), lenders[start:stop]) for start, stop in bounds]

    def _other_pictures(self) -> list[int]:
        """For each dialog, the last one before it with other pictures. The set wraps around."""
        wrapped = self.picture_starts[-1] if self.ends_as_it_starts else self.dialogs
        runs = pairwise([*self.picture_starts, self.dialogs])
        return [(start or wrapped) - 1 for start, stop in runs for _ in range(start, stop)]


def survey(data: ShardSet, metrics: Metrics) -> Plan:
    plan, turns = Plan(len(data)), PIECE_TURNS
    first = previous = None
    for index, dialog in enumerate(data.texts()):
        if turns >= PIECE_TURNS:
            plan.piece_starts.append(index)
            turns = 0
        turns += len(dialog.turns)
        if (pictures := dialog.images) != previous:
            plan.picture_starts.append(index)
        first, previous = first or pictures, pictures
        plan.to_write |= bool(metrics.written(dialog))
        plan.has_albums |= dialog.album is not None
        if not plan.has_true_ranks and (ranked := metrics.ranked(dialog)):
            plan.to_rank, plan.has_true_ranks = True, any(map(has_labels, ranked.values()))
    plan.ends_as_it_starts = first == previous
    return plan
