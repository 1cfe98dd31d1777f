"""The paper's blocks: query tokens read a text, and attend to the context's graph."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seesay.dialog import FeatureSpec
from seesay.models.crossmod.albums import Kind
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.inputs import BlockInputs, Contexts, TextWithQueries
from seesay.models.layers import CrossAttention, Heads, PositionBias, SelfAttention, Standardize
from seesay_kernels import Adjacency, RelativeBias, adjacency_attention

# Each head starts out on one kind of edge, about 150 times as much as on any other.
FAVOURED_KINDS = (Kind.MEMORY, Kind.EVENT, Kind.DAY, Kind.TRIP, Kind.ATTRIBUTE)
FAVOUR = 5.0


class Graph(NamedTuple):
    nodes: Tensor  # [1, nodes, width]
    edges: Adjacency
    edge_bias: RelativeBias | None  # by head and kind of edge; a picture's edges have no kinds


class ContextEncoder(nn.Module):
    def __init__(self, spec: FeatureSpec, config: CrossModConfig) -> None:
        super().__init__()
        self.standardize = Standardize(spec.width)
        self.project = nn.Linear(spec.width, config.width)
        positions = 1 + spec.grid[0] * spec.grid[1] if spec.grid else 1 + max(Kind)
        self.places = nn.Parameter(torch.randn(positions, config.width))  # position embeddings
        self.norm = nn.LayerNorm(config.width)
        weighs_edges = config.structure == "masked" and not spec.grid
        self.edge_bias = _edge_bias(config.heads) if weighs_edges else None

    def forward(self, contexts: Contexts, words: Tensor) -> Graph:
        """`words` is the table that `contexts.words` index."""
        rows = self.project(self.standardize(contexts.rows).to(words.dtype))
        shares = F.embedding(contexts.words, words) * contexts.word_shares.to(words.dtype)
        nodes = F.embedding(contexts.positions, self.places)
        nodes = nodes.index_add(0, contexts.row_nodes, rows)
        nodes = nodes.index_add(0, contexts.word_nodes, shares)
        kinds = contexts.positions.int()[None]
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


def mix_keys(keys: Tensor, graph: Graph, config: CrossModConfig) -> Tensor:
    """Equation 2's K*: keys mixed along the graph's edges, once for all of a dialog's turns."""
    # At the usual scale a key is so much like itself that no kind of edge could outweigh it.
    scale = None if graph.edge_bias is None else 0.5 / keys.shape[-1]
    for _ in range(0 if config.structure == "none" else config.hops):
        queries = keys if config.structure == "masked" else torch.zeros_like(keys)  # all alike
        keys = adjacency_attention(queries, keys, keys, graph.edges, scale, bias=graph.edge_bias)
    return keys


class Group(nn.Module):
    """Self-attention twice, cross-attention, feed-forward; each normalised before."""

    def __init__(self, config: CrossModConfig) -> None:
        super().__init__()
        self.config = config
        width, heads = config.width, Heads(config.heads, config.width // config.heads)
        self.attention_norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.attentions = nn.ModuleList(
            SelfAttention(width, heads, config.dropout) for _ in range(2)
        )
        self.cross_attention_norm = nn.LayerNorm(width)
        self.cross_attention = CrossAttention(width, heads, config.dropout)
        # With PyTorch's smaller default, the text outweighs the picture, which is learnt late.
        nn.init.kaiming_normal_(self.cross_attention.project_source.weight)
        nn.init.kaiming_normal_(self.cross_attention.output.weight)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, config.feed_forward),
            nn.GELU(),
            nn.Linear(config.feed_forward, width),
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        text: TextWithQueries,
        bias: RelativeBias,
        graph: Graph,
        sees_graph: Adjacency,
        last: bool,
    ) -> Tensor:
        for norm, attend in zip(self.attention_norms, self.attentions, strict=True):
            x = x + self.dropout(attend(norm(x), text.adjacency, bias))

        keys, values = self.cross_attention.keys_and_values(graph.nodes)
        keys = mix_keys(keys, graph, self.config)
        queries = x.index_select(1, text.query_rows)
        normed = self.cross_attention_norm(queries)
        seen = self.dropout(self.cross_attention(normed, keys, values, sees_graph))

        # After the last group nothing reads the text, so only the queries go on.
        x = queries + seen if last else x.index_add(1, text.query_rows, seen)
        return x + self.dropout(self.feed_forward(x))


class Block(nn.Module):
    def __init__(self, config: CrossModConfig) -> None:
        super().__init__()
        self.bias = PositionBias(config.heads, bidirectional=True)
        self.groups = nn.ModuleList(Group(config) for _ in range(config.groups))

    def forward(
        self, x: Tensor, text: TextWithQueries, graph: Graph, sees_graph: Adjacency
    ) -> Tensor:
        """Texts with their queries [1, T, width] → the queries [prompts × queries, width]"""
        bias = self.bias(text.positions, text.positions)
        for group in self.groups:
            x = group(x, text, bias, graph, sees_graph, last=group is self.groups[-1])
        return x[0]


class Pointer(nn.Module):
    """Beyond the paper: it scores each memory's mixed key, for the logit of that memory's alias.

    Otherwise an id must pass the values, the queries and all of T5, which is slow to learn.
    """

    def __init__(self, config: CrossModConfig) -> None:
        super().__init__()
        self.config, self.heads = config, Heads(config.heads, config.width // config.heads)
        self.query = nn.Sequential(
            nn.LayerNorm(config.width), nn.Linear(config.width, config.width)
        )
        self.key = nn.Linear(config.width, config.width, bias=False)

    def forward(self, queries: Tensor, graph: Graph, inputs: BlockInputs) -> Tensor:
        """[prompts, most memories], with 0 past the end of a prompt's album."""
        (keys,) = self.heads.split(self.key(graph.nodes))
        keys = mix_keys(keys, graph, self.config)[0].transpose(0, 1).flatten(1)
        query = self.query(queries.unflatten(0, (-1, self.config.queries)).mean(1))
        scores = query @ keys[inputs.contexts.row_nodes].T * self.heads.size**-0.5
        return scores.gather(1, inputs.rows.clamp(min=0)) * (inputs.rows >= 0)
