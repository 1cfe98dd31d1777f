"""Samples each turn from a seed of its own. With one, all would be lucky or unlucky together."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from seesay.dialog import Prompt, Turn
from seesay.inference.draft import Draft, token_limit
from seesay.inference.generation import Decoding, Generator
from seesay.models.protocol import DialogModel


def sample(
    model: DialogModel, prompts: Sequence[Prompt], slots: int, decoding: Decoding
) -> list[Turn]:
    drafts = [Draft(model, prompt, _reseeded(decoding, prompt)) for prompt in prompts]
    sizes = slots, token_limit(model, decoding)
    for draft in Generator(model, model.decoder(*sizes), *sizes).run(drafts):
        if isinstance(draft.outcome, Exception):
            raise draft.outcome
    return [cast(Turn, draft.outcome) for draft in drafts]


def _reseeded(decoding: Decoding, prompt: Prompt) -> Decoding:
    place = decoding.seed, prompt.dialog.id, prompt.round, prompt.after_call
    return replace(decoding, seed=random.Random(repr(place)).getrandbits(63))
