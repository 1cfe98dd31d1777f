"""Contexts as packed graphs, and their nodes' embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec
from seesay.errors import SeesayError
from seesay.models.attention import PositionBias
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.graphs import Kind, album_graph, image_edges, undirected
from seesay.models.packing import Movable, concatenate
from seesay.models.standardize import Standardize
from seesay.models.t5.vocabulary import Sentences
from seesay_kernels import Adjacency, RelativeBias

# Each head starts out on one kind of edge, about 150 times as much as on any other.
FAVOURED_KINDS = (Kind.MEMORY, Kind.EVENT, Kind.DAY, Kind.TRIP, Kind.ATTRIBUTE)
FAVOUR = 5.0


@dataclass(frozen=True)
class Contexts(Movable):
    """The graphs of several dialogs, end to end. A node is a row of features, words, or both."""

    rows: Tensor  # [R, feature width]
    row_nodes: Tensor  # [R]
    words: Tensor  # [T]
    word_nodes: Tensor  # [T]
    word_shares: Tensor  # [T, 1]: one over the number of its node's words
    places: Tensor  # [nodes]: where in its picture a node lies, or its `Kind` in an album
    edges: Adjacency


def pack_images(
    dialogs: Sequence[Dialog], tokens: Sentences, config: CrossModConfig, grid: tuple[int, int]
) -> tuple[Contexts, Tensor]:
    """Each has its caption's node, then its patches. Also gives each node's dialog."""
    nodes = torch.arange(len(dialogs) * (1 + grid[0] * grid[1])).view(len(dialogs), -1)
    contexts = Contexts(
        _rows(dialogs, config.feature),
        nodes[:, 1:].flatten(),
        *_words([tokens[dialog.caption] for dialog in dialogs], nodes[:, 0]),
        nodes.flatten() % nodes.shape[1],
        image_edges(grid, len(dialogs)),
    )
    return contexts, nodes.flatten() // nodes.shape[1]


def pack_albums(
    dialogs: Sequence[Dialog], tokens: Sentences, config: CrossModConfig
) -> tuple[Contexts, Tensor]:
    """A memory has its picture and its alias; a group takes an alias to tell it from others."""
    aliases = tokens.vocabulary.aliases
    kinds: list[Kind] = []
    texts, edges, sizes = [], [], []
    for dialog in dialogs:
        if dialog.album is None or len(dialog.album.memories) != len(
            dialog.features[config.feature]
        ):
            raise SeesayError("this model needs an album, with one row of features for each memory")
        graph = album_graph(dialog.album, config.hierarchy)
        edges.append(torch.tensor(graph.edges, dtype=torch.int64).view(-1, 2).T + len(kinds))
        kinds += graph.kinds
        texts += [
            tokens[n] if isinstance(n, str) else [aliases[n % len(aliases)]] for n in graph.names
        ]
        sizes.append(len(graph.kinds))
    places = torch.tensor(kinds)
    contexts = Contexts(
        _rows(dialogs, config.feature),
        (places == Kind.MEMORY).nonzero()[:, 0],
        *_words(texts, torch.arange(len(kinds))),
        places,
        undirected(torch.cat(edges, dim=1), len(kinds)),
    )
    return contexts, torch.repeat_interleave(torch.tensor(sizes))


def _rows(dialogs: Sequence[Dialog], feature: str) -> Tensor:
    return torch.from_numpy(np.concatenate([dialog.features[feature] for dialog in dialogs]))


def _words(texts: Sequence[Sequence[int]], nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lengths = torch.tensor([len(text) for text in texts])
    owners = torch.repeat_interleave(lengths)
    return concatenate(texts), nodes[owners], 1 / lengths[owners, None]


class Graph(NamedTuple):
    nodes: Tensor  # [1, nodes, width]
    edges: Adjacency
    edge_bias: RelativeBias | None  # by head and kind of edge; a picture's edges have no kinds


class ContextEncoder(nn.Module):
    def __init__(self, spec: FeatureSpec, config: CrossModConfig) -> None:
        super().__init__()
        self.standardize = Standardize(spec.width)
        self.project = nn.Linear(spec.width, config.width)
        places = 1 + spec.grid[0] * spec.grid[1] if spec.grid else 1 + max(Kind)
        self.places = nn.Parameter(torch.randn(places, config.width))
        self.norm = nn.LayerNorm(config.width)
        weighs_edges = config.structure == "masked" and not spec.grid
        self.edge_bias = _edge_bias(config.heads) if weighs_edges else None

    def forward(self, contexts: Contexts, words: Tensor) -> Graph:
        """`words` is the table that `contexts.words` index."""
        rows = self.project(self.standardize(contexts.rows).to(words.dtype))
        shares = F.embedding(contexts.words, words) * contexts.word_shares.to(words.dtype)
        nodes = F.embedding(contexts.places, self.places)
        nodes = nodes.index_add(0, contexts.row_nodes, rows).index_add(
            0, contexts.word_nodes, shares
        )
        kinds = contexts.places.int()[None]
        bias = None if self.edge_bias is None else self.edge_bias(kinds, kinds)
        return Graph(self.norm(nodes)[None], contexts.edges, bias)


@torch.no_grad()
def _edge_bias(heads: int) -> PositionBias:
    bias = PositionBias(heads, bidirectional=True)
    bias.table.weight.zero_()
    middle = len(bias.buckets) // 2
    for head in range(heads):
        distance = abs(FAVOURED_KINDS[head % len(FAVOURED_KINDS)] - Kind.MEMORY)
        bias.table.weight[bias.buckets[[middle - distance, middle + distance]], head] = FAVOUR
    return bias
