"""Sequences as one prefix tree, in which a picture or a history that they share is read once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from seesay.models.packing import Movable, Packed, concatenate, distinct, prefix_tree
from seesay.models.vlm.prompt import Picture
from seesay_kernels import Adjacency


@dataclass(frozen=True)
class Tree(Packed):
    picture_nodes: Tensor  # [R]
    picture_rows: Tensor  # [R, width]

    def embed(self, embedding: nn.Module) -> Tensor:
        """[1, T, width]"""
        words = embedding(self.tokens)
        if not len(self.picture_nodes):
            return words[None]
        return words.index_copy(0, self.picture_nodes, self.picture_rows.to(words.dtype))[None]


def pack_tree(
    sequences: Sequence[list[int]],
    pictures: Iterable[Picture] = (),
    roots: Sequence[int] | None = None,
    past_lengths: Sequence[int] = (0,),
) -> tuple[Tree, Sequence[Tensor]]:
    """Also gives each sequence's nodes. Each continues the past that its root names, whose keys
    lie end to end before those of the tree."""
    tree = prefix_tree(sequences, roots or [0] * len(sequences))
    lengths = np.array(past_lengths)
    ends, total = lengths.cumsum(), int(lengths.sum())
    chains = np.arange(total) - 1
    chains[(ends - lengths)[lengths > 0]] = -1
    lasts = np.where(lengths > 0, ends - 1, -1)
    parents = np.where(tree.parents < 0, lasts[tree.roots], total + tree.parents)
    adjacency = Adjacency.from_parents(torch.from_numpy(np.concatenate([chains, parents])), total)

    nodes, rows = np.flatnonzero(tree.tokens < 0), np.zeros((0, 0), np.float32)
    if len(nodes):
        shown, _ = distinct(pictures, lambda picture: int(picture.tokens[0]))
        rows, tokens = (np.concatenate(part) for part in zip(*shown, strict=True))
        order = tokens.argsort()
        rows = rows[order[tokens.searchsorted(tree.tokens[nodes], sorter=order)]]
    positions = tree.depths + lengths[tree.roots]
    words, at = torch.from_numpy(tree.tokens.clip(0)), torch.from_numpy(positions)[None]
    packed = Tree(words, at, adjacency, torch.from_numpy(nodes), torch.from_numpy(rows))
    return packed, torch.from_numpy(tree.paths).split(tree.lengths.tolist())


@dataclass(frozen=True)
class Targets(Movable):
    """What is to be predicted. Only `nodes` get logits."""

    nodes: Tensor
    table: Tensor  # [3, tokens]: each one's index in `nodes`, token and candidate
    count: int  # of the candidates

    @classmethod
    def of(cls, paths: Sequence[Tensor], candidates: Sequence[list[int]]) -> Self:
        """Each candidate is predicted at the last nodes of its path."""
        lengths = [len(tokens) for tokens in candidates]
        lasts = torch.cat([path[-n:] for path, n in zip(paths, lengths, strict=True)])
        nodes, rows = lasts.unique(return_inverse=True)
        owners = torch.repeat_interleave(torch.tensor(lengths))
        return cls(nodes, torch.stack([rows, concatenate(candidates), owners]), len(candidates))
