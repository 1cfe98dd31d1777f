"""Prompts as packed tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seesay.dialog import Dialog, Prompt
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.context import Contexts, pack_albums, pack_images
from seesay.models.crossmod.script import QUERY, Script, sentences_of
from seesay.models.packing import Movable, Packed, concatenate, distinct, pack
from seesay.models.relevance import relevance_shares
from seesay.models.t5.vocabulary import Sentences, Vocabulary
from seesay_kernels import Adjacency

Candidates = list[list[list[int]]]  # for each prompt and option: its tokens, with the end token


@dataclass(frozen=True)
class TextWithQueries(Packed):
    query_rows: Tensor  # [prompts × queries]

    def embed(self, words: Tensor, queries: Tensor) -> Tensor:
        """[1, T, width]"""
        return F.embedding(self.tokens, words).index_copy(0, self.query_rows, queries)[None]


@dataclass(frozen=True)
class BlockInputs(Movable):
    contexts: Contexts
    sees_context: Adjacency  # query tokens → their dialog's nodes
    rows: Tensor  # [prompts, most rows]: its dialog's among `contexts.rows`, then -1
    history: TextWithQueries
    utterance: TextWithQueries


@dataclass(frozen=True)
class Inputs(Movable):
    # The distinct tokens, which all other tokens here index: each is embedded and projected once.
    words: Tensor
    prompt: TextWithQueries  # the T5 encoder's
    blocks: BlockInputs | None  # None for a model that reads only text


@dataclass(frozen=True)
class LabelledBatch(Movable):
    inputs: Inputs
    labels: Tensor  # [T]: one for each token of each answer
    owners: Tensor  # [T]: each one's prompt

    @property
    def targets(self) -> int:
        return len(self.labels)

    @property
    def tokens(self) -> int:
        return len(self.inputs.prompt.tokens) + len(self.labels)


@dataclass(frozen=True)
class AnswerBatch(LabelledBatch):
    answers: Packed  # the decoder's inputs
    sees_prompt: Adjacency


@dataclass(frozen=True)
class AlignmentBatch(LabelledBatch):
    choices: Tensor  # the distinct tokens of the batch, which `labels` index


@dataclass(frozen=True)
class RelevanceBatch(Movable):
    inputs: Inputs
    owners: Tensor  # the prompt of each of the encoder's tokens
    candidates: Candidates
    shares: Sequence[Tensor]

    @property
    def targets(self) -> int:
        return len(self.shares)

    @property
    def tokens(self) -> int:
        return len(self.owners) + sum(map(len, chain(*self.candidates)))


TrainingBatch = AnswerBatch | RelevanceBatch | AlignmentBatch


@dataclass(frozen=True)
class Collator:
    config: CrossModConfig
    vocabulary: Vocabulary
    grid: tuple[int, int] | None  # None for albums

    def scripts(self, prompts: Sequence[Prompt], cap: int | None = None) -> list[Script]:
        dialogs, _ = distinct((prompt.dialog for prompt in prompts), id)
        texts = chain.from_iterable(map(sentences_of, dialogs))
        tokens = Sentences(self.vocabulary, cap, texts)
        return [Script(prompt, tokens, self.config) for prompt in prompts]

    def inputs(self, scripts: Sequence[Script]) -> tuple[Inputs, Tensor]:
        """Also gives the prompt that each of the encoder's tokens belongs to."""
        prompt, owners = pack([script.for_t5() for script in scripts])
        if self.config.reads != "all":
            words, word_of = _used(prompt.tokens)
            return Inputs(words, _with_queries(prompt, word_of), None), owners

        contexts, sees_context, rows = self._contexts(scripts)
        texts = [pack(text)[0] for text in zip(*map(Script.for_blocks, scripts), strict=True)]
        words, word_of = _used(prompt.tokens, contexts.words, *(text.tokens for text in texts))
        contexts = replace(contexts, words=word_of[contexts.words])
        history, utterance = (_with_queries(text, word_of) for text in texts)
        blocks = BlockInputs(contexts, sees_context, rows, history, utterance)
        return Inputs(words, _with_queries(prompt, word_of), blocks), owners

    def training_batch(self, prompts: Sequence[Prompt]) -> TrainingBatch:
        scripts, marks = self.scripts(prompts, self.config.max_sentence_tokens), self.vocabulary
        inputs, token_owners = self.inputs(scripts)
        if self.config.objective == "relevance":
            turns = [prompt.turn for prompt in prompts]
            candidates = self.candidates([turn.options for turn in turns], [[]] * len(turns))
            return RelevanceBatch(inputs, token_owners, candidates, relevance_shares(turns))
        targets = [script.target() for script in scripts]
        if self.config.align:
            labels = concatenate(targets)
            choices, place = _used(inputs.words, labels)
            owners = torch.repeat_interleave(torch.tensor([len(target) for target in targets]))
            return AlignmentBatch(inputs, place[labels], owners, choices)
        # An answer that is cut has no end token, or the model would learn to stop there.
        targets = [
            t if s.is_cut else [*t, marks.end] for s, t in zip(scripts, targets, strict=True)
        ]
        answers, owners = pack([[marks.start, *target[:-1]] for target in targets], causal=True)
        labels = concatenate(targets)
        sees_prompt = Adjacency.from_segments(owners, token_owners)
        return AnswerBatch(inputs, labels, owners, answers, sees_prompt)

    def candidates(
        self, options: Sequence[Sequence[str]], leads: Sequence[list[int]]
    ) -> Candidates:
        """Each prompt's options, whole, behind the tokens that lead its answer."""
        tokens, end = Sentences(self.vocabulary, None, chain(*options)), self.vocabulary.end
        pairs = zip(leads, options, strict=True)
        return [[[*lead, *tokens[text], end] for text in texts] for lead, texts in pairs]

    def _contexts(self, scripts: Sequence[Script]) -> tuple[Contexts, Adjacency, Tensor]:
        dialogs, places = distinct((script.prompt.dialog for script in scripts), self._context_key)
        sources = dialogs, scripts[0].tokens, self.config
        contexts, nodes = pack_images(*sources, self.grid) if self.grid else pack_albums(*sources)
        owners = torch.tensor(places)
        sees_context = Adjacency.from_segments(owners.repeat_interleave(self.config.queries), nodes)
        counts = nodes[contexts.row_nodes].bincount()
        rows = pad_sequence(list(torch.arange(len(contexts.rows)).split(counts.tolist())), True, -1)
        return contexts, sees_context, rows[owners]

    def _context_key(self, dialog: Dialog) -> Hashable:
        """Dialogs about one picture hold the very same array. Requests have no names to go by."""
        return id(dialog.features.get(self.config.feature)), dialog.caption, id(dialog.album)


def _used(*tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that occur, and a table of each token's place among those."""
    used = torch.cat(tokens).clamp(min=0).bincount() > 0
    return used.nonzero()[:, 0], (used.cumsum(0) - 1).clamp(min=0)


def _with_queries(text: Packed, word_of: Tensor) -> TextWithQueries:
    rows = (text.tokens == QUERY).nonzero()[:, 0]
    return TextWithQueries(word_of[text.tokens], text.positions, text.adjacency, rows)
