from collections import Counter
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from seesay.assistant import Assistant
from seesay.dialog import Album, Call, Dialog, Memory, Prompt, Result, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import Decoding, generate
from seesay.inference.sampler import TokenSampler
from seesay.tasks.comet.album import call_then_reply


def answers(model, prompts, slots=64, **decoding):
    return [turn.answer for turn in generate(model, iter(prompts), slots, Decoding(8, **decoding))]


@torch.no_grad()
def theirs(ours, stock, prompts, **settings):
    inputs = stock.t5_inputs(stock.collate(prompts).to(stock.device))
    rows = stock.t5.generate(**inputs, max_new_tokens=8, **settings).tolist()
    return [ours.vocabulary.decode(row) for row in rows]


@pytest.mark.parametrize("beams", [1, 2, 4])
def test_generation_is_that_of_transformers_for_any_number_of_slots(talkative, beams):
    ours, stock, prompts = talkative
    expected = theirs(ours, stock, prompts, num_beams=beams)
    assert len({len(answer.split()) for answer in expected}) > 1
    assert beams == 1 or expected != theirs(ours, stock, prompts)
    for slots in (1, 7, 64):
        assert answers(ours, prompts, slots, beams=beams) == expected


@pytest.mark.parametrize("beams", [1, 3])
def test_constraints_are_those_of_transformers(talkative, monkeypatch, beams):
    ours, stock, prompts = talkative

    def allowed(prompt, tokens):
        return [[20, 21], None, [1, 6, 30]][len(tokens) % 3]

    def allowed_there(row, tokens):
        return allowed(None, tokens[1:]) or list(range(32128))

    monkeypatch.setattr(ours, "allowed_tokens", allowed)
    expected = theirs(
        ours, stock, prompts[:6], num_beams=beams, prefix_allowed_tokens_fn=allowed_there
    )
    assert answers(ours, prompts[:6], beams=beams) == expected
    first_words = {text.split()[0] for text in answers(ours, prompts, temperature=50)}
    assert first_words == {ours.vocabulary.decode([token]) for token in (20, 21)}


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [1, 5, 0, 4]),
        (0.5, 1, [1, 25, 0, 16]),
        (1, 0.6, [0, 5, 0, 4]),
        (1e-300, 1, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_probabilities(temperature, top_p, expected):
    drawn = Counter()
    for seed in range(2000):
        sampler = TokenSampler(Decoding(1, 1, temperature, top_p, seed), 1, -1, lambda tokens: None)
        sampler.advance(torch.tensor([[0.1, 0.5, 0.0, 0.4]]).log())
        drawn.update(sampler.tokens)
    shares = [share / sum(expected) for share in expected]
    assert [drawn[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert set(drawn) == {token for token, share in enumerate(shares) if share}


def test_a_seed_gives_one_answer_whatever_the_neighbours(talkative):
    ours, _, prompts = talkative
    together = answers(ours, prompts[:6], temperature=1, seed=1)
    assert together == answers(ours, prompts[:6], 1, temperature=1, seed=1)
    assert together != answers(ours, prompts[:6], temperature=1, seed=2)
    assert answers(ours, prompts[:6], temperature=1) != answers(ours, prompts[:6], temperature=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"beams": 0},
        {"beams": True},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_p": "1"},
        {"seed": "1"},
        {"beams": 2, "temperature": 1},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(SeesayError, match=next(iter(settings))):
        Decoding(**settings)


def test_an_assistant_reuses_its_cache_and_the_model_holds_none(talkative, monkeypatch):
    ours, _, prompts = talkative
    before = set(vars(ours))
    expected, built, build = answers(ours, prompts[:4]), [], type(ours).new_cache
    monkeypatch.setattr(
        type(ours), "new_cache", lambda *given: built.append(given[0]) or build(*given)
    )
    assistant = Assistant(ours)
    completions = [assistant.complete([prompt], (), Decoding(8))[0] for prompt in prompts[:4]]
    assert [completion.turn.answer for completion in completions] == expected
    assert set(vars(ours)) == before
    answers(copy := deepcopy(ours), prompts[:1])
    assert built == [ours, copy]
    assert generate(ours, []) == []


@pytest.mark.parametrize("beams", [1, 2])
def test_a_call_is_run_and_the_reply_is_written_from_its_result(talkative, monkeypatch, beams):
    ours, _, prompts = talkative
    monkeypatch.setattr(ours, "steps", call_then_reply)
    call, found = Call("SEARCH", {"participant": "Ann"}), Result("SEARCH_FOUND", (8,))
    album = Album("a", (Memory(7), Memory(8, participants=("Ann",))))
    dialog = Dialog("d", (Turn("w1"),), features=prompts[0].dialog.features, album=album)
    asked = [Prompt(dialog, 0), Prompt(replace(dialog, album=None), 0)]

    def detokenize(prompt, tokens):
        if prompt.after_call:
            return Turn("w1", f"{prompt.turn.result and prompt.turn.result.memories}")
        return Turn("w1", call=call)

    monkeypatch.setattr(ours, "detokenize", detokenize)
    assert generate(ours, asked, decoding=Decoding(3, beams)) == [
        Turn("w1", "(8,)", call=call, result=found, shown=(8,)),
        Turn("w1", "None", call=call),
    ]
    assert generate(ours, asked[:1], decoding=Decoding(3, run_calls=False)) == [
        Turn("w1", call=call)
    ]

    monkeypatch.setattr(ours, "detokenize", lambda prompt, tokens: Turn("w1", "both", call=call))
    joint = Turn("w1", "both", call=call, result=found, shown=(8,))
    assert generate(ours, asked[:1], decoding=Decoding(3, beams)) == [joint]
