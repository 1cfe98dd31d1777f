"""The prompt template: what the model reads and writes for one turn, as lists of tokens."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from seesay.dialog import Dialog, Prompt
from seesay.models.crossmod.albums import CallTokens, CallWriter
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.t5.vocabulary import Sentences
from seesay.tasks.comet.album import attributes, slot_texts

QUERY = -1  # a placeholder for a query token among a text's tokens


class PromptTokens:
    def __init__(
        self, prompt: Prompt, tokens: Sentences, config: CrossModConfig, special: CallTokens
    ) -> None:
        self.prompt, self.tokens, self.config, self.special = prompt, tokens, config, special
        self.vocabulary, reads_history = tokens.vocabulary, config.reads != "question"
        self.queries = [QUERY] * config.queries if config.reads == "all" else []
        self.caption = tokens[prompt.dialog.caption] if reads_history else []
        self.past = self._past() if reads_history else []
        self.dropped_turns = prompt.round - len(self.past) if reads_history else 0
        self.utterance = tokens[prompt.turn.question]
        if config.two_steps and prompt.after_call:
            call, result = self.calls.call(prompt.turn.call), self.calls.result(prompt.turn.result)
            self.utterance = [*self.utterance, special.call, *call, special.result, *result]

    @cached_property
    def calls(self) -> CallWriter:
        return CallWriter(self.prompt, self.tokens, self.special, self.config.reads == "text")

    @property
    def length(self) -> int:
        return len(self.for_t5())

    def for_blocks(self) -> tuple[list[int], list[int]]:
        """The texts of the history's block and of the utterance's.

        The queries follow the text, so that their distance says how recent a word is.
        """
        history = [*self.caption, *chain(*self.past)]
        if self.config.order == "concatenation":
            both = [*history, self.vocabulary.question, *self.utterance, *self.queries]
            return both, both
        return history + self.queries, self.utterance + self.queries

    def for_t5(self) -> list[int]:
        recent = self.past[::-1][: self.config.t5_history_turns][::-1]
        question = self.vocabulary.question, *self.utterance, self.vocabulary.end
        return [*self.queries, *self.caption, *chain(*recent), *question]

    def decoder_prefix(self, with_call: bool) -> list[int]:
        """What the decoder writes first. Only the joint protocol has anything there."""
        if self.config.protocol != "joint":
            return []
        call = self.prompt.turn.call if with_call else None
        return [*self.calls.call(call), self.vocabulary.answer]

    def target(self) -> list[int]:
        """What the decoder should write, without the end token."""
        if self.config.two_steps and not self.prompt.after_call:
            return self.calls.call(self.prompt.turn.call)
        return self.decoder_prefix(with_call=True) + self.tokens[self.prompt.turn.answer or ""]

    @property
    def is_cut(self) -> bool:
        """Whether `target` stops before the answer does."""
        only_the_call = self.config.two_steps and not self.prompt.after_call
        return not only_the_call and self.prompt.turn.answer in self.tokens.cut

    def _past(self) -> list[list[int]]:
        """The latest earlier turns that fit, oldest first."""
        tokens, vocabulary, budget = self.tokens, self.vocabulary, self.config.max_history_tokens
        newest_first = []
        for turn in reversed(self.prompt.dialog.turns[: self.prompt.round]):
            said = [vocabulary.question, *tokens[turn.question]]
            said += [vocabulary.answer, *tokens[turn.answer or ""]]
            if turn.shown:
                said += self.calls.memories(turn.shown)
            if (budget := budget - len(said)) < 0:
                break
            newest_first.append(said)
        return newest_first[::-1]


def sentences_of(dialog: Dialog) -> Iterator[str]:
    yield dialog.caption
    for turn in dialog.turns:
        yield from (turn.question, turn.answer or "")
        for values in turn.call.slots.values() if turn.call else ():
            yield from slot_texts(values)
    for memory in dialog.album.memories if dialog.album else ():
        yield from attributes(memory)
