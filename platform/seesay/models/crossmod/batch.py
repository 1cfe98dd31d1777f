"""Prompts as packed tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from seesay.dialog import Dialog, Prompt
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.context import Contexts, pack_contexts
from seesay.models.packing import Movable, Packed, concatenate, pack
from seesay.models.t5.vocabulary import Vocabulary
from seesay_kernels import Adjacency

QUERY = -1  # holds the place of a query token among a text's tokens

Sentences = Mapping[str, list[int]]  # the tokens of each


@dataclass(frozen=True)
class TextWithQueries(Packed):
    query_rows: Tensor  # [prompts × queries]

    def embed(self, words: Tensor, queries: Tensor) -> Tensor:
        """[1, T, width]"""
        return F.embedding(self.tokens, words).index_copy(0, self.query_rows, queries)[None]


@dataclass(frozen=True)
class Inputs(Movable):
    # The distinct tokens, which all other tokens here index: each is embedded and projected once.
    words: Tensor
    contexts: Contexts
    sees_context: Adjacency  # query tokens → their dialog's nodes
    history: TextWithQueries  # the first block's
    utterance: TextWithQueries  # the second block's
    prompt: TextWithQueries  # the T5 encoder's


@dataclass(frozen=True)
class TrainingBatch(Movable):
    inputs: Inputs
    answers: Packed  # the decoder's inputs
    sees_prompt: Adjacency
    labels: Tensor  # [T]

    @property
    def targets(self) -> int:
        return len(self.labels)

    @property
    def tokens(self) -> int:
        return len(self.inputs.prompt.tokens) + len(self.labels)


@dataclass(frozen=True)
class Collator:
    config: CrossModConfig
    vocabulary: Vocabulary
    grid: tuple[int, int]

    def inputs(self, prompts: Sequence[Prompt], tokens: Sentences) -> tuple[Inputs, Tensor]:
        """Also gives the prompt that each of the encoder's tokens belongs to."""
        dialogs = _dialogs(prompts)
        contexts, node_owners = pack_contexts(
            [dialog.features[self.config.feature] for dialog in dialogs.values()],
            [tokens[dialog.caption] for dialog in dialogs.values()],
            self.grid,
        )
        place = {key: n for n, key in enumerate(dialogs)}
        owners = torch.tensor([place[id(prompt.dialog)] for prompt in prompts])
        query_owners = owners.repeat_interleave(self.config.queries)
        sees_context = Adjacency.from_segments(query_owners, node_owners)

        sequences = zip(*(self.texts(prompt, tokens) for prompt in prompts), strict=True)
        texts, token_owners = zip(*map(pack, sequences), strict=True)
        used = torch.cat([text.tokens for text in texts]).clamp(min=0).bincount() > 0
        words, word_of = used.nonzero()[:, 0], (used.cumsum(0) - 1).clamp(min=0)
        contexts = replace(contexts, caption_tokens=word_of[contexts.caption_tokens])
        history, utterance, prompt = (_with_queries(text, word_of) for text in texts)
        return Inputs(words, contexts, sees_context, history, utterance, prompt), token_owners[-1]

    def training_batch(self, prompts: Sequence[Prompt]) -> TrainingBatch:
        tokens = self.sentences(prompts)
        inputs, token_owners = self.inputs(prompts, tokens)
        said = [tokens[prompt.turn.answer or ""] for prompt in prompts]
        answers, owners = pack([[self.vocabulary.start, *answer] for answer in said], causal=True)
        labels = concatenate([[*answer, self.vocabulary.end] for answer in said])
        return TrainingBatch(inputs, answers, Adjacency.from_segments(owners, token_owners), labels)

    def sentences(self, prompts: Sequence[Prompt]) -> Sentences:
        texts = chain.from_iterable(map(sentences_of, _dialogs(prompts).values()))
        limit = self.config.max_sentence_tokens
        return {text: ids[:limit] for text, ids in self.vocabulary.encode(texts).items()}

    def texts(self, prompt: Prompt, tokens: Sentences) -> tuple[list[int], ...]:
        """The sequences of the two blocks and of T5."""
        dialog, config, marks = prompt.dialog, self.config, self.vocabulary
        newest_first, room = [], config.max_history_tokens
        for turn in reversed(dialog.turns[: prompt.round]):
            said = [
                marks.question,
                *tokens[turn.question],
                marks.answer,
                *tokens[turn.answer or ""],
            ]
            if (room := room - len(said)) < 0:
                break
            newest_first.append(said)

        def history(turns: int | None) -> list[int]:
            return [*tokens[dialog.caption], *chain(*reversed(newest_first[:turns]))]

        question, queries = tokens[dialog.turns[prompt.round].question], [QUERY] * config.queries
        # In a block the queries follow the text, so that their distance says how recent a word is.
        return (
            history(None) + queries,
            question + queries,
            [*queries, *history(config.t5_history_turns), marks.question, *question, marks.end],
        )


def sentences_of(dialog: Dialog) -> Iterator[str]:
    yield dialog.caption
    for turn in dialog.turns:
        yield from (turn.question, turn.answer or "")


def _dialogs(prompts: Sequence[Prompt]) -> dict[int, Dialog]:
    """By identity: requests have no ids, and equal text may come with another picture."""
    return {id(prompt.dialog): prompt.dialog for prompt in prompts}


def _with_queries(text: Packed, word_of: Tensor) -> TextWithQueries:
    rows = (text.tokens == QUERY).nonzero()[:, 0]
    return TextWithQueries(word_of[text.tokens], text.positions, text.adjacency, rows)
