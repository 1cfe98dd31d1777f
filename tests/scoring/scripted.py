"""A model that does as a test tells it, through the real generation loop."""

from dataclasses import replace

import torch

from seesay.dialog import FeatureSpec, Turn
from seesay.models.interface import DialogModel
from seesay.tasks.comet.generated import GeneratedComet


class Scripted(DialogModel):
    """`script(prompt)` gives equally likely turns, each of which is written as one token.

    Without a script, it only ranks. `scorer(prompt, option)` gives an option's score.
    """

    create = restore = save_assets = collate = forward = None

    def __init__(self, script=None, scorer=lambda prompt, option: 0, protocol=None, sees=False):
        super().__init__()
        self.script, self.scorer, self.protocol = script, scorer, protocol
        self.features = {"cls": FeatureSpec(1, None, {})} if sees else {}
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.asked, self.turns = [], [None]  # token 0 starts and ends

    @property
    def writes(self):
        return self.script is not None

    def encode(self, prompts):
        self.asked += prompts
        return prompts

    def score(self, encoded, options):
        return [
            torch.tensor([self.scorer(prompt, text) for text in texts], dtype=torch.float64)
            for prompt, texts in zip(encoded, options, strict=True)
        ]

    def decoder(self, slots, max_tokens):
        return _Decoder(self)

    def read(self, prompt, tokens):
        return self.turns[tokens[0]]


class _Decoder:
    start_token = end_token = 0

    def __init__(self, model):
        self.model, self.choices = model, {}

    def start(self, slots, encoded):
        for slot, prompt in zip(slots, encoded, strict=True):
            first = len(self.model.turns)
            self.model.turns += self.model.script(prompt)
            self.choices[slot] = list(range(first, len(self.model.turns)))

    def step(self, slots, tokens):
        logits = torch.full((len(slots), len(self.model.turns)), -torch.inf)
        for row, slot, token in zip(logits, slots, tokens, strict=True):
            row[0 if token else self.choices[slot]] = 0
        return logits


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
            call, answer = None, None
        case 1:
            call, answer = replace(call, memories=(*call.memories, 7)), answer[:20]
        case 2:
            call = replace(call, type="SEARCH", slots={"participant": ("Zoë", "", "Amy")})
    return [Turn(turn.question, answer, call=call)]


def by_length(prompt, option):
    return -abs(len(option) - len(prompt.turn.answer) + 1)
