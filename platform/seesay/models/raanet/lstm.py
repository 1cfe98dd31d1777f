"""An LSTM that reads many sentences as prefix trees: a beginning they share is read once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from seesay.models.packing import Movable, concatenate
from seesay.products import linear


@dataclass(frozen=True)
class Forest(Movable):
    """A node is a word that follows its ancestors. Nodes lie level by level, below the roots."""

    vocabulary: Tensor  # the distinct tokens
    words: Tensor  # [nodes]: each one's place in `vocabulary`
    forks: Tensor  # for each level, the places in the level above of the nodes that have children
    parents: Tensor  # [nodes]: each one's place among its level's `forks`
    node_counts: list[int]  # of each level
    fork_counts: list[int]
    paths: Tensor  # the node of each word of each sentence, end to end
    lengths: Tensor  # [sentences]

    @property
    def ends(self) -> Tensor:
        """Each sentence's last node."""
        return self.paths[self.lengths.cumsum(0) - 1]


def grow(sentences: Sequence[Sequence[int]], roots: Sequence[int] | None = None) -> Forest:
    """The forest of `sentences`, none of them empty, each under its root: by default the first."""
    lengths = np.array([len(sentence) for sentence in sentences])
    vocabulary, tokens = np.unique(concatenate(sentences).numpy(), return_inverse=True)
    cursors, left = lengths.cumsum() - lengths, lengths
    places = np.zeros_like(lengths) if roots is None else np.array(roots)
    paths, grown = np.empty_like(tokens), 0
    words, forks, parents = [], [], []
    while len(cursors):
        above, parent = np.unique(places, return_inverse=True)
        nodes, places = np.unique(parent * len(vocabulary) + tokens[cursors], return_inverse=True)
        forks.append(above)
        parents.append(nodes // len(vocabulary))
        words.append(nodes % len(vocabulary))
        paths[cursors] = grown + places
        grown += len(nodes)
        going_on = left > 1
        cursors, left, places = cursors[going_on] + 1, left[going_on] - 1, places[going_on]
    return Forest(
        vocabulary=torch.from_numpy(vocabulary),
        words=torch.from_numpy(np.concatenate(words)),
        forks=torch.from_numpy(np.concatenate(forks)),
        parents=torch.from_numpy(np.concatenate(parents)),
        node_counts=[len(level) for level in words],
        fork_counts=[len(level) for level in forks],
        paths=torch.from_numpy(paths),
        lengths=torch.from_numpy(lengths),
    )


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
    ) -> tuple[Tensor, Tensor]:
        """The hidden state of every node, and the cell state of the last level's.

        `vectors` embed `forest.vocabulary`. `start` is the roots' states: by default one of zeros.
        """
        hidden, cell = start or vectors.new_zeros(2, 1, self.width)
        # The products are taken once for each distinct word, and once for each parent.
        bias = self.bias_ih_l0 + self.bias_hh_l0
        from_words = linear(vectors, self.weight_ih_l0, bias)
        states = []
        for words, forks, parents in zip(
            forest.words.split(forest.node_counts),
            forest.forks.split(forest.fork_counts),
            forest.parents.split(forest.node_counts),
            strict=True,
        ):
            from_state = linear(rows(hidden, forks), self.weight_hh_l0)
            gates = rows(from_state, parents).add_(rows(from_words, words))
            admit, keep, news, show = gates.chunk(4, dim=1)
            cell = keep.sigmoid() * rows(cell, forks[parents]) + admit.sigmoid() * news.tanh()
            hidden = show.sigmoid() * cell.tanh()
            states.append(hidden)
        return torch.cat(states), cell

    def read(self, forest: Forest, embedding: nn.Embedding) -> Tensor:
        """Each sentence's last hidden state."""
        states, _ = self(embedding(forest.vocabulary), forest)
        return rows(states, forest.ends)
