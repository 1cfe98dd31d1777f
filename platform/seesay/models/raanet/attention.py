"""Equations 1 to 11: attention over the history, and over one view of the image.

Each kind gives what it found, and its weights.
B dialogs, R rounds, T history sentences, K regions, D the model's width.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from seesay.dialog import FeatureSpec
from seesay.models.raanet.batch import Regions
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.tracker import Tracker, Words
from seesay.models.standardize import Standardize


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
