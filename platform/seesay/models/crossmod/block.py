"""A cross-modulation block: query tokens read a text, and look at the context."""

import torch
from torch import Tensor, nn

from seesay.models.attention import CrossAttention, Heads, PositionBias, SelfAttention, attention
from seesay.models.crossmod.batch import TextWithQueries
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.context import Graph
from seesay_kernels import Adjacency, RelativeBias


def mix_keys(keys: Tensor, graph: Graph, config: CrossModConfig) -> Tensor:
    """Equation 2's K*: keys mixed along the graph's edges, once for all of a dialog's turns."""
    # At the usual scale a key is so much like itself that no kind of edge could outweigh it.
    scale = None if graph.edge_bias is None else 0.5 / keys.shape[-1]
    for _ in range(0 if config.structure == "none" else config.hops):
        asking = keys if config.structure == "masked" else torch.zeros_like(keys)  # all alike
        keys = attention(asking, keys, keys, graph.edges, scale, bias=graph.edge_bias)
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
        # At PyTorch's smaller default, the picture is a whisper beside the text, and learnt late.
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
