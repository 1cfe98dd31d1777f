"""Equations 1 to 14: from question, history and image to the joint embedding e_t.

All rounds of a dialog run at once, so what they share is computed once. Each attention gives its
output and its weights.
B dialogs, R rounds, N rounds in all, T history sentences, K regions, D the model's width.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seesay.dialog import FeatureSpec
from seesay.models.layers import Standardize
from seesay.models.raanet.bert import Bert
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.inputs import Regions, Rounds, Sentences
from seesay.models.raanet.lstm import PrefixLstm, bags, rows
from seesay.models.raanet.tracker import Tracker, Words

EMBEDDED_ROUNDS = 64  # later rounds share the last embedding


def masked_softmax(scores: Tensor, visible: Tensor) -> Tensor:
    return scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)


def average(rows: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """Avg_Pool, which also stands in for an attention that an ablation leaves out."""
    weights = visible / visible.sum(dim=-1, keepdim=True)
    return weights.to(rows.dtype) @ rows, weights


class TextualReference(nn.Module):
    """Equations 3 to 5: the question picks what it refers to from the history."""

    def __init__(self, config: RaaNetConfig) -> None:
        super().__init__()
        width, all_heads = config.width, config.heads * config.head_width
        self.heads, self.adds_average = config.heads, config.history_average
        self.query = nn.Linear(width, all_heads)
        self.key = nn.Linear(width, all_heads)
        self.value = nn.Linear(width, all_heads)
        self.merge = nn.Linear(all_heads, width)
        if self.adds_average:
            self.first_norm = nn.LayerNorm(width)
            self.feed_forward = nn.Sequential(
                nn.Linear(width, width, bias=False), nn.ReLU(), nn.Linear(width, width)
            )
            self.second_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, questions: Tensor, history: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """[B, R, D], [B, T, D] and [B, R, T] → ĥ [B, R, D], and the heads' mean weights."""
        query, key, value = (  # equation 3, each [B, heads, R or T, head width]
            rows.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for rows in (self.query(questions), self.key(history), self.value(history))
        )
        weights = masked_softmax(query @ key.mT / key.shape[-1] ** 0.5, visible[:, None])  # eq. 1
        found = self.dropout(self.merge((weights @ value).transpose(1, 2).flatten(2)))  # eq. 4
        if self.adds_average:  # equation 5
            found = self.first_norm(found + average(history, visible)[0])
            found = self.second_norm(self.dropout(self.feed_forward(found)) + found)
        return found, weights.detach().mean(dim=1)


class VisualReference(nn.Module):
    """Both stages of attention over one view of the image, the local or the global."""

    def __init__(self, config: RaaNetConfig, spec: FeatureSpec) -> None:
        super().__init__()
        width = config.width
        self.attends = config.self_attention
        self.coattends = config.cross_attention and len(config.views) == 2
        self.standardize = Standardize(spec.width)
        self.project = nn.Linear(spec.width, width)
        self.tracker = Tracker(config.word_width, width, spec.grid) if config.tracker else None
        if self.attends and not self.tracker:
            self.query = nn.Linear(2 * width, width)
            self.key = nn.Linear(width, width)
            self.value = nn.Linear(width, width)
        if self.coattends:
            self.from_regions = nn.Linear(width, width, bias=False)
            self.from_other_view = nn.Linear(width, width, bias=False)
            self.from_text = nn.Linear(2 * width, width, bias=False)
            self.relevance = nn.Linear(width, 1, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def embed(self, regions: Regions, dtype: torch.dtype) -> Regions:
        """V as [pictures, K, D]: equation 12 needs it as wide as the text."""
        return replace(regions, rows=self.project(self.standardize(regions.rows).to(dtype)))

    def attend(self, text: Tensor, regions: Regions, words: Words | None) -> tuple[Tensor, Tensor]:
        """Equations 7 to 9, with λ = 1: V′ [B, R, D]."""
        rows, real, by_dialog = regions.rows, regions.real[:, None], regions.by_dialog
        if not self.attends:
            return average(by_dialog(rows), real)
        if self.tracker and words:
            found, weights = self.tracker(words, regions)
            return self.dropout(found), weights
        weights = masked_softmax(self.query(text) @ by_dialog(self.key(rows)).mT, real)
        return self.dropout(weights @ by_dialog(self.value(rows))), weights.detach()

    def coattend(self, text: Tensor, regions: Regions, other_view: Tensor) -> tuple[Tensor, Tensor]:
        """Equations 2, 10 and 11: V″ [B, R, D]."""
        guide = self.from_other_view(other_view) + self.from_text(text)
        keys = regions.by_dialog(self.from_regions(regions.rows))
        mixed = guide[:, :, None] + keys[:, None]  # [B, R, K, D]
        weights = masked_softmax(self.relevance(mixed.tanh_())[..., 0], regions.real[:, None])
        return self.dropout(weights @ regions.by_dialog(regions.rows)), weights.detach()


class JointEmbedding(NamedTuple):
    joint: Tensor  # e_t [N, D]
    history: Tensor | None  # the weights on it, [B, R, T]
    maps: dict[tuple[str, str], Tensor]  # by view and stage, the weights [B, R, K]


class Encoder(nn.Module):
    """It has only the parts that its config uses."""

    def __init__(
        self, config: RaaNetConfig, features: Mapping[str, FeatureSpec], bert: Bert | None
    ) -> None:
        super().__init__()
        self.config, self.bert, width = config, bert, config.width
        texts = ["question"] if config.reads == "question" else ["question", "history"]
        for text in texts:
            if bert is None:
                self.add_module(f"{text}_lstm", PrefixLstm(config.word_width, width))
            else:
                self.add_module(f"{text}_projection", nn.Linear(bert.width, width))
        if "history" in texts and config.round_embedding:
            self.round_embedding = nn.Embedding(EMBEDDED_ROUNDS, width)
            nn.init.normal_(self.round_embedding.weight, std=0.1)  # an LSTM's states are small
        if "history" in texts and config.history_attention:
            self.textual = TextualReference(config)
        for view, name in config.views.items():
            self.add_module(f"{view}_view", VisualReference(config, features[name]))
        if config.views:
            self.gate_value = nn.Linear(2 * width, width, bias=False)
            self.gate = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(config.fusion_dropout if config.dropout else 0.0)
        self.fuse = nn.Linear((len(texts) + len(config.views)) * width, width)

    @property
    def views(self) -> dict[str, VisualReference]:
        return {view: getattr(self, f"{view}_view") for view in self.config.views}

    def forward(self, rounds: Rounds, embedding: nn.Embedding) -> JointEmbedding:
        text, history_weights = self.read("question", rounds.questions, embedding), None
        if rounds.history is not None:
            history = self.read("history", rounds.history, embedding)
            text, history_weights = self._attend_to_history(text, history, rounds.numbers)
        cues, maps = self._attend_to_image(text, rounds, embedding)
        if cues:
            gate = torch.tanh(self.gate_value(text)) * torch.sigmoid(self.gate(text))  # eq. 13
            cues = [cue * gate for cue in cues]  # equation 12
        parts = torch.cat([text, *cues], dim=-1).flatten(0, 1)[rounds.indices]
        fused = self.fuse(self.dropout(parts))
        if self.config.tracker:  # or the tanh saturates before the tracker has learnt anything
            fused = nn.functional.layer_norm(fused, fused.shape[-1:])
        return JointEmbedding(torch.tanh(fused), history_weights, maps)  # equation 14

    def read(self, text: str, sentences: Sentences, embedding: nn.Embedding) -> Tensor:
        """q or H: a vector for each sentence of the table."""
        if self.bert is None:
            distinct = getattr(self, f"{text}_lstm").read(sentences.distinct, embedding)
        else:
            distinct = getattr(self, f"{text}_projection")(self.bert(sentences.distinct))
        return rows(distinct, sentences.index)

    def _attend_to_history(
        self, questions: Tensor, history: Tensor, numbers: Tensor
    ) -> tuple[Tensor, Tensor]:
        """qh [B, R, 2D], and the weights on the history."""
        order = torch.arange(history.shape[1], device=history.device)
        visible = order <= numbers[..., None]
        if self.config.round_embedding:
            last = EMBEDDED_ROUNDS - 1
            history = history + self.round_embedding(order.clamp(max=last))
            questions = questions + self.round_embedding((numbers + 1).clamp(max=last))
        if self.config.history_attention:
            found, weights = self.textual(questions, history, visible)
        else:
            found, weights = average(history, visible)
        return torch.cat([questions, found], dim=-1), weights  # equation 6

    def _attend_to_image(
        self, text: Tensor, rounds: Rounds, embedding: nn.Embedding
    ) -> tuple[list[Tensor], dict[tuple[str, str], Tensor]]:
        """What each view's last stage found, and the weights of every stage."""
        regions, cues, maps, words = {}, {}, {}, None
        if self.config.tracker and rounds.history:
            tables = rounds.history, rounds.questions
            history, questions = (rows(bags(t.distinct, embedding), t.index) for t in tables)
            words = Words(history, questions, rounds.numbers)
        for name, view in self.views.items():
            regions[name] = view.embed(getattr(rounds, f"{name}_regions"), text.dtype)
            cues[name], weights = view.attend(text, regions[name], words)
            if view.attends:
                maps[name, "self-attention"] = weights
        other_cues = reversed(list(cues.values()))
        for (name, view), other in zip(self.views.items(), other_cues, strict=True):
            if view.coattends:
                cues[name], weights = view.coattend(text, regions[name], other)
                maps[name, "cross-attention"] = weights
        return list(cues.values()), maps
