"""Cuts a shard set into pieces of work, which are the same for any number of workers."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from seesay.scoring.metrics import Metrics
from seesay.scoring.ranks import has_labels
from seesay.shards import ShardSet
from seesay.shards.order import shuffled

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
    pictures: list[int] = field(default_factory=list)  # for each dialog, the first with the same

    def pieces(self, swap_images: bool) -> list[Piece]:
        lenders = self._other_pictures() if swap_images else list(range(self.dialogs))
        bounds = pairwise([*self.piece_starts, self.dialogs])
        return [Piece(range(start, stop), lenders[start:stop]) for start, stop in bounds]

    def _other_pictures(self) -> list[int]:
        """At random, since neighbours in a user's file are often pictures of one kind."""
        distinct = sorted(set(self.pictures))
        ring = [distinct[n] for n in shuffled(len(distinct), seed=0, epoch=0)]
        before = {picture: ring[n - 1] for n, picture in enumerate(ring)}
        return [before[picture] for picture in self.pictures]


def survey(data: ShardSet, metrics: Metrics) -> Plan:
    plan, turns = Plan(len(data)), PIECE_TURNS
    by_name: dict[tuple[str, ...], int] = {}
    for index, dialog in enumerate(data.texts()):
        if turns >= PIECE_TURNS:
            plan.piece_starts.append(index)
            turns = 0
        turns += len(dialog.turns)
        stored_at = int(data.pictures[index])  # copies under other names are stored once too
        first = index if stored_at == index else plan.pictures[stored_at]
        plan.pictures.append(by_name.setdefault(dialog.images, first))
        plan.to_write |= bool(metrics.written(dialog))
        plan.has_albums |= dialog.album is not None
        if not plan.has_true_ranks and (ranked := metrics.ranked(dialog)):
            plan.to_rank, plan.has_true_ranks = True, any(map(has_labels, ranked.values()))
    return plan
