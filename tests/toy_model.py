"""A decoder-only model, whole: one causal attention layer over a picture and bytes of text."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from seesay.dialog import Turn
from seesay.models.interface import Batch, DialogModel, ModelConfig

END = 256


@dataclass(frozen=True, kw_only=True)
class ToyConfig(ModelConfig):
    hidden_size: int = 32


@dataclass
class ToyPrompt:
    picture: np.ndarray  # it takes the first position
    tokens: list[int]
    dropped_turns = 0

    @property
    def length(self):
        return 1 + len(self.tokens)


class KvCache(dict):
    """By slot, the keys and values so far."""

    def insert(self, slots, prefilled):
        self.update(zip(slots, (past for past, _ in prefilled), strict=True))
        return [last for _, last in prefilled]

    def reorder(self, sources, slots):
        self.update({slot: self[source] for source, slot in zip(sources, slots, strict=True)})


class ToyDecoder(DialogModel):
    Config, end_token, default_max_tokens = ToyConfig, END, 8

    def __init__(self, config, features):
        super().__init__()
        self.config, self.features, size = config, {"grid": features["grid"]}, config.hidden_size
        self.picture = nn.Linear(features["grid"].width, size)
        self.register_buffer("centre", torch.zeros(features["grid"].width))
        self.embedding = nn.Embedding(END + 1, size)
        self.query, self.key_value = nn.Linear(size, size), nn.Linear(size, 2 * size)
        self.head = nn.Linear(size, END + 1)

    @classmethod
    def create(cls, config, corpus):
        model = cls(config, corpus.features)
        rows = np.concatenate([dialog.features["grid"] for dialog in corpus.sample(32)])
        model.centre += torch.from_numpy(rows.mean(0))
        return model

    @classmethod
    def restore(cls, config, features, folder):
        return cls(config, features)

    def save_assets(self, folder):
        """Bytes need no tokenizer."""

    def collate(self, prompts, options=None):
        texts = options or [[prompt.turn.answer] for prompt in prompts]
        inputs, candidates = self.tokenize(prompts), list(map(self.tokenize_texts, texts))
        targets = sum(len(tokens) + 1 for each in candidates for tokens in each)
        return Batch(inputs, candidates, targets, targets + sum(each.length for each in inputs))

    def forward(self, batch):
        return torch.cat(self.score(self.prefill(batch.inputs), batch.candidates))

    def tokenize(self, prompts):
        def one(prompt):
            earlier = prompt.dialog.turns[: prompt.round]
            text = "".join(f"{turn.question}>{turn.answer}\n" for turn in earlier)
            (tokens,) = self.tokenize_texts([f"{text}{prompt.turn.question}>"])
            return ToyPrompt(prompt.dialog.features["grid"].mean(0), tokens)

        return list(map(one, prompts))

    def tokenize_texts(self, texts):
        return [list(text.encode()) for text in texts]

    def detokenize(self, prompt, tokens):
        return Turn(prompt.turn.question, bytes(tokens).decode(errors="ignore"))

    def prefill(self, prompts):
        """For each, the keys and values of all but its last token, and that token."""

        def one(prompt):
            picture = torch.as_tensor(prompt.picture[None], device=self.device) - self.centre
            first = self.key_value(self.picture(picture.to(self.embedding.weight)))
            return self._extend(first, prompt.tokens[:-1])[1], prompt.tokens[-1]

        return list(map(one, prompts))

    def score(self, prefilled, options):
        def one(past, last, tokens):
            logits, _ = self._extend(past, [last, *tokens])
            targets = torch.tensor([*tokens, END], device=self.device)
            return -F.cross_entropy(logits.float(), targets, reduction="sum")

        pairs = zip(prefilled, options, strict=True)
        return [torch.stack([one(*read, tokens) for tokens in each]) for read, each in pairs]

    def new_cache(self, slots, max_tokens):
        return KvCache()

    def decode(self, cache, slots, tokens):
        rows = []
        for slot, token in zip(slots, tokens, strict=True):
            logits, cache[slot] = self._extend(cache[slot], [token])
            rows.append(logits)
        return torch.cat(rows)

    def _extend(self, past, tokens):
        """The logits after each of `tokens`, and `past` with their keys and values."""
        positions = torch.arange(len(past) + len(tokens), device=self.device)
        new, rates = positions[len(past) :, None], torch.linspace(0, 3, self.config.hidden_size)
        x = self.embedding(torch.tensor(tokens, device=self.device))  # [T, D]
        x = x + (new * rates.to(self.device)).sin().to(x)
        past = torch.cat([past, self.key_value(x)])  # [P + T, 2 D]
        # Unit queries and keys, or a softmax that has saturated would hide the picture for good.
        queries, (keys, values) = F.normalize(self.query(x)), past.chunk(2, -1)
        seen = F.scaled_dot_product_attention(queries, F.normalize(keys), values, positions <= new)
        return self.head(x + seen), past
