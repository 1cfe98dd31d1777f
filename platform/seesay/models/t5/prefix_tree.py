"""Candidate answers as one forest, so that a prefix they share is decoded once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class PrefixForest(NamedTuple):
    """A tree for each prompt. A node is a decoder input, and follows its ancestors."""

    tokens: Tensor  # [nodes]
    parents: Tensor  # [nodes]: -1 for a root, which holds the start token
    depths: Tensor  # [nodes]
    prompts: Tensor  # [nodes]
    # A candidate's score sums the log-probability of each of its targets at that target's node.
    targets: Tensor  # [targets]
    target_nodes: Tensor  # [targets]
    target_candidates: Tensor  # [targets], counted through all prompts


def prefix_forest(candidates: Sequence[Sequence[Sequence[int]]], start: int) -> PrefixForest:
    """`candidates[prompt][n]` is a list of tokens that closes with the end token."""
    nodes: list[tuple[int, int, int, int]] = []
    targets: list[tuple[int, int, int]] = []
    candidate = 0
    for prompt, options in enumerate(candidates):
        children: dict[tuple[int, int], int] = {}
        # Sorted, nodes come depth first: ancestors stay near, and the adjacency's tiles are few.
        for n in sorted(range(len(options)), key=lambda n: tuple(options[n])):
            node, token = -1, start
            for depth, target in enumerate(options[n]):
                parent, node = node, children.setdefault((node, token), len(nodes))
                if node == len(nodes):
                    nodes.append((token, parent, depth, prompt))
                targets.append((target, node, candidate + n))
                token = target
        candidate += len(options)
    return PrefixForest(*_columns(nodes, 4), *_columns(targets, 3))


def _columns(rows: Sequence[tuple[int, ...]], width: int) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64).view(-1, width).T.contiguous()
