"""What the model reads and writes for one prompt, as lists of tokens."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from seesay.dialog import Dialog, Prompt
from seesay.models.crossmod.calls import CallWriter, slot_texts
from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.graphs import attributes
from seesay.models.t5.vocabulary import Sentences

QUERY = -1  # holds the place of a query token among a text's tokens


class Script:
    def __init__(self, prompt: Prompt, tokens: Sentences, config: CrossModConfig) -> None:
        self.prompt, self.tokens, self.config, self.marks = (
            prompt,
            tokens,
            config,
            tokens.vocabulary,
        )
        self.queries = [QUERY] * config.queries if config.reads == "all" else []
        self.caption = [] if config.reads == "question" else tokens[prompt.dialog.caption]
        self.past = [] if config.reads == "question" else self._past()

    @cached_property
    def calls(self) -> CallWriter:
        return CallWriter(self.prompt, self.tokens, describe=self.config.reads == "text")

    @cached_property
    def utterance(self) -> list[int]:
        turn, marks = self.prompt.turn, self.marks
        if not (self.config.two_steps and self.prompt.after_call):
            return self.tokens[turn.question]
        call, result = self.calls.call(turn.call), self.calls.result(turn.result)
        return [*self.tokens[turn.question], marks.call, *call, marks.result, *result]

    def for_blocks(self) -> tuple[list[int], list[int]]:
        """The texts of the history's block and of the utterance's.

        The queries follow the text, so that their distance says how recent a word is.
        """
        history = [*self.caption, *chain(*self.past)]
        if self.config.order == "concatenation":
            both = [*history, self.marks.question, *self.utterance, *self.queries]
            return both, both
        return history + self.queries, self.utterance + self.queries

    def for_t5(self) -> list[int]:
        recent = self.past[::-1][: self.config.t5_history_turns][::-1]
        text = *self.caption, *chain(*recent), self.marks.question, *self.utterance, self.marks.end
        return [*self.queries, *text]

    def before_answer(self, with_call: bool) -> list[int]:
        """What the decoder writes first. Only the joint protocol has anything there."""
        if self.config.protocol != "joint":
            return []
        return [*self.calls.call(self.prompt.turn.call if with_call else None), self.marks.answer]

    def target(self) -> list[int]:
        """What the decoder should write, without the end token."""
        if self.config.two_steps and not self.prompt.after_call:
            return self.calls.call(self.prompt.turn.call)
        return self.before_answer(with_call=True) + self.tokens[self.prompt.turn.answer or ""]

    @property
    def is_cut(self) -> bool:
        """Whether `target` stops before the answer does."""
        only_the_call = self.config.two_steps and not self.prompt.after_call
        return not only_the_call and self.prompt.turn.answer in self.tokens.cut

    def _past(self) -> list[list[int]]:
        """The latest earlier turns that fit, oldest first."""
        tokens, marks, room = self.tokens, self.marks, self.config.max_history_tokens
        newest_first = []
        for turn in reversed(self.prompt.dialog.turns[: self.prompt.round]):
            said = [
                marks.question,
                *tokens[turn.question],
                marks.answer,
                *tokens[turn.answer or ""],
            ]
            if turn.shown:
                said += self.calls.memories(turn.shown)
            if (room := room - len(said)) < 0:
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
