"""No request holds the engine: a step's work is bounded in tokens, and counted here in them."""

import threading
import time
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest

from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.engine import STEP_TOKENS, Engine, tokens_for_a_step
from seesay.inference.generation import Decoding
from seesay.inference.precision import for_inference
from seesay.inference.ranking import rank
from seesay.inference.request import Request
from seesay.inference.scheduler import Scheduler
from tests.toy_corpus import ToyCorpus, tiny_raanet

CORPUS = ToyCorpus()
OPTIONS = [f"{'red ' * (490 + n)}blue" for n in range(12)]


def prompt(question):
    return Prompt(replace(CORPUS.dialogs[0], turns=(Turn(question),)), 0)


@pytest.fixture
def watched(monkeypatch):
    """An engine, the tokens that each call of its model read, and what those calls wait for."""
    model, calls, go = tiny_raanet(CORPUS), [], threading.Event()
    prefill, score = model.prefill, model.score

    def note(lengths):
        calls.append(sum(lengths))
        assert go.wait(30)

    monkeypatch.setattr(model, "prefill", lambda p: note(q.length for q in p) or prefill(p))
    monkeypatch.setattr(model, "score", lambda e, o: note(map(len, chain(*o))) or score(e, o))
    engine = Engine(model, step_tokens=STEP_TOKENS)
    yield engine, calls, go
    go.set()
    engine.close()


def test_short_requests_pass_a_long_ranking_whose_scores_stay_the_same(watched):
    engine, calls, go = watched
    long, progress = engine.rank(prompt("what ?"), OPTIONS), []
    short = engine.answer(prompt("what ?"), Decoding(1)), engine.rank(prompt("what ?"), ["red"])
    for future in short:
        future.add_done_callback(lambda _: progress.append(sum(calls)))
    go.set()
    expected = rank(tiny_raanet(CORPUS), [prompt("what ?")], [OPTIONS])[0]
    assert long.result().scores == pytest.approx(expected)
    assert len(progress) == 2 and max(progress) <= STEP_TOKENS / 2 >= max(calls)


def test_long_prompts_are_admitted_a_steps_worth_at_a_time(watched):
    engine, calls, go = watched
    futures = [engine.answer(prompt("red " * 900), Decoding(1)) for _ in range(9)]
    go.set()
    assert [future.result().prompt_tokens for future in futures] == [900] * 9
    assert max(calls) == 1800


def test_a_long_ranking_stops_when_its_caller_leaves_during_the_prefill(watched):
    engine, calls, go = watched
    long = engine.rank(prompt("what ?"), OPTIONS)
    while not (calls or long.done()):
        time.sleep(0.01)
    long.cancel()
    go.set()
    engine.close()
    assert calls == [2]


@pytest.mark.parametrize("chunks", [0, 1, 3])
def test_a_cancelled_ranking_runs_no_further_chunk_and_the_next_one_all_of_its_own(chunks):
    model, scored = tiny_raanet(CORPUS), []
    scheduler, score = Scheduler(model, 1, 1, STEP_TOKENS), model.score
    model.score = lambda prefilled, options: scored.extend(*options) or score(prefilled, options)
    cancelled, other = (Request.of(model, prompt("what ?"), OPTIONS) for _ in range(2))
    scheduler.add(cancelled)
    for _ in range(1 + chunks):  # the first step is the prefill
        scheduler.step()
    assert len(scored) == 2 * chunks and cancelled.future.cancel()
    (completion,) = scheduler.run([other])
    assert len(scored) - 2 * chunks == len(completion.scores) == len(OPTIONS)
    assert scheduler.idle


def test_a_smaller_model_gets_through_more_tokens_in_a_step():
    models = [SimpleNamespace(parameter_count=n) for n in (400_000_000, 15_000_000, 1000)]
    assert list(map(tokens_for_a_step, models)) == [2048, 10_240, 65_536]
    packed = for_inference(tiny_raanet(CORPUS, width=32), "int8")
    assert packed.parameter_count == tiny_raanet(CORPUS, width=32).parameter_count


def test_what_no_step_could_take_is_refused_with_the_limit(watched):
    engine, _, go = watched
    go.set()
    captioned = prompt("red " * 1100)
    captioned = Prompt(replace(captioned.dialog, caption="red " * 1100), 0)
    with pytest.raises(SeesayError, match="has 2,200 tokens, and the limit is 2,048"):
        engine.answer(captioned).result()
    with pytest.raises(SeesayError, match="an option has 1,025 tokens, and the limit is 1,024"):
        engine.rank(prompt("?"), ["red " * 1025]).result()
    assert engine.rank(prompt("?"), ["red"]).result().scores
