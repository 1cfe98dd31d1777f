"""A model that does as a test tells it, through the real scheduler."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from seesay.dialog import FeatureSpec, Turn
from seesay.models.interface import DialogModel
from seesay.tasks.comet.album import call_then_reply
from seesay.tasks.comet.generated import GeneratedComet


class Scripted(DialogModel):
    """`script(prompt)` gives equally likely turns, each of which is written as one token.

    Without a script, it only ranks. `scorer(prompt, option)` gives an option's score.
    """

    create = restore = save_assets = collate = forward = None
    end_token = 0

    def __init__(self, script=None, scorer=lambda prompt, option: 0, protocol=None, sees=False):
        super().__init__()
        self.script, self.scorer, self.generates = script, scorer, script is not None
        self.config = SimpleNamespace(protocol=protocol)
        self.features = {"cls": FeatureSpec(1, None, {})} if sees else {}
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.asked, self.turns = [], [None]  # token 0 starts and ends

    def tokenize(self, prompts):
        return [SimpleNamespace(prompt=prompt, length=1, dropped_turns=0) for prompt in prompts]

    def tokenize_texts(self, texts):
        return [text.encode() for text in texts]

    def detokenize(self, prompt, tokens):
        return self.turns[tokens[0]]

    def prefill(self, tokenized):
        self.asked += (prompts := [each.prompt for each in tokenized])
        return prompts

    def score(self, prompts, options):
        return [
            torch.tensor([self.scorer(prompt, t.decode()) for t in texts], dtype=torch.float64)
            for prompt, texts in zip(prompts, options, strict=True)
        ]

    def new_cache(self, slots, max_tokens):
        return _Cache(self)

    def decode(self, cache, slots, tokens):
        logits = torch.full((len(slots), len(self.turns)), -torch.inf)
        for row, slot, token in zip(logits, slots, tokens, strict=True):
            row[0 if token else cache.choices[slot]] = 0
        return logits

    def steps(self, prompt, options=()):
        return (call_then_reply if self.config.protocol else super().steps)(prompt, options)


class _Cache:
    def __init__(self, model):
        self.model, self.choices = model, {}

    def insert(self, slots, prompts):
        for slot, prompt in zip(slots, prompts, strict=True):
            first = len(self.model.turns)
            self.model.turns += self.model.script(prompt)
            self.choices[slot] = list(range(first, len(self.model.turns)))
        return [0] * len(slots)

    def reorder(self, sources, slots):
        self.choices |= {slot: self.choices[s] for s, slot in zip(sources, slots, strict=True)}


def generated_albums(count):
    """So many albums' dialogs, three for each, and the same as COMET's file."""
    reading = GeneratedComet(train=count, dialogs_per_album=3, text_only=True).read("train")
    return list(reading.dialogs.values()), reading.extras["dialogs.json"]


def erring(prompt):
    """A joint model's turn: right, wrong in one way, or unparsable, by its place."""
    turn = prompt.turn
    call, answer = turn.call, turn.answer
    match (int(prompt.dialog.id) + prompt.round) % 5:
        case 0:
            call, answer = None, ""
        case 1:
            call, answer = replace(call, memories=(*call.memories, 7)), answer[:20]
        case 2:
            call = replace(call, type="SEARCH", slots={"participant": ("Zoë", "", "Amy")})
    return [Turn(turn.question, answer, call=call)]


def by_length(prompt, option):
    return -abs(len(option) - len(prompt.turn.answer) + 1)
