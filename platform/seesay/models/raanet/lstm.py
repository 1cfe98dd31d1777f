"""An LSTM that reads many sentences as prefix trees: a prefix they share is read once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from seesay.linear import linear
from seesay.models.packing import Movable, prefix_tree


@dataclass(frozen=True)
class Forest(Movable):
    """Prefix trees in the order in which an LSTM reads them: level by level."""

    vocabulary: Tensor  # the distinct tokens
    words: Tensor  # [nodes]: each one's index in `vocabulary`
    forks: Tensor  # for each level, the indices in the level above of the nodes that have children
    parents: Tensor  # [nodes]: each one's index among its level's `forks`
    node_counts: list[int]  # of each level
    fork_counts: list[int]
    paths: Tensor  # the node of each word of each sentence, end to end
    lengths: Tensor  # [sentences]

    @classmethod
    def of(cls, sentences: Sequence[list[int]], roots: Sequence[int] | None = None) -> Self:
        """Each sentence goes under its root: by default the first."""
        tree = prefix_tree(sentences, roots or [0] * len(sentences))
        order = tree.depths.argsort(stable=True)
        index, depths = order.argsort(), tree.depths[order]
        level_starts = depths.searchsorted(depths - 1)
        above = np.where(depths > 0, index[tree.parents[order]] - level_starts, tree.roots[order])
        is_fork = (np.diff(above, prepend=-1) != 0) | (np.diff(depths, prepend=-1) != 0)
        parents = is_fork.cumsum() - 1 - depths[is_fork].searchsorted(depths)
        vocabulary, words = np.unique(tree.tokens[order], return_inverse=True)
        return cls(
            vocabulary=torch.from_numpy(vocabulary),
            words=torch.from_numpy(words),
            forks=torch.from_numpy(above[is_fork]),
            parents=torch.from_numpy(parents),
            node_counts=np.bincount(depths).tolist(),
            fork_counts=np.bincount(depths[is_fork]).tolist(),
            paths=torch.from_numpy(index[tree.paths]),
            lengths=torch.from_numpy(tree.lengths),
        )

    @property
    def ends(self) -> Tensor:
        """Each sentence's last node."""
        return self.paths[self.lengths.cumsum(0) - 1]


def rows(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, with a backward pass that sums in a fixed order, unlike indexing's."""
    return nn.functional.embedding(index, table)


def bags(forest: Forest, embedding: nn.Embedding) -> Tensor:
    """The sum of each sentence's words."""
    words = rows(embedding(forest.vocabulary), forest.words[forest.paths])
    return torch.segment_reduce(words, "sum", lengths=forest.lengths, unsafe=True)


class PrefixLstm(nn.Module):
    """One layer of `nn.LSTM`, with its weights and their names."""

    weight_ih_l0: Tensor
    weight_hh_l0: Tensor
    bias_ih_l0: Tensor
    bias_hh_l0: Tensor

    def __init__(self, word_width: int, width: int) -> None:
        super().__init__()
        self.width = width
        for name, parameter in nn.LSTM(word_width, width).named_parameters():
            self.register_parameter(name, parameter)

    def forward(
        self, vectors: Tensor, forest: Forest, start: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """The hidden state of every node.

        `vectors` embed `forest.vocabulary`. `start` is the roots' states: by default one of zeros.
        """
        hidden, cell = start or vectors.new_zeros(2, 1, self.width)
        # The matmuls run once for each distinct word, and once for each parent.
        from_words = linear(vectors, self.weight_ih_l0, self.bias_ih_l0 + self.bias_hh_l0)
        states = []
        for words, forks, parents in zip(
            forest.words.split(forest.node_counts),
            forest.forks.split(forest.fork_counts),
            forest.parents.split(forest.node_counts),
            strict=True,
        ):
            from_state = linear(rows(hidden, forks), self.weight_hh_l0)
            gates = rows(from_state, parents).add_(rows(from_words, words))
            hidden, cell = _update(gates, rows(cell, forks[parents]))
            states.append(hidden)
        return torch.cat(states)

    def step(self, vectors: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """One word for each state."""
        from_words = linear(vectors, self.weight_ih_l0, self.bias_ih_l0 + self.bias_hh_l0)
        return _update(linear(hidden, self.weight_hh_l0) + from_words, cell)

    def read(self, forest: Forest, embedding: nn.Embedding) -> Tensor:
        """Each sentence's last hidden state."""
        return rows(self(embedding(forest.vocabulary), forest), forest.ends)


def _update(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, dim=1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell
