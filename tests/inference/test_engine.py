import threading
from dataclasses import replace

import numpy as np
import pytest

from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference import engine as engine_module
from seesay.inference.engine import Engine, Overloaded
from seesay.inference.generation import Decoding, generate
from seesay.inference.ranking import rank
from tests.toy_corpus import ToyCorpus, tiny_raanet


class Pause:
    """Holds the engine at its next step until opened."""

    def __init__(self):
        self.reached, self.opened, self.sizes = threading.Event(), threading.Event(), []

    def __call__(self, batch_size):
        self.sizes.append(batch_size)
        self.reached.set()
        assert self.opened.wait(30)


def test_concurrent_requests_share_batches_and_equal_lone_ones(talkative):
    ours, _, prompts = talkative
    engine = Engine(ours, slots=4, max_tokens=8, on_step=(pause := Pause()))
    answers = [engine.answer(prompt) for prompt in prompts]
    rankings = [engine.rank(prompt, ["w1", "w2 w3"]) for prompt in prompts[:5]]
    pause.opened.set()
    engine.close()
    assert [future.result().turn for future in answers] == generate(ours, prompts, 1, Decoding(8))
    for prompt, future in zip(prompts, rankings, strict=False):
        assert future.result().scores == pytest.approx(
            rank(ours, [prompt], [["w1", "w2 w3"]])[0], abs=1e-4
        )
    assert 4 in pause.sizes


@pytest.mark.parametrize("features", [{}, {"patches": np.full((6, 16), np.nan, np.float16)}])
def test_a_bad_request_fails_alone(talkative, features):
    ours, _, prompts = talkative
    engine = Engine(ours, max_tokens=2, on_step=(pause := Pause()))
    engine.answer(prompts[0])
    pause.reached.wait(30)
    bad = Prompt(replace(prompts[0].dialog, features=features), 0)
    futures = [engine.answer(prompt) for prompt in (prompts[1], bad, prompts[2])]
    futures += [engine.rank(prompt, ["w1"]) for prompt in (bad, prompts[1])]
    pause.opened.set()
    assert [bool(future.exception(30)) for future in futures] == [False, True, False, True, False]
    assert [futures[n].result().turn for n in (0, 2)] == generate(
        ours, prompts[1:3], 1, Decoding(2)
    )
    assert engine.healthy()
    engine.close()


def test_a_full_queue_refuses_and_callers_who_leave_free_their_place(twins):
    ours, _, dialogs = twins
    prompt = Prompt(dialogs[0], 0)
    engine = Engine(ours, slots=1, max_tokens=5, max_waiting=2, on_step=(pause := Pause()))
    futures = [engine.answer(prompt)]
    pause.reached.wait(30)
    futures += [engine.answer(prompt), engine.answer(prompt)]
    with pytest.raises(Overloaded):
        engine.answer(prompt)
    assert (engine.running, engine.waiting) == (1, 2)
    assert all(future.cancel() for future in futures)
    assert engine.waiting == 0
    last = engine.answer(prompt)
    pause.opened.set()
    engine.close()
    assert (last.result().tokens, last.result().cut_short, engine.running) == (5, True, 0)
    assert len(pause.sizes) == 1 + 5


def test_a_stalled_loop_is_unhealthy(twins, monkeypatch):
    monkeypatch.setattr(engine_module, "STALL_S", 0)
    engine = Engine(twins[0], max_tokens=1, on_step=(pause := Pause()))
    assert engine.healthy()
    engine.answer(Prompt(twins[2][0], 0))
    pause.reached.wait(30)
    assert not engine.healthy()
    pause.opened.set()
    engine.close()


def test_every_way_of_decoding_shares_a_batch_and_streams_its_answer(talkative):
    ours, _, prompts = talkative
    ways = [Decoding(8), Decoding(6, beams=3), Decoding(7, temperature=1.0, top_p=0.9, seed=4)] * 4
    engine = Engine(ours, slots=5, on_step=(pause := Pause()))
    pieces = [[] for _ in ways]
    futures = [
        engine.answer(p, w, told.append) for p, w, told in zip(prompts, ways, pieces, strict=False)
    ]
    pause.opened.set()
    engine.close()
    for prompt, way, told, future in zip(prompts, ways, pieces, futures, strict=False):
        answer = future.result()
        assert [answer.turn] == generate(ours, [prompt], decoding=way)
        assert "".join(told) == answer.turn.answer
        assert answer.prompt_tokens == ours.tokenize([prompt])[0].length
        assert 0 <= answer.queue_s <= answer.first_token_s
    assert max(map(len, pieces)) > 2 and max(pause.sizes) > 2


@pytest.mark.parametrize("method", ["tokenize", "allowed_tokens", "detokenize"])
def test_a_fault_while_generating_fails_one_answer(talkative, monkeypatch, method):
    ours, _, prompts = talkative
    works = getattr(ours, method)

    def faulty(given, *rest):
        batch = given if method == "tokenize" else [given]
        return 1 / 0 if any(each is prompts[1] for each in batch) else works(given, *rest)

    monkeypatch.setattr(ours, method, faulty)
    engine = Engine(ours, max_tokens=3)
    futures = [engine.answer(prompt) for prompt in prompts[:3]]
    assert [bool(future.exception(30)) for future in futures] == [False, True, False]
    assert engine.healthy()
    engine.close()


def test_a_requests_dialog_and_options_are_tokenized_once(twins, monkeypatch):
    ours, _, (dialog, *_) = twins
    dialog = replace(dialog, caption="w1 w2", turns=(Turn("w3", "w4"), Turn("w5 w6")))
    said, seen, encode = ["w1 w2", "w3", "w4", "w5 w6"], [], ours.vocabulary.encode

    def noting(texts):
        seen.extend(filter(None, texts := list(texts)))
        return encode(texts)

    monkeypatch.setattr(ours.vocabulary, "encode", noting)
    engine = Engine(ours, max_tokens=3)
    engine.answer(Prompt(dialog, 1), on_text=len).result(30)
    assert sorted(seen) == said
    seen.clear()
    engine.rank(Prompt(dialog, 1), ["w7", "w8"]).result(30)
    assert sorted(seen) == [*said, "w7", "w8"]
    engine.close()


def test_more_than_the_engine_has_is_refused(talkative):
    ours, _, prompts = talkative
    engine = Engine(ours, slots=2, max_tokens=4)
    for decoding, message in ((Decoding(beams=3), "at most 2"), (Decoding(5), "at most 4")):
        with pytest.raises(SeesayError, match=message):
            engine.answer(prompts[0], decoding).result(30)
    engine.close()


def test_a_model_that_only_ranks_also_explains_and_says_why_it_does_not_generate():
    corpus = ToyCorpus(options=True)
    model, prompt = tiny_raanet(corpus, decoder="discriminative"), Prompt(corpus.dialogs[1], 1)
    engine = Engine(model)
    with pytest.raises(SeesayError):
        engine.answer(prompt).result(30)
    assert [engine.rank(prompt, ["red", "two"]).result(30).scores] == rank(
        model, [prompt], [["red", "two"]]
    )
    assert engine.explain(prompt).result(30) == model.explain(prompt)
    engine.close()
