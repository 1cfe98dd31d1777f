"""T5 v1.1, which Flan-T5 is, with every attention restricted by an adjacency.

Hidden states are [B, L, width]. Packed text has B = 1; a decoding step has L = 1.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from seesay.models.layers import (
    CrossAttention,
    Heads,
    LayerCache,
    PositionBias,
    Sees,
    SelfAttention,
)
from seesay.models.packing import Packed
from seesay_kernels import Adjacency, RelativeBias


@dataclass(frozen=True)
class T5Shape:
    vocabulary: int
    width: int
    heads: int
    head_size: int
    feed_forward: int
    encoder_layers: int
    decoder_layers: int
    buckets: int = 32
    max_distance: int = 128
    norm_epsilon: float = 1e-6

    @property
    def attention_heads(self) -> Heads:
        return Heads(self.heads, self.head_size, scale=1.0)  # T5 does not scale its scores

    def norm(self) -> nn.Module:
        return nn.RMSNorm(self.width, self.norm_epsilon)


@dataclass(frozen=True)
class EncoderOutput:
    states: Tensor  # [1, T, width]
    segment_ids: Tensor  # [T], on the CPU: the prompt that each state belongs to


class FeedForward(nn.Module):
    def __init__(self, shape: T5Shape, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(shape.width, 2 * shape.feed_forward, bias=False)
        self.gelu = nn.GELU(approximate="tanh")
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(shape.feed_forward, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.project(x).chunk(2, dim=-1)
        return self.output(self.dropout(self.gelu(gate) * value))


class EncoderLayer(nn.Module):
    def __init__(self, shape: T5Shape, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = shape.norm(), shape.norm()
        self.attention = SelfAttention(shape.width, shape.attention_heads, dropout)
        self.feed_forward = FeedForward(shape, dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, sees: Adjacency, bias: RelativeBias) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), sees, bias))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class DecoderLayer(nn.Module):
    def __init__(self, shape: T5Shape, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = shape.norm(), shape.norm()
        self.attention = SelfAttention(shape.width, shape.attention_heads, dropout)
        self.cross_attention_norm = shape.norm()
        self.cross_attention = CrossAttention(shape.width, shape.attention_heads, dropout)
        self.feed_forward = FeedForward(shape, dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        sees: Sees,
        bias: RelativeBias,
        source: Sequence[Tensor],
        sees_source: Sees,
        cache: LayerCache | None,
    ) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), sees, bias, cache))
        x = x + self.dropout(
            self.cross_attention(self.cross_attention_norm(x), *source, sees_source)
        )
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class Stack(nn.Module):
    def __init__(self, shape: T5Shape, layers: Iterable[nn.Module], bidirectional: bool) -> None:
        super().__init__()
        self.bias = PositionBias(shape.heads, bidirectional, shape.buckets, shape.max_distance)
        self.layers = nn.ModuleList(layers)
        self.norm = shape.norm()


class T5(nn.Module):
    def __init__(self, shape: T5Shape, dropout: float = 0.0) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        encoder_layers = (EncoderLayer(shape, dropout) for _ in range(shape.encoder_layers))
        decoder_layers = (DecoderLayer(shape, dropout) for _ in range(shape.decoder_layers))
        self.encoder = Stack(shape, encoder_layers, bidirectional=True)
        self.decoder = Stack(shape, decoder_layers, bidirectional=False)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)  # not tied, not scaled
        self.dropout = nn.Dropout(dropout)

    def encode(self, embedded: Tensor, text: Packed) -> Tensor:
        bias = self.encoder.bias(text.positions, text.positions)
        x = self.dropout(embedded)
        for layer in self.encoder.layers:
            x = layer(x, text.adjacency, bias)
        return self.dropout(self.encoder.norm(x))

    def cross_keys_and_values(self, encoded: Tensor) -> Iterator[Sequence[Tensor]]:
        """For each decoder layer, made as they are needed."""
        for layer in self.decoder.layers:
            assert isinstance(layer, DecoderLayer)
            yield layer.cross_attention.keys_and_values(encoded)

    def decode(
        self,
        tokens: Tensor,
        sees: Sees,
        bias: RelativeBias,
        sources: Iterable[Sequence[Tensor]],
        sees_source: Sees,
        caches: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        """The hidden states that `head` turns into the logits of each token's successor."""
        x = self.dropout(self.embedding(tokens))
        for n, (layer, source) in enumerate(zip(self.decoder.layers, sources, strict=True)):
            x = layer(x, sees, bias, source, sees_source, caches[n] if caches else None)
        return self.dropout(self.decoder.norm(x))

    def decode_packed(self, text: Packed, encoded: Tensor, sees_source: Adjacency) -> Tensor:
        """[T, width]"""
        bias = self.decoder.bias(text.positions, text.positions)
        sources = self.cross_keys_and_values(encoded)
        return self.decode(text.tokens[None], text.adjacency, bias, sources, sees_source)[0]
