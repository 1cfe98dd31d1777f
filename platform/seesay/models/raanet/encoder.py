"""Equations 1 to 14: from question, history and image to the joint embedding e_t.

All rounds of a dialog run at once, so what they share is computed once.
B dialogs, R rounds, T history sentences, K regions, D the model's width.
"""

import torch
from torch import Tensor, nn

from seesay.models.raanet.batch import Regions, Rounds, Sentences
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.standardize import Standardize

EMBEDDED_ROUNDS = 64  # later rounds share the last embedding


def masked_softmax(scores: Tensor, visible: Tensor) -> Tensor:
    return scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)


class TextualReference(nn.Module):
    """Equations 3 to 6: the question picks what it refers to from the history."""

    def __init__(self, config: RaaNetConfig) -> None:
        super().__init__()
        width, all_heads = config.width, config.heads * config.head_width
        self.heads = config.heads
        self.query = nn.Linear(width, all_heads)
        self.key = nn.Linear(width, all_heads)
        self.value = nn.Linear(width, all_heads)
        self.merge = nn.Linear(all_heads, width)
        self.first_norm = nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, width, bias=False), nn.ReLU(), nn.Linear(width, width)
        )
        self.second_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, questions: Tensor, history: Tensor, visible: Tensor) -> Tensor:
        """[B, R, D], [B, T, D] and [B, R, T] → qh [B, R, 2D]."""
        query, key, value = (  # equation 3, each [B, heads, R or T, head width]
            rows.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for rows in (self.query(questions), self.key(history), self.value(history))
        )
        weights = masked_softmax(query @ key.mT / key.shape[-1] ** 0.5, visible[:, None])  # eq. 1
        found = self.merge((weights @ value).transpose(1, 2).flatten(2))  # equation 4
        average = (visible / visible.sum(dim=-1, keepdim=True)).to(history.dtype) @ history
        found = self.first_norm(self.dropout(found) + average)  # equation 5
        found = self.second_norm(self.dropout(self.feed_forward(found)) + found)
        return torch.cat([questions, found], dim=-1)  # equation 6


class VisualReference(nn.Module):
    """Both stages of attention over one view of the image, the local or the global."""

    def __init__(self, config: RaaNetConfig, feature_width: int) -> None:
        super().__init__()
        width = config.width
        self.standardize = Standardize(feature_width)
        self.project = nn.Linear(feature_width, width)
        self.query = nn.Linear(2 * width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.from_regions = nn.Linear(width, width, bias=False)
        self.from_other_view = nn.Linear(width, width, bias=False)
        self.from_text = nn.Linear(2 * width, width, bias=False)
        self.relevance = nn.Linear(width, 1, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def embed(self, regions: Regions, dtype: torch.dtype) -> Tensor:
        """V as [B, K, D]: equation 12 needs it as wide as the text."""
        return self.project(self.standardize(regions.rows).to(dtype))

    def attend(self, text: Tensor, regions: Tensor, real: Tensor) -> Tensor:
        """Equations 7 to 9, with λ = 1: V′ [B, R, D]."""
        weights = masked_softmax(self.query(text) @ self.key(regions).mT, real[:, None])
        return self.dropout(weights @ self.value(regions))

    def coattend(self, text: Tensor, regions: Tensor, real: Tensor, other_view: Tensor) -> Tensor:
        """Equations 2, 10 and 11: V″ [B, R, D]."""
        guide = self.from_other_view(other_view) + self.from_text(text)
        mixed = torch.tanh(guide[:, :, None] + self.from_regions(regions)[:, None])  # [B, R, K, D]
        weights = masked_softmax(self.relevance(mixed)[..., 0], real[:, None])
        return self.dropout(weights @ regions)


class Encoder(nn.Module):
    def __init__(self, config: RaaNetConfig, local_width: int, global_width: int) -> None:
        super().__init__()
        width = config.width
        self.question_lstm = nn.LSTM(config.word_width, width, batch_first=True)
        self.history_lstm = nn.LSTM(config.word_width, width, batch_first=True)
        self.round_embedding = None
        if config.round_embedding:
            self.round_embedding = nn.Embedding(EMBEDDED_ROUNDS, width)
            nn.init.normal_(self.round_embedding.weight, std=0.1)  # an LSTM's states are small
        self.textual = TextualReference(config)
        self.local_view = VisualReference(config, local_width)
        self.global_view = VisualReference(config, global_width)
        self.gate_value = nn.Linear(2 * width, width, bias=False)
        self.gate = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(config.fusion_dropout if config.dropout else 0.0)
        self.fuse = nn.Linear(4 * width, width)

    def forward(self, rounds: Rounds, embedding: nn.Embedding) -> Tensor:
        """e_t for each prompt: [N, D]."""
        text = self._read_text(rounds, embedding)
        local_real, global_real = rounds.local_regions.real, rounds.global_regions.real
        local = self.local_view.embed(rounds.local_regions, text.dtype)
        whole = self.global_view.embed(rounds.global_regions, text.dtype)
        local_cue = self.local_view.attend(text, local, local_real)
        global_cue = self.global_view.attend(text, whole, global_real)
        local = self.local_view.coattend(text, local, local_real, global_cue)
        whole = self.global_view.coattend(text, whole, global_real, local_cue)
        gate = torch.tanh(self.gate_value(text)) * torch.sigmoid(self.gate(text))  # equation 13
        joint = torch.cat([text, local * gate, whole * gate], dim=-1)  # equation 12
        return torch.tanh(self.fuse(self.dropout(joint.flatten(0, 1)[rounds.places])))  # eq. 14

    def _read_text(self, rounds: Rounds, embedding: nn.Embedding) -> Tensor:
        questions = _last_states(self.question_lstm, embedding, rounds.questions)
        history = _last_states(self.history_lstm, embedding, rounds.history)
        order = torch.arange(history.shape[1], device=history.device)
        if self.round_embedding is not None:
            last = EMBEDDED_ROUNDS - 1
            history = history + self.round_embedding(order.clamp(max=last))
            questions = questions + self.round_embedding((rounds.numbers + 1).clamp(max=last))
        return self.textual(questions, history, visible=order <= rounds.numbers[..., None])


def _last_states(lstm: nn.LSTM, embedding: nn.Embedding, sentences: Sentences) -> Tensor:
    states, _ = lstm(embedding(sentences.words))  # [distinct, L, D]
    last = states.take_along_dim(sentences.lengths[:, None, None] - 1, dim=1)[:, 0]
    # A lookup whose backward pass sums in a fixed order, unlike indexing's.
    return nn.functional.embedding(sentences.index, last)
