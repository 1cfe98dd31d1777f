"""Naming a memory by attending to it.

In the paper an id reaches the output only through the values, the queries and all of T5, a path
that is slow to learn. The pointer scores each memory's mixed key against the queries, and adds the
score to the logit of that memory's alias.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from seesay.models.attention import Heads
from seesay.models.crossmod.batch import BlockInputs
from seesay.models.crossmod.block import mix_keys
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.context import Graph
from seesay.models.t5.decoder import Encoded, T5Decoder
from seesay.models.t5.model import T5
from seesay.models.t5.vocabulary import Vocabulary


class Pointer(nn.Module):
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
        asking = self.query(queries.unflatten(0, (-1, self.config.queries)).mean(1))
        scores = asking @ keys[inputs.contexts.row_nodes].T * self.heads.size**-0.5
        return scores.gather(1, inputs.rows.clamp(min=0)) * (inputs.rows >= 0)


def point(logits: Tensor, inputs: Tensor, pointers: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Raise the aliases' logits by `pointers` [T, memories], where a memory is to be named."""
    aliases = inputs.new_tensor(vocabulary.aliases[: pointers.shape[1]])
    naming = (inputs == vocabulary.memory)[:, None]
    return logits.index_add(1, aliases, (pointers * naming).to(logits.dtype))


class PointingDecoder(T5Decoder):
    def __init__(self, t5: T5, vocabulary: Vocabulary, slots: int, max_tokens: int) -> None:
        super().__init__(t5, vocabulary, slots, max_tokens)
        self.vocabulary = vocabulary
        self.pointers = t5.embedding.weight.new_zeros(slots, len(vocabulary.aliases))

    def start(self, slots: Sequence[int], encoded: Encoded) -> None:
        super().start(slots, encoded)
        assert encoded.pointers is not None
        spare = self.pointers.shape[1] - encoded.pointers.shape[1]
        self.pointers[list(slots)] = nn.functional.pad(encoded.pointers, (0, spare))

    def step(self, slots: Sequence[int], tokens: Sequence[int]) -> Tensor:
        logits = super().step(slots, tokens)
        inputs = torch.tensor(tokens, device=logits.device)
        return point(logits, inputs, self.pointers[list(slots)], self.vocabulary)

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        super().fork(sources, slots)
        self.pointers[list(slots)] = self.pointers[list(sources)]
