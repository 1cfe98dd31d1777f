"""Sequences laid end to end, with no padding."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from seesay_kernels import Adjacency

T = TypeVar("T")


@dataclass(frozen=True)
class Movable:
    """A record whose tensors move to a device together."""

    def to(self, device: torch.device) -> Self:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        moved = {name: part.to(device) for name, part in parts.items() if hasattr(part, "to")}
        return replace(self, **moved)


@dataclass(frozen=True)
class Packed(Movable):
    tokens: Tensor  # [T]
    positions: Tensor  # [1, T]: each token's place in its sequence
    adjacency: Adjacency  # who sees whom among these tokens


def pack(sequences: Sequence[Sequence[int]], *, causal: bool = False) -> tuple[Packed, Tensor]:
    """Each token sees its own sequence. Also gives that sequence's index for each token."""
    lengths = torch.tensor([len(sequence) for sequence in sequences], dtype=torch.int64)
    owners = torch.repeat_interleave(lengths)
    positions = places_in_sequences(owners, lengths)
    adjacency = Adjacency.from_segments(owners, causal=causal)
    return Packed(concatenate(sequences), positions.int()[None], adjacency), owners


def places_in_sequences(owners: Tensor, lengths: Tensor) -> Tensor:
    """Each packed token's place in its own sequence, from 0."""
    return torch.arange(len(owners)) - (lengths.cumsum(0) - lengths)[owners]


def distinct(items: Iterable[T], key: Callable[[T], Hashable]) -> tuple[list[T], list[int]]:
    """The first item with each key, and every item's place among those."""
    firsts: dict[Hashable, tuple[int, T]] = {}
    places = [firsts.setdefault(key(item), (len(firsts), item))[0] for item in items]
    return [item for _, item in firsts.values()], places


def concatenate(sequences: Sequence[Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(sequences), np.int64))
