"""A dialog's context as a graph: the picture's patches, and the caption."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from seesay.models.packing import Movable, concatenate
from seesay.models.standardize import Standardize
from seesay_kernels import Adjacency


@dataclass(frozen=True)
class Contexts(Movable):
    """The graphs of N dialogs, end to end. Each has its caption's node, then its P patches."""

    patches: Tensor  # [N, P, feature width]
    caption_tokens: Tensor  # [T]
    caption_owners: Tensor  # [T]: each token's dialog
    caption_shares: Tensor  # [T, 1]: one over the length of its caption
    edges: Adjacency


def pack_contexts(
    patches: Sequence[np.ndarray], captions: Sequence[Sequence[int]], grid: tuple[int, int]
) -> tuple[Contexts, Tensor]:
    """Also gives each node's dialog."""
    count, size = len(patches), 1 + grid[0] * grid[1]
    lengths = torch.tensor([len(caption) for caption in captions])
    owners = torch.repeat_interleave(lengths)
    contexts = Contexts(
        torch.from_numpy(np.stack(patches)),
        concatenate(captions),
        owners,
        1 / lengths[owners, None],
        _image_graphs(grid, count),
    )
    return contexts, torch.arange(count).repeat_interleave(size)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # or a later training step could not use what is cached
def _image_graphs(grid: tuple[int, int], count: int) -> Adjacency:
    """A patch joins its four neighbours, the caption all, and every node itself."""
    nodes = torch.arange(1 + grid[0] * grid[1])
    cells = nodes[1:].view(grid)
    pairs = [(cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:]), (cells * 0, cells)]
    one_way = torch.cat([torch.stack(pair).flatten(1) for pair in pairs], dim=1)
    edges = torch.cat([one_way, one_way.flip(0), nodes.expand(2, -1)], dim=1)
    queries, keys = (edges[:, None] + len(nodes) * torch.arange(count)[:, None]).flatten(1)
    return Adjacency.from_edges(queries, keys, count * len(nodes))


class ContextEncoder(nn.Module):
    def __init__(self, feature_width: int, grid: tuple[int, int], width: int) -> None:
        super().__init__()
        self.standardize = Standardize(feature_width)
        self.project = nn.Linear(feature_width, width)
        self.places = nn.Parameter(torch.randn(1 + grid[0] * grid[1], width))
        self.norm = nn.LayerNorm(width)

    def forward(self, contexts: Contexts, caption_words: Tensor) -> Tensor:
        """[1, nodes, width]. A caption's node is the mean of its words."""
        patches = self.project(self.standardize(contexts.patches).to(caption_words.dtype))
        shares = caption_words * contexts.caption_shares.to(caption_words.dtype)
        captions = torch.zeros_like(patches[:, 0]).index_add_(0, contexts.caption_owners, shares)
        nodes = torch.cat([captions[:, None], patches], dim=1) + self.places
        return self.norm(nodes).flatten(0, 1)[None]
