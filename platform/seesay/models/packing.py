"""Sequences laid end to end, with no padding, and merged into prefix trees."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from seesay_kernels import Adjacency


@dataclass(frozen=True)
class Movable:
    """A record whose tensors move to a device together."""

    def to(self, device: torch.device) -> Self:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        moved = {name: part.to(device) for name, part in parts.items() if hasattr(part, "to")}
        return replace(self, **moved)


def tensors(record: object) -> Iterator[Tensor]:
    if isinstance(record, Tensor):
        yield record
    elif is_dataclass(record):
        for field in fields(record):
            yield from tensors(getattr(record, field.name))


@dataclass(frozen=True)
class Packed(Movable):
    tokens: Tensor  # [T]
    positions: Tensor  # [1, T]: each token's position in its sequence
    adjacency: Adjacency  # who sees whom among these tokens


def pack(sequences: Sequence[Sequence[int]], size: int = 0) -> tuple[Packed, Tensor]:
    """Each token sees its own sequence. Also gives the segment ids: each token's sequence.

    Up to `size` tokens, it pads with sequences of one token.
    """
    sequences = [*sequences, *[[0]] * (size - sum(map(len, sequences)))]
    lengths = torch.tensor([len(sequence) for sequence in sequences], dtype=torch.int64)
    segment_ids = torch.repeat_interleave(lengths)
    positions = positions_in_segments(segment_ids, lengths).int()[None]
    adjacency = Adjacency.from_segments(segment_ids)
    return Packed(concatenate(sequences), positions, adjacency), segment_ids


def positions_in_segments(segment_ids: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(len(segment_ids)) - (lengths.cumsum(0) - lengths)[segment_ids]


class PrefixTree(NamedTuple):
    """A node is a token that follows its ancestors. Depth first, those stay near it."""

    tokens: np.ndarray  # [nodes]
    parents: np.ndarray  # -1 at depth 0
    depths: np.ndarray
    roots: np.ndarray
    paths: np.ndarray  # the node of each token of each sequence, end to end
    lengths: np.ndarray  # [sequences]


def prefix_tree(sequences: Sequence[list[int]], roots: Sequence[int]) -> PrefixTree:
    """Sequences with the same root share the nodes of a common prefix. None may be empty."""
    keys = list(zip(roots, sequences, strict=True))
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    given_lengths = np.array([len(sequence) for sequence in sequences])
    # All tokens, of the sorted sequences: where each was given, and its sequence's number.
    lengths, rows = given_lengths[order], np.repeat(np.arange(len(order)), given_lengths[order])
    index, starts = np.arange(len(rows)), (lengths.cumsum() - lengths)[rows]
    depths = index - starts
    given = (given_lengths.cumsum() - given_lengths)[order][rows] + depths
    tokens, root_ids = concatenate(sequences).numpy()[given], np.array(roots)[order][rows]

    # A token is a new node from where its sequence first differs from the one before.
    above = index - lengths[rows - 1]
    differs = (rows == 0) | (depths >= lengths[rows - 1]) | (tokens != tokens[above])
    differs |= root_ids != root_ids[above]
    is_new = differs.cumsum() > (differs.cumsum() - differs)[starts]
    # Any other belongs to the latest node at its depth.
    nodes, by_depth = is_new.cumsum() - 1, depths.argsort(stable=True)
    nodes[by_depth] = nodes[by_depth][is_new[by_depth]][is_new[by_depth].cumsum() - 1]

    paths = np.empty_like(nodes)
    paths[given] = nodes
    parents = np.where(depths > 0, nodes[index - 1], -1)
    return PrefixTree(
        tokens[is_new], parents[is_new], depths[is_new], root_ids[is_new], paths, given_lengths
    )


def distinct[T](items: Iterable[T], key: Callable[[T], Hashable]) -> tuple[list[T], list[int]]:
    """The first item with each key, and every item's index among those."""
    firsts: dict[Hashable, tuple[int, T]] = {}
    indices = [firsts.setdefault(key(item), (len(firsts), item))[0] for item in items]
    return [item for _, item in firsts.values()], indices


def concatenate(sequences: Sequence[Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(sequences), np.int64))
