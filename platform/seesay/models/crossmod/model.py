"""Two cross-modulation blocks put what matters of the context in front of Flan-T5's text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec, Prompt, Turn
from seesay.errors import SeesayError
from seesay.models.crossmod.batch import Collator, Inputs, TrainingBatch, sentences_of
from seesay.models.crossmod.block import Block, Graph
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.context import ContextEncoder
from seesay.models.protocol import Corpus, DialogModel
from seesay.models.standardize import SAMPLE_DIALOGS
from seesay.models.t5 import pretrained
from seesay.models.t5.decoder import Encoded, T5Decoder
from seesay.models.t5.model import T5, T5Shape
from seesay.models.t5.scoring import score_candidates
from seesay.models.t5.vocabulary import Vocabulary

SHAPE_FILE, TOKENIZER_FILE = "t5.json", "tokenizer.json"
# The queries enter T5 this much larger than its words, so that its layers do not drown them out.
PREFIX_GAIN = 10


class CrossMod(DialogModel):
    Config = CrossModConfig
    config: CrossModConfig

    def __init__(
        self,
        config: CrossModConfig,
        features: Mapping[str, FeatureSpec],
        t5: T5,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__()
        spec = features.get(config.feature)
        if spec is None or spec.grid is None:
            grids = sorted(name for name, found in features.items() if found.grid)
            raise SeesayError(
                f"the model reads the grid of features {config.feature!r}, "
                f"but the data has the grids {grids}"
            )
        self.config, self.features, self.vocabulary = config, {config.feature: spec}, vocabulary
        self.collator = Collator(config, vocabulary, spec.grid)

        self.t5 = t5
        self.words = nn.Sequential(
            nn.RMSNorm(t5.shape.width), nn.Linear(t5.shape.width, config.width)
        )
        self.context = ContextEncoder(spec.width, spec.grid, config.width)
        self.queries = nn.Parameter(torch.randn(config.queries, config.width))
        self.history_block, self.utterance_block = Block(config), Block(config)
        self.to_t5 = nn.Sequential(
            nn.LayerNorm(config.width), nn.Linear(config.width, t5.shape.width)
        )
        self.register_buffer("prefix_scale", torch.ones(()))

    @classmethod
    def create(cls, config: CrossModConfig, corpus: Corpus) -> Self:
        source, tokenizer = pretrained.download(config.t5)
        texts = chain.from_iterable(map(sentences_of, corpus.texts()))
        vocabulary = Vocabulary.adapt(tokenizer, texts)
        t5 = pretrained.convert(source, config.dropout, min_vocabulary=len(vocabulary))
        model = cls(config, corpus.features, t5, vocabulary)
        model.prefix_scale = PREFIX_GAIN * t5.embedding.weight.detach().std()
        model.context.standardize.fit(corpus.sample(SAMPLE_DIALOGS), config.feature)
        return model

    @classmethod
    def restore(
        cls, config: CrossModConfig, features: Mapping[str, FeatureSpec], folder: Path
    ) -> Self:
        t5 = T5(T5Shape(**json.loads((folder / SHAPE_FILE).read_bytes())), config.dropout)
        vocabulary = Vocabulary(Tokenizer.from_file(str(folder / TOKENIZER_FILE)))
        return cls(config, features, t5, vocabulary)

    def save_assets(self, folder: Path) -> None:
        (folder / SHAPE_FILE).write_text(json.dumps(asdict(self.t5.shape), indent=2) + "\n")
        self.vocabulary.tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)

    def collate(self, dialogs: Sequence[Dialog]) -> TrainingBatch:
        prompts = [
            Prompt(dialog, n)
            for dialog in dialogs
            for n, turn in enumerate(dialog.turns)
            if turn.answer is not None
        ]
        return self.collator.training_batch(prompts)

    def forward(self, batch: TrainingBatch) -> Tensor:
        """Equation 3"""
        hidden = self.t5.decode_packed(batch.answers, self._read(batch.inputs), batch.sees_prompt)
        return F.cross_entropy(self.t5.head(hidden).float(), batch.labels, reduction="sum")

    def encode(self, prompts: Sequence[Prompt]) -> Encoded:
        inputs, owners = self.collator.inputs(prompts, self.collator.sentences(prompts))
        return Encoded(self._read(inputs.to(self.device)), owners)

    def score(self, encoded: Encoded, options: Sequence[Sequence[str]]) -> list[Tensor]:
        tokens = self.vocabulary.encode(text for texts in options for text in texts)
        candidates = [[[*tokens[text], self.vocabulary.end] for text in texts] for texts in options]
        return score_candidates(self.t5, encoded, candidates, self.vocabulary.start)

    def decoder(self, slots: int, max_tokens: int) -> T5Decoder:
        return T5Decoder(self.t5, self.vocabulary, slots, max_tokens)

    def read(self, prompt: Prompt, tokens: Sequence[int]) -> Turn:
        return Turn(prompt.turn.question, self.vocabulary.decode(tokens))

    def _read(self, inputs: Inputs) -> Tensor:
        """The T5 encoder's output for every prompt: [1, T, T5's width]"""
        embedded = self.t5.embedding(inputs.words)
        words = self.words(embedded)
        nodes = self.context(inputs.contexts, F.embedding(inputs.contexts.caption_tokens, words))
        graph = Graph(nodes, inputs.contexts.edges, inputs.sees_context)

        queries = self.queries.repeat(len(inputs.prompt.query_rows) // len(self.queries), 1)
        queries = self.history_block(inputs.history.embed(words, queries), inputs.history, graph)
        queries = self.utterance_block(
            inputs.utterance.embed(words, queries), inputs.utterance, graph
        )
        prefix = self.to_t5(queries) * self.prefix_scale
        return self.t5.encode(inputs.prompt.embed(embedded, prefix), inputs.prompt)
