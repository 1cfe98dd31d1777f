import threading
from dataclasses import replace

import pytest
import torch

from benchmarks.models import every_turn
from seesay.dialog import Prompt
from seesay.inference import engine as engine_module
from seesay.inference.engine import Engine, Overloaded
from seesay.inference.generation import Decoding, generate
from seesay.inference.ranking import rank


@pytest.fixture
def talkative(twins):
    """Twins that say known words, and end their answers at various lengths."""
    ours, stock, dialogs = twins
    for head in (ours.t5.head, stock.t5.lm_head):
        head.weight.data[:5] = head.weight.data[12:] = 0
        head.weight.data[1] = head.weight.data[5] * 1.1
    return ours, stock, every_turn(dialogs)


class Gate:
    """Holds the engine at its next step until opened."""

    def __init__(self):
        self.reached, self.opened, self.sizes = threading.Event(), threading.Event(), []

    def __call__(self, batch_size):
        self.sizes.append(batch_size)
        self.reached.set()
        assert self.opened.wait(30)


@torch.no_grad()
def test_generation_is_that_of_transformers_for_any_number_of_slots(talkative):
    ours, stock, prompts = talkative
    inputs = stock.t5_inputs(stock.collate(prompts).to(stock.device))
    expected = [
        ours.vocabulary.decode(row)
        for row in stock.t5.generate(**inputs, max_new_tokens=8).tolist()
    ]
    assert len({len(answer.split()) for answer in expected}) > 1
    for slots in (1, 7, 64):
        assert [t.answer for t in generate(ours, iter(prompts), slots, Decoding(8))] == expected


def test_concurrent_requests_share_batches_and_equal_lone_ones(talkative):
    ours, _, prompts = talkative
    engine = Engine(ours, slots=4, max_tokens=8, on_step=(gate := Gate()))
    answers = [engine.answer(prompt) for prompt in prompts]
    rankings = [engine.rank(prompt, ["w1", "w2 w3"]) for prompt in prompts[:5]]
    gate.opened.set()
    engine.close()
    assert [future.result().turn for future in answers] == generate(ours, prompts, 1, Decoding(8))
    for prompt, future in zip(prompts, rankings, strict=False):
        assert future.result().scores == pytest.approx(
            rank(ours, [prompt], [["w1", "w2 w3"]])[0], abs=1e-4
        )
    assert 4 in gate.sizes


def test_a_bad_request_fails_alone(talkative):
    ours, _, prompts = talkative
    engine = Engine(ours, max_tokens=2, on_step=(gate := Gate()))
    engine.answer(prompts[0])
    gate.reached.wait(30)
    bad = Prompt(replace(prompts[0].dialog, features={}), 0)
    futures = [engine.answer(prompt) for prompt in (prompts[1], bad, prompts[2])]
    futures += [engine.rank(prompt, ["w1"]) for prompt in (bad, prompts[1])]
    gate.opened.set()
    assert [bool(future.exception(30)) for future in futures] == [False, True, False, True, False]
    assert engine.healthy()
    engine.close()


def test_a_full_queue_refuses_and_callers_who_leave_make_room(twins):
    ours, _, dialogs = twins
    prompt = Prompt(dialogs[0], 0)
    engine = Engine(ours, slots=1, max_tokens=5, max_waiting=2, on_step=(gate := Gate()))
    futures = [engine.answer(prompt)]
    gate.reached.wait(30)
    futures += [engine.answer(prompt), engine.answer(prompt)]
    with pytest.raises(Overloaded):
        engine.answer(prompt)
    assert all(future.cancel() for future in futures)
    last = engine.answer(prompt)
    gate.opened.set()
    engine.close()
    assert last.result().tokens == 5
    assert len(gate.sizes) == 1 + 5


def test_a_stalled_loop_is_unhealthy(twins, monkeypatch):
    monkeypatch.setattr(engine_module, "STALL_S", 0)
    engine = Engine(twins[0], max_tokens=1, on_step=(gate := Gate()))
    assert engine.healthy()
    engine.answer(Prompt(twins[2][0], 0))
    gate.reached.wait(30)
    assert not engine.healthy()
    gate.opened.set()
    engine.close()
