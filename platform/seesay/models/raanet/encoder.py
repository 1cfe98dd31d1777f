"""From question, history and image to the joint embedding e_t.

All rounds of a dialog run at once, so what they share is computed once.
B dialogs, R rounds, N rounds in all, T history sentences, K regions, D the model's width.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seesay.dialog import FeatureSpec
from seesay.models.raanet.attention import TextualReference, VisualReference, average
from seesay.models.raanet.batch import Rounds, Sentences
from seesay.models.raanet.bert import Bert
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.lstm import PrefixLstm, bags, rows
from seesay.models.raanet.tracker import Words

EMBEDDED_ROUNDS = 64  # later rounds share the last embedding


class Encoded(NamedTuple):
    joint: Tensor  # e_t [N, D]
    history: Tensor | None  # the weights on it, [B, R, T]
    looks: dict[tuple[str, str], Tensor]  # by view and stage, the weights [B, R, K]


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

    def forward(self, rounds: Rounds, embedding: nn.Embedding) -> Encoded:
        text, history_weights = self.read("question", rounds.questions, embedding), None
        if rounds.history is not None:
            history = self.read("history", rounds.history, embedding)
            text, history_weights = self._refer(text, history, rounds.numbers)
        cues, looks = self._look(text, rounds, embedding)
        if cues:
            gate = torch.tanh(self.gate_value(text)) * torch.sigmoid(self.gate(text))  # eq. 13
            cues = [cue * gate for cue in cues]  # equation 12
        parts = torch.cat([text, *cues], dim=-1).flatten(0, 1)[rounds.places]
        fused = self.fuse(self.dropout(parts))
        if self.config.tracker:  # or the tanh saturates before the tracker has learnt anything
            fused = nn.functional.layer_norm(fused, fused.shape[-1:])
        return Encoded(torch.tanh(fused), history_weights, looks)  # equation 14

    def read(self, text: str, sentences: Sentences, embedding: nn.Embedding) -> Tensor:
        """q or H: a vector for each sentence of the table."""
        if self.bert is None:
            distinct = getattr(self, f"{text}_lstm").read(sentences.distinct, embedding)
        else:
            distinct = getattr(self, f"{text}_projection")(self.bert(sentences.distinct))
        return rows(distinct, sentences.index)

    def _refer(self, questions: Tensor, history: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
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

    def _look(
        self, text: Tensor, rounds: Rounds, embedding: nn.Embedding
    ) -> tuple[list[Tensor], dict[tuple[str, str], Tensor]]:
        """What each view's last stage found, and the weights of every stage."""
        regions, cues, looks, words = {}, {}, {}, None
        if self.config.tracker and rounds.history:
            tables = rounds.history, rounds.questions
            history, questions = (rows(bags(t.distinct, embedding), t.index) for t in tables)
            words = Words(history, questions, rounds.numbers)
        for name, view in self.views.items():
            regions[name] = view.embed(getattr(rounds, f"{name}_regions"), text.dtype)
            cues[name], weights = view.attend(text, regions[name], words)
            if view.attends:
                looks[name, "self-attention"] = weights
        other_cues = reversed(list(cues.values()))
        for (name, view), other in zip(self.views.items(), other_cues, strict=True):
            if view.coattends:
                cues[name], weights = view.coattend(text, regions[name], other)
                looks[name, "cross-attention"] = weights
        return list(cues.values()), looks
