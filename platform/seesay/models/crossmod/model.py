"""Two cross-modulation blocks put what matters of the context in front of Flan-T5's text."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec, Prompt, Steps, Turn
from seesay.errors import SeesayError
from seesay.hub import Pinned, loading
from seesay.models.crossmod.albums import CallTokens
from seesay.models.crossmod.blocks import Block, ContextEncoder, Group, Pointer
from seesay.models.crossmod.captured import CapturedEncoder
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.explain import explain
from seesay.models.crossmod.inputs import Grid, Inputs, pack_inputs
from seesay.models.crossmod.prompt import PromptTokens, sentences_of
from seesay.models.interface import Batch, Corpus, DialogModel, Explanation, Tokens
from seesay.models.layers import SAMPLE_DIALOGS
from seesay.models.packing import distinct
from seesay.models.t5 import pretrained
from seesay.models.t5.cache import T5Cache
from seesay.models.t5.model import T5, DecoderLayer, EncoderLayer, EncoderOutput, T5Shape
from seesay.models.t5.scoring import CandidateTree, log_likelihoods, score_candidates
from seesay.models.t5.vocabulary import Sentences, Vocabulary
from seesay.tasks.comet.album import call_then_reply

SHAPE_FILE, TOKENIZER_FILE = "t5.json", "tokenizer.json"
# The queries enter T5 this much larger than its words, so that its layers do not drown them out.
PREFIX_GAIN = 10
MAX_TOKENS_WITH_CALLS = 160


@dataclass(frozen=True)
class Prefilled(EncoderOutput):
    decoder_prefixes: Sequence[list[int]]  # for each prompt, what comes before any scored option
    pointers: Tensor | None  # [prompts, memories]


class FlanT5(DialogModel):
    """Flan-T5 over a dialog's text. Alone, it is the paper's baseline."""

    Config = CrossModConfig
    config: CrossModConfig
    grid: Grid | None = None
    captured: CapturedEncoder | None = None
    base: Pinned | None = None  # with LoRA, where T5's own weights come from

    def __init__(self, config: CrossModConfig, t5: T5, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config, self.vocabulary, self.features = config, vocabulary, {}
        self.special, self.end_token = CallTokens(vocabulary), vocabulary.end
        self.t5 = t5.requires_grad_(not config.align)
        if config.protocol:
            self.reads_albums, self.default_max_tokens = True, MAX_TOKENS_WITH_CALLS

    @classmethod
    def create(cls, config: CrossModConfig, corpus: Corpus) -> "FlanT5":
        sample = corpus.sample(SAMPLE_DIALOGS)
        _check_protocol(config, sample)
        with loading(config.t5):
            base = Pinned.of(config.t5) if config.lora else None
        source, tokenizer = pretrained.download(*astuple(base) if base else (config.t5,))
        texts = chain.from_iterable(map(sentences_of, corpus.texts()))
        answers = (turn.answer or "" for dialog in corpus.texts() for turn in dialog.turns)
        vocabulary = Vocabulary.adapt(tokenizer, texts, answers)
        t5 = pretrained.convert(source, config.dropout, min_vocabulary=len(vocabulary))
        model = assemble(config, corpus.features, t5, vocabulary)
        if isinstance(model, CrossMod):
            model.prefix_scale = PREFIX_GAIN * t5.embedding.weight.detach().std()
            model.context.standardize.fit(sample, config.feature)
        return model.with_adapters(base, tokenizer) if base else model

    @classmethod
    def restore(
        cls, config: CrossModConfig, features: Mapping[str, FeatureSpec], folder: Path
    ) -> "FlanT5":
        shape = T5Shape(**json.loads((folder / SHAPE_FILE).read_bytes()))
        vocabulary = Vocabulary(Tokenizer.from_file(str(folder / TOKENIZER_FILE)))
        if not config.lora:
            return assemble(config, features, T5(shape, config.dropout), vocabulary)
        base = Pinned.load(folder)
        with loading(base.name):
            source, tokenizer = pretrained.download(*astuple(base.located(folder)))
        t5 = pretrained.convert(source, config.dropout, shape.vocabulary)
        return assemble(config, features, t5, vocabulary).with_adapters(base, tokenizer)

    def with_adapters(self, base: Pinned, its_tokenizer: Tokenizer) -> "FlanT5":
        """The embedding and the head are trained too if the data brought new characters."""
        assert self.config.lora
        self.config.lora.add_to(self.t5)
        if len(self.vocabulary) > its_tokenizer.get_vocab_size():
            nn.ModuleList([self.t5.embedding, self.t5.head]).requires_grad_()
        weights = dict(self.t5.named_parameters("t5"))
        self.base = base
        self.borrowed = frozenset(name for name in weights if not weights[name].requires_grad)
        if self.config.align:
            self.t5.requires_grad_(False)
        return self

    def save_assets(self, folder: Path) -> None:
        (folder / SHAPE_FILE).write_text(json.dumps(asdict(self.t5.shape), indent=2) + "\n")
        self.vocabulary.tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
        if self.base:
            self.base.save(folder)

    def collate(
        self, prompts: Sequence[Prompt], options: Sequence[Sequence[str]] | None = None
    ) -> Batch[Inputs, CandidateTree]:
        if self.config.two_steps and options is None:  # the call and the reply are two examples
            dialogs = (list(own) for _, own in groupby(prompts, lambda p: id(p.dialog)))
            prompts = [Prompt(*p[:2], after) for d in dialogs for after in (False, True) for p in d]
        tokenized, end = self.tokenize(prompts, self.config.max_sentence_tokens), [self.end_token]
        inputs, segment_ids = pack_inputs(tokenized, self.grid)
        if options is None:  # a cut answer has no end token, or the model would learn to stop there
            candidates = [[each.target() + end * (not each.is_cut)] for each in tokenized]
        else:
            tokens = Sentences(self.vocabulary, None, chain(*options))
            candidates = [[tokens[text] + end for text in texts] for texts in options]
        tree = CandidateTree.of(candidates, self.vocabulary.start, segment_ids)
        targets = tree.targets.shape[1]
        return Batch(inputs, tree, targets, len(segment_ids) + targets)

    def forward(self, batch: Batch[Inputs, CandidateTree]) -> Tensor:
        """Equation 3"""
        (states, pointers), tree = self._encode(batch.inputs), batch.candidates

        def head(hidden: Tensor) -> Tensor:
            own = None if pointers is None else pointers[tree.prompts]
            return self._point(self.t5.head(hidden).float(), tree.nodes.tokens, own)

        return log_likelihoods(self.t5, states, tree, head, in_parts=False)

    def checkpointed_layers(self) -> Iterator[nn.Module]:
        return (m for m in self.modules() if isinstance(m, Group | EncoderLayer | DecoderLayer))

    def tokenize(self, prompts: Sequence[Prompt], cap: int | None = None) -> list[PromptTokens]:
        dialogs, _ = distinct((prompt.dialog for prompt in prompts), id)
        tokens = Sentences(self.vocabulary, cap, chain.from_iterable(map(sentences_of, dialogs)))
        return [PromptTokens(prompt, tokens, self.config, self.special) for prompt in prompts]

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return list(map(self.vocabulary.encode(texts).__getitem__, texts))

    def detokenize(self, prompt: Prompt, tokens: Tokens) -> Turn:
        """Its answer is None if the model must first be told what its call finds."""
        decode, question = self.vocabulary.decode, prompt.turn.question
        if not self.config.protocol:
            return Turn(question, decode(tokens))
        if self.config.two_steps and prompt.after_call:
            return Turn(question, decode(tokens), call=prompt.turn.call, result=prompt.turn.result)
        end = [*tokens, self.vocabulary.answer].index(self.vocabulary.answer)
        answer = None if self.config.two_steps else decode(tokens[end:])
        return Turn(question, answer, call=self.special.parse(prompt, tokens[:end]))

    def capture_graphs(self) -> None:
        if not self.reads_albums:  # whose graphs have no fixed shapes
            shapes = {n: (math.prod(s.grid or ()), s.width) for n, s in self.features.items()}
            blank = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
            (filler,) = self.tokenize([Prompt(Dialog("", (Turn(""),), features=blank), 0)])
            self.captured = CapturedEncoder(
                lambda inputs: self._encode(inputs)[0], filler, self.grid, self.device
            )

    def prefill(self, prompts: Sequence[PromptTokens]) -> Prefilled:
        prefixes = [each.decoder_prefix(each.prompt.after_call) for each in prompts]
        if self.captured and (replayed := self.captured(prompts)):
            return Prefilled(*replayed, prefixes, None)
        inputs, segment_ids = pack_inputs(prompts, self.grid)
        states, pointers = self._encode(inputs.to(self.device))
        return Prefilled(states, segment_ids, prefixes, pointers)

    def score(self, prefilled: Prefilled, options: Sequence[Sequence[Tokens]]) -> Sequence[Tensor]:
        pairs = zip(prefilled.decoder_prefixes, options, strict=True)
        candidates = [[[*prefix, *each, self.end_token] for each in own] for prefix, own in pairs]
        return score_candidates(self.t5, prefilled, candidates, self.vocabulary.start)

    def new_cache(self, slots: int, max_tokens: int) -> "CrossModCache":
        return CrossModCache(self.t5, self.vocabulary.start, slots, max_tokens)

    def decode(self, cache: "CrossModCache", slots: Sequence[int], tokens: Tokens) -> Tensor:
        logits = self.t5.head(cache.step(slots, tokens))
        if not cache.pointers:
            return logits
        pointers = nn.utils.rnn.pad_sequence([cache.pointers[slot] for slot in slots], True)
        return self._point(logits, torch.tensor(tokens, device=logits.device), pointers)

    def allowed_tokens(self, prompt: Prompt, tokens: Tokens) -> Tokens | None:
        if not (self.config.protocol and tokens and tokens[-1] == self.special.memory):
            return None
        return list(self.special.aliases_of(prompt).values()) or None

    def steps(self, prompt: Prompt, options: Sequence[str] = ()) -> Steps:
        return (call_then_reply if self.config.protocol else super().steps)(prompt, options)

    def unknown_words(self, text: str) -> list[str]:
        return self.vocabulary.unknown_words(text)

    def modulate(self, inputs: Inputs, embedded: Tensor) -> tuple[Tensor, Tensor | None]:
        """The vectors that go in front of T5's text, and the pointer's scores."""
        return embedded[:0], None

    def _encode(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        embedded = self.t5.embedding(inputs.words)
        prefix, pointers = self.modulate(inputs, embedded)
        return self.t5.encode(inputs.prompt.embed(embedded, prefix), inputs.prompt), pointers

    def _point(self, logits: Tensor, inputs: Tensor, pointers: Tensor | None) -> Tensor:
        """Raise the aliases' logits by `pointers` [T, memories], where a memory is to be named."""
        if pointers is None:
            return logits
        aliases = inputs.new_tensor(self.special.aliases[: pointers.shape[1]])
        naming = (inputs == self.special.memory)[:, None]
        return logits.index_add(1, aliases, (pointers * naming).to(logits.dtype))


class CrossMod(FlanT5):
    def __init__(
        self, config: CrossModConfig, t5: T5, vocabulary: Vocabulary, spec: FeatureSpec
    ) -> None:
        super().__init__(config, t5, vocabulary)
        self.features, self.grid = {config.feature: spec}, spec.grid
        self.pointer = Pointer(config) if config.protocol and config.pointer else None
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

    def modulate(self, inputs: Inputs, embedded: Tensor) -> tuple[Tensor, Tensor | None]:
        """Figure 2's contextualized embeddings: [prompts × queries, T5's width]"""
        blocks = inputs.blocks
        assert blocks is not None
        words = self.words(embedded)
        graph = self.context(blocks.contexts, words)
        queries = self.queries.repeat(len(blocks.rows), 1)
        for name, block in self._blocks().items():
            text = getattr(blocks, name)
            queries = block(text.embed(words, queries), text, graph, blocks.sees_context)
        pointers = self.pointer(queries, graph, blocks) if self.pointer else None
        return self.to_t5(queries) * self.prefix_scale, pointers

    def check_trained(self) -> None:
        if self.config.align:
            raise SeesayError(
                "this model's blocks are aligned, but T5 has not learnt to read them: "
                "train on from it with start_from, or give the job an align section"
            )

    def explain(self, prompt: Prompt) -> Explanation:
        tokens = self.tokenize([prompt])
        inputs = pack_inputs(tokens, self.grid)[0].to(self.device)
        return explain(tokens[0], self._blocks(), lambda: self._encode(inputs)[1])

    def _blocks(self) -> dict[str, Block]:
        """By the text that each reads, in the order in which the queries pass them."""
        blocks = [("history", self.history_block), ("utterance", self.utterance_block)]
        return dict(blocks[::-1] if self.config.order == "utterance-history" else blocks)


class CrossModCache(T5Cache):
    def __init__(self, t5: T5, start_token: int, slots: int, max_tokens: int) -> None:
        super().__init__(t5, start_token, slots, max_tokens)
        self.pointers: dict[int, Tensor] = {}  # by slot, if the model has a pointer

    def insert(self, slots: Sequence[int], encoded: Any) -> list[int]:
        if encoded.pointers is not None:
            self.pointers.update(zip(slots, encoded.pointers, strict=True))
        return super().insert(slots, encoded)

    def reorder(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        super().reorder(sources, slots)
        if self.pointers:
            self.pointers |= {n: self.pointers[old] for old, n in zip(sources, slots, strict=True)}


def assemble(
    config: CrossModConfig, features: Mapping[str, FeatureSpec], t5: T5, vocabulary: Vocabulary
) -> FlanT5:
    if config.reads != "all":
        return FlanT5(config, t5, vocabulary)
    return CrossMod(config, t5, vocabulary, _context_features(config, features))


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
