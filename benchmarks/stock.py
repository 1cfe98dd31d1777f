"""The cross-modulation model as one would write it on transformers: a padded row for each turn.

It holds the same weights as a `CrossMod`, so it is the tests' oracle as well as the peer.
"""

from collections.abc import Sequence
from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.models.t5.modeling_t5 import T5Attention

from seesay.dialog import Prompt
from seesay.models.crossmod import CrossMod

PAD = -100


class PaddedBatch(NamedTuple):
    patches: Tensor  # [turns, P, feature width]
    captions: Tensor  # the rest are [turns, longest]
    history: Tensor  # padded on the left, so that the queries line up at the end
    utterance: Tensor
    prompt: Tensor
    labels: Tensor

    @property
    def targets(self) -> int:
        return int((self.labels != PAD).sum())

    @property
    def tokens(self) -> int:
        return self.prompt.numel() + self.labels.numel()

    def to(self, device: torch.device) -> "PaddedBatch":
        return PaddedBatch(*(part.to(device) for part in self))


def padded(rows: Sequence[Sequence[int]], side: str = "right") -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=PAD, padding_side=side)


class StockGroup(nn.Module):
    def __init__(self, group: Any) -> None:
        super().__init__()
        self.group = group

    def forward(
        self, x: Tensor, mask: Tensor, nodes: Tensor, edges: Tensor, queries: int, last: bool
    ) -> Tensor:
        group = self.group
        for norm, attention in zip(group.attention_norms, group.attentions, strict=True):
            q, k, v = attention.heads.split(attention.project(norm(x)))
            x = x + self._attend(attention, q, k, v, mask)
        cross = group.cross_attention
        k, v = cross.keys_and_values(nodes)
        k = F.scaled_dot_product_attention(k, k, k, edges)
        (q,) = cross.heads.split(cross.project(group.cross_attention_norm(x[:, -queries:])))
        seen = x[:, -queries:] + self._attend(cross, q, k, v, None)
        x = seen if last else torch.cat([x[:, :-queries], seen], dim=1)
        return x + group.dropout(group.feed_forward(x))

    def _attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        out = F.scaled_dot_product_attention(q, k, v, mask, layer.dropout * self.training)
        return self.group.dropout(layer.output(out.transpose(1, 2).flatten(2)))


class Stock(nn.Module):
    edges: Tensor

    def __init__(self, ours: CrossMod, t5: Any) -> None:
        super().__init__()
        self.t5, self.vocabulary = t5, ours.vocabulary
        self.rest: Any = deepcopy(
            ours, {id(ours.t5): nn.Identity(), id(ours.vocabulary): ours.vocabulary}
        )
        blocks = self.rest.history_block, self.rest.utterance_block
        self.blocks = [
            (block.bias.table, [StockGroup(g) for g in block.groups]) for block in blocks
        ]
        self.groups = nn.ModuleList(group for _, groups in self.blocks for group in groups)

        assert ours.grid, "the twin reads one picture"
        cells = torch.cartesian_prod(*map(torch.arange, ours.grid))
        near = (cells[:, None] - cells).abs().sum(-1) <= 1
        self.register_buffer("edges", F.pad(near, (1, 0, 1, 0), value=True))

    @property
    def device(self) -> torch.device:
        return self.edges.device

    def collate(self, prompts: Sequence[Prompt]) -> PaddedBatch:
        tokenized = self.rest.tokenize(prompts)
        history, utterance = zip(*(each.for_blocks() for each in tokenized), strict=True)
        return PaddedBatch(
            torch.from_numpy(np.stack([p.dialog.features["patches"] for p in prompts])),
            padded([each.caption for each in tokenized]),
            padded(history, "left"),
            padded(utterance, "left"),
            padded([each.for_t5() for each in tokenized]),
            padded([[*each.target(), self.vocabulary.end] for each in tokenized]),
        )

    def forward(self, batch: PaddedBatch) -> Tensor:
        """The summed loss."""
        return self._losses(batch.labels, **self.t5_inputs(batch)).sum()

    def t5_inputs(self, batch: PaddedBatch) -> dict[str, Tensor]:
        rest, context = self.rest, self.rest.context
        count = len(rest.queries)

        def words(tokens: Tensor) -> Tensor:
            return rest.words(self.t5.shared(tokens.clamp(min=0)))

        real = (batch.captions != PAD)[..., None]
        caption = (words(batch.captions) * real).sum(1) / real.sum(1).clamp(min=1)
        patches = context.project(context.standardize(batch.patches).to(caption.dtype))
        nodes = context.norm(torch.cat([caption[:, None], patches], dim=1) + context.places)

        queries = rest.queries.expand(len(nodes), -1, -1)
        for (table, groups), text in zip(
            self.blocks, (batch.history, batch.utterance), strict=True
        ):
            x = torch.cat([words(text[:, :-count]), queries], dim=1)
            positions = torch.arange(text.shape[1], device=text.device)
            bias = table(T5Attention._relative_position_bucket(positions - positions[:, None]))
            mask = torch.where(
                (text == PAD)[:, None, None], -1e4, bias.permute(2, 0, 1)
            ).contiguous()
            for group in groups:
                x = group(x, mask, nodes, self.edges, count, group is groups[-1])
            queries = x

        text = self.t5.shared(batch.prompt[:, count:].clamp(min=0))
        embedded = torch.cat([rest.to_t5(queries) * rest.prefix_scale, text], dim=1)
        return {"inputs_embeds": embedded, "attention_mask": batch.prompt != PAD}

    @torch.no_grad()
    def score(
        self, prompts: Sequence[Prompt], options: Sequence[Sequence[str]]
    ) -> list[list[float]]:
        """The encoder runs once for each turn; the decoder runs on a padded row for each option."""
        inputs = self.t5_inputs(self.collate(prompts).to(self.device))
        counts = [len(texts) for texts in options]
        turn = torch.repeat_interleave(torch.tensor(counts)).to(self.device)
        vocabulary, texts = self.vocabulary, list(chain(*options))
        tokens = vocabulary.encode(texts)
        labels = padded([[*tokens[text], vocabulary.end] for text in texts]).to(self.device)
        losses = self._losses(
            labels,
            encoder_outputs=(self.t5.encoder(**inputs).last_hidden_state[turn],),
            attention_mask=inputs["attention_mask"][turn],
        )
        return [(-scores).tolist() for scores in losses.sum(1).split(counts)]

    def compile_layers(self) -> None:
        for layer in (*self.t5.encoder.block, *self.t5.decoder.block, *self.groups):
            layer.compile(dynamic=True)

    def _losses(self, labels: Tensor, **inputs: Any) -> Tensor:
        shifted = self.t5.prepare_decoder_input_ids_from_labels(labels)
        logits = self.t5(**inputs, decoder_input_ids=shifted, use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        return losses.view_as(labels)
