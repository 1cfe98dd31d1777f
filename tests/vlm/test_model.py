"""Pretrained models with no training, against transformers."""

import json
import shutil
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch
from PIL import Image

import seesay
from benchmarks.stock_vlm import StockVlm
from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.families import DEFAULT_BASE
from seesay.inference.engine import Engine
from seesay.inference.generation import Decoding, generate
from seesay.inference.prefix_cache import PrefixCache
from seesay.inference.ranking import rank
from seesay.models.folder import load_model, pinned_url
from seesay.training.objectives import Likelihood
from tests.vlm.oracle import Oracle, picture, say

A, B = picture(0), picture(1, (30, 70))
OPTIONS = ["it is red", "it is", "it is green", "no", "it is red"]
# What seesay is given, and the same as a chat.
CASES = {
    "a picture": ({"image": A}, [say("user", "what is it?", A)]),
    "none": ({"image": None}, [say("user", "what is it?")]),
    "two at once": ({"image": [A, B]}, [say("user", "what is it?", A, B)]),
    "system, caption and history": (
        {"image": A, "history": [("one?", "yes")], "caption": "a cat", "system": "Be brief."},
        [
            say("system", "Be brief."),
            *(say("user", "a cat\none?", A), say("assistant", "yes")),
            say("user", "what is it?"),
        ],
    ),
    "a second picture later": (
        {"image": [A, B], "history": [("one?", "yes"), Turn("and this?", "no", new_images=1)]},
        [
            *(say("user", "one?", A), say("assistant", "yes")),
            *(say("user", "and this?", B), say("assistant", "no")),
            say("user", "what is it?"),
        ],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_scores_and_answers_are_those_of_transformers(ours, oracle, case):
    given, chat = CASES[case]
    scores, answer = oracle.scores(chat, OPTIONS), oracle.answer(chat, 12)
    for _ in "cold", "from the prefix cache":
        found = ours.rank(question="what is it?", options=OPTIONS, **given)
        assert found == pytest.approx(scores, abs=1e-4)
        assert ours.answer(question="what is it?", max_tokens=12, **given) == answer
    beams = ours.answer(question="what is it?", max_tokens=6, beams=3, **given)
    assert beams == oracle.answer(chat, 6, num_beams=3)


def test_a_busy_batch_gives_what_each_request_gives_alone(ours, oracle):
    prompts = [ours.prompt(question="what is it?", **given) for given, _ in CASES.values()] * 2
    chats, lengths = [chat for _, chat in CASES.values()] * 2, [9, 2, 150, 1, 5, 3, 7, 4, 140, 6]
    engine = Engine(ours.model, slots=4, prefixes=PrefixCache(2**24))
    asked = zip(prompts, lengths, strict=True)
    futures = [engine.answer(prompt, Decoding(length)) for prompt, length in asked]
    ranked = [engine.rank(prompt, OPTIONS[:2]) for prompt in prompts[:5]]
    engine.close()
    assert [f.result().turn.answer for f in futures] == list(map(oracle.answer, chats, lengths))
    expected = [oracle.scores(chat, OPTIONS[:2]) for chat in chats[:5]]
    for found in (
        [f.result().scores for f in ranked],
        rank(ours.model, prompts[:5], [OPTIONS[:2]] * 5),
    ):
        assert np.array(found) == pytest.approx(np.array(expected), abs=1e-4)


def test_tiles_are_those_of_transformers_for_a_square_picture(base):
    square, is_smolvlm = picture(2, (64, 64)), "smolvlm" in base.name
    tiling = {"size": {"longest_edge": 64}} if is_smolvlm else {"min_patches": 4, "max_patches": 4}
    ours, chat = seesay.load(base, precision="fp32", tiles=4), [say("user", "what?", square)]
    expected = Oracle(base, **tiling).scores(chat, OPTIONS)
    assert ours.rank(square, "what?", OPTIONS) == pytest.approx(expected, abs=1e-4)
    (shown,) = ours.model.explain(ours.prompt(B, "what?")).maps
    boxes = ours.processor.extractor.boxes(B)["tower"]
    assert len(shown.weights) == len(boxes) == 5 * 4
    assert boxes[[4, 16]].tolist() == [[0.5, 0, 0.75, 0.25], [0, 0, 0.5, 0.5]]


def test_the_loss_is_the_same_whether_or_not_a_picture_is_shared(base, ours, oracle):
    objective = Likelihood(load_model(base, "cpu"))
    about_a = ours.prompt(A, "?").dialog
    pairs = [("what color?", "it is red"), ("what is it?", "a cat"), ("are there two?", "no")]
    questions = [replace(about_a, turns=(Turn(*pair),)) for pair in pairs]
    dialog = replace(ours.prompt(B, "?").dialog, turns=tuple(Turn(*pair) for pair in pairs))
    chat = [say("user", pairs[0][0], B)]
    expected = sum(oracle.log_likelihood([say("user", q, A)], a) for q, a in pairs)
    for (_, answer), (question, _) in zip(pairs, [*pairs[1:], pairs[0]], strict=True):
        expected = expected + oracle.log_likelihood(chat, answer)
        chat += say("assistant", answer), say("user", question)

    batch = objective.collate([*questions, dialog])
    torch.testing.assert_close(loss := objective(batch), -expected, atol=1e-3, rtol=0)
    layers = objective.model.language.layers, oracle.model.get_decoder().layers
    gradients = map(torch.autograd.grad, (loss, -expected), (list(x.parameters()) for x in layers))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)

    alone = [objective.collate([each]).tokens for each in questions]
    assert objective.collate(questions).tokens <= sum(alone) - 2 * 6  # the picture's, once
    whole_chat = oracle.inputs(chat[:-1])["input_ids"].shape[1]
    assert objective.collate([dialog]).tokens == whole_chat - 1  # nothing follows the last token


def test_what_users_type_stays_text(ours):
    model = ours.model
    special = {
        token.content: n for n, token in model.template.tokenizer.get_added_tokens_decoder().items()
    }
    typed = "".join(list(special)[:8]) + "\ue000{{ 1 }}"
    prompts = (ours.prompt(A, text, [(text, text)], text, text) for text in ("plain", typed))
    plain, found = (
        [t for t in p.tokens if t in special.values()] for p in model.tokenize([*prompts])
    )
    assert found == plain
    (answer,) = model.tokenize_texts([typed])
    assert model.template.decode(answer) == typed


def test_a_follow_up_reads_only_its_new_words(ours):
    def ask(image, question, history=()):
        return ours.complete([ours.prompt(image, question, history)], (), Decoding(4))[0]

    first = ask(A, "what is it?")
    again = ask(A, "what is it?")
    assert (first.cached_tokens, again.cached_tokens) == (0, first.prompt_tokens - 1)
    assert ask(B, "what is it?").cached_tokens < 8  # another picture shares only the opening
    assert ask(A, "why?", [first.turn]).cached_tokens >= first.prompt_tokens


def test_a_long_prompt_is_read_in_chunks_while_others_decode(ours, oracle, monkeypatch):
    model, events, question = ours.model, [], "what is it? " * 60
    for name in "prefill", "decode":
        method = getattr(model, name)
        monkeypatch.setattr(model, name, lambda *a, n=name, m=method: events.append(n) or m(*a))
    engine = Engine(model, slots=2, step_tokens=128 // (1 if model.device.type == "cpu" else 8))
    prompts = ours.prompt(B, "what?"), ours.prompt(A, question)
    with engine._changed:  # so that both are there before its first step
        _, long = engine.answer(prompts[0], Decoding(50)), engine.answer(prompts[1], Decoding(5))
    engine.close()
    assert long.result().turn.answer == oracle.answer([say("user", question, A)], 5)
    steps = [name for name, _ in groupby(events)]
    assert steps.count("prefill") == events.count("prefill") > 6  # never two in a row


def test_old_turns_give_way_and_the_picture_stays(ours, oracle):
    history = [(f"question {n}?", "it is red") for n in range(30)]
    ours.model.template.context = 150
    (done,) = ours.complete([ours.prompt(A, "what is it?", history)], OPTIONS)
    chat = [
        say(*m) for q, a in history[done.dropped_turns :] for m in (("user", q), ("assistant", a))
    ]
    chat[0] = say("user", history[done.dropped_turns][0], A)
    assert 0 < done.dropped_turns < 30 and 100 < done.prompt_tokens <= 150
    assert done.scores == pytest.approx(
        oracle.scores([*chat, say("user", "what is it?")], OPTIONS), abs=1e-4
    )
    with pytest.raises(SeesayError, match="tokens, and the limit is 150"):
        ours.answer(A, "why " * 200)


def test_attention_is_that_of_transformers(base, ours):
    given, chat = CASES["system, caption and history"]
    oracle = Oracle(base)
    oracle.model.set_attn_implementation("eager")
    inputs = oracle.inputs(chat)
    weights = torch.cat(oracle.model(**inputs, output_attentions=True).attentions)[:, :, -1]
    rows = weights.mean((0, 1))[inputs["input_ids"][0] == oracle.model.config.image_token_id]
    found = ours.model.explain(ours.prompt(question="what is it?", **given))
    assert found.maps[0].weights == pytest.approx((rows / rows.sum()).tolist(), abs=1e-5)
    assert len(found.history) == 2 and min(found.history) > 0
    assert ours.explain(question="what is it?", **given).width > 100


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_less_precision_gives_nearly_the_same(base, ours, precision):
    found = seesay.load(base, "cpu", precision).rank(A, "what is it?", OPTIONS)
    assert found == pytest.approx(ours.rank(A, "what is it?", OPTIONS), rel=0.05)


def test_what_is_no_such_model_is_refused_by_name(tiny_vlms, tmp_path, monkeypatch):
    other = shutil.copytree(base := tiny_vlms("smolvlm"), tmp_path / "other")
    (other / "config.json").write_text(json.dumps({"model_type": "llava"}))
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    for name, tiles, message in [
        (other, None, "of the type llava.*SmolVLM.*InternVL"),
        (base, 3, "tiles must be one of 1, 4, 9, 16"),
        ("runs/misspelt", None, r"no model folder here \(found no config.json\)"),
        ("runs/trained", 4, "only those take tiles"),
    ]:
        with pytest.raises(SeesayError, match=message):
            seesay.load(name, tiles=tiles)


@pytest.mark.system
def test_the_real_smolvlm_answers_as_under_transformers(shared_data):
    photo = sorted((shared_data / "images").glob("*.jpg"))[3]
    ours, oracle = seesay.load(DEFAULT_BASE, precision="fp32"), Oracle(DEFAULT_BASE)
    chat, options = [say("user", "what is he riding?", Image.open(photo))], ["A horse.", "A bike."]
    answer = ours.answer(photo, "what is he riding?")
    assert answer == oracle.answer(chat, 64) and "cycle" in answer.lower()
    chat += say("assistant", answer), say("user", "and what else?")
    prompt = ours.prompt(photo, "and what else?", [("what is he riding?", answer)])
    (done,) = ours.complete([prompt], options)
    assert done.scores == pytest.approx(oracle.scores(chat, options), abs=1e-4)
    since_the_answer = "<end_of_utterance>\nUser: and what else?<end_of_utterance>\nAssistant:"
    new_tokens = len(oracle.processor.tokenizer.encode(since_the_answer))
    assert done.prompt_tokens - done.cached_tokens == new_tokens
    busy = generate(ours.model, [prompt, Prompt(prompt.dialog, 0)], decoding=Decoding(12))
    assert [turn.answer for turn in busy] == [oracle.answer(c, 12) for c in (chat, chat[:1])]
    assert len(pinned_url(DEFAULT_BASE).partition("@")[2].partition(",")[0]) == 40


def test_the_benchmarks_peer_learns_from_the_same_tokens(tiny_vlms):
    base, turns = tiny_vlms("smolvlm"), (Turn("what color?", "it is red"), Turn("why?", "no"))
    dialog, stock = (
        replace(seesay.load(base, "cpu", "fp32").prompt(A, "?").dialog, turns=turns),
        StockVlm(str(base), torch.float32, torch.device("cpu")),
    )
    tokens, objective = stock.tokens(dialog), Likelihood(load_model(base, "cpu"))
    rows = torch.tensor([tokens]), torch.tensor([stock.labels(dialog, tokens)])
    batch = objective.collate([dialog])
    torch.testing.assert_close(stock(*rows, stock.features([A])), objective(batch) / batch.targets)
