"""No request holds the engine: a step's work is bounded in tokens, and counted here in them."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.engine import Engine
from seesay.inference.generation import Decoding
from seesay.inference.precision import for_inference
from seesay.inference.ranking import rank
from seesay.inference.request import STEP_TOKENS, tokens_for_a_step
from tests.serving.live import eventually
from tests.toy_corpus import ToyCorpus, tiny_raanet

CORPUS = ToyCorpus()
OPTIONS = [f"{'red ' * (500 + n)}blue" for n in range(12)]


def prompt(question):
    return Prompt(replace(CORPUS.dialogs[0], turns=(Turn(question),)), 0)


@pytest.fixture
def watched(monkeypatch):
    """An engine, the words that each call of its model read, and a gate before those calls."""
    model, calls, gate = tiny_raanet(CORPUS), [], threading.Event()
    encode, score = model.encode, model.score

    def note(texts):
        gate.wait()
        calls.append(sum(len(text.split()) for text in texts))

    monkeypatch.setattr(model, "encode", lambda p: note(q.turn.question for q in p) or encode(p))
    monkeypatch.setattr(model, "score", lambda e, o: note(t for r in o for t in r) or score(e, o))
    engine = Engine(model, step_tokens=STEP_TOKENS)
    yield engine, calls, gate
    gate.set()
    engine.close()


def test_short_requests_pass_a_long_ranking_whose_scores_stay_the_same(watched):
    engine, calls, gate = watched
    long, progress = engine.rank(prompt("what ?"), OPTIONS), []
    short = engine.answer(prompt("what ?"), Decoding(1)), engine.rank(prompt("what ?"), ["red"])
    for future in short:
        future.add_done_callback(lambda _: progress.append(sum(calls)))
    gate.set()
    expected = rank(tiny_raanet(CORPUS), [prompt("what ?")], [OPTIONS])[0]
    assert long.result().scores == pytest.approx(expected)
    assert len(progress) == 2 and max(progress) <= STEP_TOKENS / 2 >= max(calls)


def test_long_prompts_are_admitted_a_steps_worth_at_a_time(watched):
    engine, calls, gate = watched
    futures = [engine.answer(prompt("red " * 900), Decoding(1)) for _ in range(9)]
    gate.set()
    assert [future.result().prompt_tokens for future in futures] == [900] * 9
    assert max(calls) == 1800


def test_a_long_ranking_stops_when_its_caller_leaves(watched):
    engine, calls, gate = watched
    long = engine.rank(prompt("what ?"), OPTIONS)
    eventually(lambda: engine.running)
    long.cancel()
    gate.set()
    engine.close()
    assert sum(calls) <= 2


def test_a_smaller_model_gets_through_more_tokens_in_a_step():
    models = [SimpleNamespace(parameter_count=n) for n in (400_000_000, 15_000_000, 1000)]
    assert list(map(tokens_for_a_step, models)) == [2048, 10_240, 65_536]
    packed = for_inference(tiny_raanet(CORPUS, width=32), "int8")
    assert packed.parameter_count == tiny_raanet(CORPUS, width=32).parameter_count


def test_what_no_step_could_take_is_refused_with_the_limit(watched):
    engine, _, gate = watched
    gate.set()
    captioned = prompt("red " * 1100)
    captioned = Prompt(replace(captioned.dialog, caption="red " * 1100), 0)
    with pytest.raises(SeesayError, match="has 2,200 tokens, and the limit is 2,048"):
        engine.answer(captioned).result()
    with pytest.raises(SeesayError, match="an option has 1,025 tokens, and the limit is 1,024"):
        engine.rank(prompt("?"), ["red " * 1025]).result()
    assert engine.rank(prompt("?"), ["red"]).result().scores
