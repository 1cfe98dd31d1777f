"""Two cross-modulation blocks put what matters of the context in front of Flan-T5's text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec, Prompt, Turn
from seesay.errors import SeesayError
from seesay.models.crossmod.batch import (
    AlignmentBatch,
    BlockInputs,
    Collator,
    Inputs,
    RelevanceBatch,
    TrainingBatch,
)
from seesay.models.crossmod.block import Block, Group
from seesay.models.crossmod.calls import aliases_of, read_call
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.context import ContextEncoder
from seesay.models.crossmod.explain import explain
from seesay.models.crossmod.pointer import Pointer, PointingDecoder, point
from seesay.models.crossmod.script import sentences_of
from seesay.models.protocol import Corpus, DialogModel, Explanation
from seesay.models.relevance import relevance_loss
from seesay.models.standardize import SAMPLE_DIALOGS
from seesay.models.t5 import pretrained
from seesay.models.t5.decoder import Encoded, T5Decoder
from seesay.models.t5.model import T5, DecoderLayer, EncoderLayer, T5Shape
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
        spec = _context_features(config, features) if config.reads == "all" else None
        self.config, self.vocabulary, self.protocol = config, vocabulary, config.protocol
        self.features = {config.feature: spec} if spec else {}
        self.collator = Collator(config, vocabulary, spec.grid if spec else None)
        self.t5 = t5.requires_grad_(not config.align)
        self.pointer = Pointer(config) if spec and config.protocol and config.pointer else None
        if spec is None:  # the baselines are Flan-T5 alone
            return
        self.words = nn.Sequential(
            nn.RMSNorm(t5.shape.width), nn.Linear(t5.shape.width, config.width)
        )
        self.context = ContextEncoder(spec, config)
        self.queries = nn.Parameter(torch.randn(config.queries, config.width))
        self.history_block, self.utterance_block = Block(config), Block(config)
        self.to_t5 = nn.Sequential(
            nn.LayerNorm(config.width), nn.Linear(config.width, t5.shape.width)
        )
        self.register_buffer("prefix_scale", torch.ones(()))

    @classmethod
    def create(cls, config: CrossModConfig, corpus: Corpus) -> Self:
        sample = corpus.sample(SAMPLE_DIALOGS)
        _check_protocol(config, sample)
        source, tokenizer = pretrained.download(config.t5)
        texts = chain.from_iterable(map(sentences_of, corpus.texts()))
        answers = (turn.answer or "" for dialog in corpus.texts() for turn in dialog.turns)
        vocabulary = Vocabulary.adapt(tokenizer, texts, answers)
        t5 = pretrained.convert(source, config.dropout, min_vocabulary=len(vocabulary))
        model = cls(config, corpus.features, t5, vocabulary)
        if model.features:
            model.prefix_scale = PREFIX_GAIN * t5.embedding.weight.detach().std()
            model.context.standardize.fit(sample, config.feature)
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

    def examples(self, dialog: Dialog) -> list[Prompt]:
        prompts = super().examples(dialog)
        if self.config.two_steps:
            prompts += [prompt._replace(after_call=True) for prompt in prompts]
        return prompts

    def collate(self, dialogs: Sequence[Dialog]) -> TrainingBatch:
        return self.collator.training_batch(list(chain(*map(self.examples, dialogs))))

    def forward(self, batch: TrainingBatch) -> Tensor:
        """Equation 3"""
        if isinstance(batch, AlignmentBatch):
            return self._alignment_loss(batch)
        states, pointers = self._encode(batch.inputs)
        if isinstance(batch, RelevanceBatch):
            encoded = Encoded(states, batch.owners.cpu())
            start = self.vocabulary.start
            scores = score_candidates(self.t5, encoded, batch.candidates, start, at_once=True)
            return relevance_loss(scores, batch.shares)
        hidden = self.t5.decode_packed(batch.answers, states, batch.sees_prompt)
        logits = self.t5.head(hidden).float()
        if pointers is not None:
            logits = point(logits, batch.answers.tokens, pointers[batch.owners], self.vocabulary)
        return F.cross_entropy(logits, batch.labels, reduction="sum")

    def check_trained(self) -> None:
        if self.config.align:
            raise SeesayError(
                "this model's blocks are aligned, but T5 has not learnt to read them: "
                "train on from it with start_from, or give the job an align section"
            )

    def encode(self, prompts: Sequence[Prompt]) -> Encoded:
        scripts = self.collator.scripts(prompts)
        inputs, owners = self.collator.inputs(scripts)
        leads = [script.before_answer(script.prompt.after_call) for script in scripts]
        states, pointers = self._encode(inputs.to(self.device))
        return Encoded(states, owners, leads, pointers)

    def score(self, encoded: Encoded, options: Sequence[Sequence[str]]) -> list[Tensor]:
        candidates = self.collator.candidates(options, encoded.leads)
        return score_candidates(self.t5, encoded, candidates, self.vocabulary.start)

    def decoder(self, slots: int, max_tokens: int) -> T5Decoder:
        kind = PointingDecoder if self.pointer else T5Decoder
        return kind(self.t5, self.vocabulary, slots, max_tokens)

    def allowed(self, prompt: Prompt, tokens: Sequence[int]) -> Sequence[int] | None:
        if not (self.protocol and tokens and tokens[-1] == self.vocabulary.memory):
            return None
        return list(aliases_of(prompt, self.vocabulary).values()) or None

    def read(self, prompt: Prompt, tokens: Sequence[int]) -> Turn:
        marks, turn = self.vocabulary, Turn(prompt.turn.question)
        if self.protocol is None:
            return replace(turn, answer=marks.decode(tokens))
        if self.config.two_steps and prompt.after_call:
            made = prompt.turn
            return replace(turn, answer=marks.decode(tokens), call=made.call, result=made.result)
        end = tokens.index(marks.answer) if marks.answer in tokens else len(tokens)
        call = read_call(tokens[:end], marks, aliases_of(prompt, marks))
        answer = None if self.config.two_steps else marks.decode(tokens[end:])
        return replace(turn, answer=answer, call=call)

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        tokens = self.vocabulary.encode(texts)
        return [len(tokens[text]) for text in texts]

    def unknown_words(self, text: str) -> list[str]:
        return self.vocabulary.unknown_words(text)

    def prompt_tokens(self, prompt: Prompt) -> int:
        return len(self.collator.scripts([prompt])[0].for_t5())

    def dropped_turns(self, prompt: Prompt) -> int:
        if self.config.reads == "question":
            return 0
        return prompt.round - len(self.collator.scripts([prompt])[0].past)

    def explain(self, prompt: Prompt) -> Explanation:
        if not self.features:
            return Explanation()
        (script,) = self.collator.scripts([prompt])
        return explain(script, self._blocks(), lambda: self.encode([prompt]))

    def layers(self) -> Iterator[nn.Module]:
        return (m for m in self.modules() if isinstance(m, Group | EncoderLayer | DecoderLayer))

    def _alignment_loss(self, batch: AlignmentBatch) -> Tensor:
        """The queries learn to look like the answer's words, which T5 then has only to copy."""
        assert batch.inputs.blocks is not None
        prefix, _ = self._modulate(batch.inputs.blocks, self.t5.embedding(batch.inputs.words))
        means = prefix.unflatten(0, (-1, self.config.queries)).mean(dim=1) / self.prefix_scale
        logits = means @ F.normalize(self.t5.embedding(batch.choices)).T
        return F.cross_entropy(logits.float()[batch.owners], batch.labels, reduction="sum")

    def _encode(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The T5 encoder's output for every prompt, [1, T, T5's width], and the pointer's."""
        embedded = self.t5.embedding(inputs.words)
        prefix, pointers = embedded[:0], None
        if inputs.blocks:
            prefix, pointers = self._modulate(inputs.blocks, embedded)
        return self.t5.encode(inputs.prompt.embed(embedded, prefix), inputs.prompt), pointers

    def _modulate(self, inputs: BlockInputs, embedded: Tensor) -> tuple[Tensor, Tensor | None]:
        """Figure 2's contextualized embeddings: [prompts × queries, T5's width]"""
        words = self.words(embedded)
        graph = self.context(inputs.contexts, words)
        queries = self.queries.repeat(len(inputs.history.query_rows) // len(self.queries), 1)
        for name, block in self._blocks().items():
            text = getattr(inputs, name)
            queries = block(text.embed(words, queries), text, graph, inputs.sees_context)
        pointers = self.pointer(queries, graph, inputs) if self.pointer else None
        return self.to_t5(queries) * self.prefix_scale, pointers

    def _blocks(self) -> dict[str, Block]:
        """By the text that each reads, in the order in which the queries pass them."""
        blocks = [("history", self.history_block), ("utterance", self.utterance_block)]
        return dict(blocks[::-1] if self.config.order == "utterance-history" else blocks)


def _context_features(config: CrossModConfig, features: Mapping[str, FeatureSpec]) -> FeatureSpec:
    """A picture is a grid of rows; an album has one row for each memory."""
    fitting = sorted(n for n, spec in features.items() if bool(spec.grid) != bool(config.protocol))
    if config.feature not in fitting:
        kind = "an album's features" if config.protocol else "the grid of features"
        advice = f"set model.feature to {' or '.join(fitting)}" if fitting else "prepare them"
        raise SeesayError(
            f"the model reads {kind} {config.feature!r}, which the data lacks: "
            f"{advice}, or train on text alone with model.reads=text"
        )
    return features[config.feature]


def _check_protocol(config: CrossModConfig, sample: Sequence[Dialog]) -> None:
    has_calls = any(turn.call for dialog in sample for turn in dialog.turns)
    if has_calls and not config.protocol:
        raise SeesayError(
            "the dialogs make API calls: set model.protocol to joint, official or end-to-end"
        )
    if config.protocol and not has_calls:
        raise SeesayError("the dialogs make no API calls: set model.protocol to null")
