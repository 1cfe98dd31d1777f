"""`evaluate` on COMET, with scripted models whose figures can be worked out."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

from benchmarks.models import TINY_BLOCKS
from seesay.dialog import Album, Call, Dialog, Memory, Result, Turn
from seesay.errors import SeesayError
from seesay.evaluation import BertScore, Decoding, evaluate
from seesay.models.crossmod import CrossMod
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay.tasks.comet.published import Comet
from tests.evaluation.scripted import Scripted, by_length, erring, generated_albums

QUICK = {"bert_score": None, "candidates": 0}

ALBUM = Album("a", (Memory(11, "x", participants=("Amy",)), Memory(12, "y", participants=("Jo",))))
AMY, JO = (Call("SEARCH", {"participant": (name,)}) for name in ("Amy", "Jo"))
SHARE = Call("SHARE", memories=(11,))
TURNS = (
    Turn("Amy?", "It is 11.", kind="search", call=AMY, result=Result("SEARCH_FOUND", (11,))),
    Turn("Share.", "Which one?", kind="none"),
    Turn("That.", "It is shared.", kind="group_day", call=SHARE, result=Result("SHARED", (11,))),
    Turn("Too.", "It is done.", kind="group_trip", call=SHARE, result=Result("SHARED", (11,))),
)
DIALOG = Dialog("5", TURNS, album=ALBUM)
GUESSES = {0: JO, 2: replace(SHARE, memories=(11, 12)), 3: None}


def in_two_steps(prompt):
    if not prompt.after_call:
        return [Turn("?", call=GUESSES[prompt.round])]
    result = prompt.turn.result
    return [Turn("?", f"It is {result.memories[-1]}." if result else "Sorry?")]


def both_at_once(prompt):
    return [Turn("?", "Here.", call=GUESSES[prompt.round])]


def replies_in(path):
    (dialog,) = json.loads(path.read_bytes())
    return {entry["turn_id"]: entry["response"] for entry in dialog["predictions"]}


TOLD, FOUND = ["It is 11."] * 3, ["It is 12.", "It is 12.", "Sorry?"]


@pytest.mark.parametrize(
    ("trained", "asked", "replies"),
    [
        ("joint", None, ["Here."] * 3),
        ("official", None, TOLD),
        ("end-to-end", None, FOUND),
        ("official", "end-to-end", FOUND),
        ("end-to-end", "official", TOLD),
    ],
)
def test_a_worked_example_in_each_protocol(trained, asked, replies, shards, tmp_path):
    model = Scripted(both_at_once if trained == "joint" else in_two_steps, protocol=trained)
    url, file = shards(model, [DIALOG], "comet"), tmp_path / "replies.json"
    metrics = evaluate(model, url, protocol=asked, responses=file, bert_score=None)

    expected = {"act_rec": 2 / 3, "act_prec": 1, "slot_f1": 0, "joint_accuracy": 0}
    expected |= {"object_rec": 0.5, "object_prec": 0.5, "group_object_f1": 0.5}
    assert {name: metrics[name] for name in expected} == approx(expected)
    assert metrics["act_rec_by_kind"] == {"group_day": 1, "group_trip": 0, "search": 1}
    assert metrics["object_f1_by_kind"] == approx({"group_day": 2 / 3, "group_trip": 0})
    assert metrics["slot_f1_by_kind"] == {"search": 0}
    assert replies_in(file) == dict(zip((0, 2, 3), replies, strict=True))

    ranked_after = [(prompt.after_call, prompt.turn.call) for prompt in model.asked[-3:]]
    calls = [AMY, SHARE, SHARE] if replies is TOLD else GUESSES.values()
    assert ranked_after == [(True, call) for call in calls]


def test_the_call_file_is_laid_out_as_the_official_scorer_needs(shards, tmp_path):
    model, file = Scripted(both_at_once, protocol="joint"), tmp_path / "calls.json"
    evaluate(model, shards(model, [DIALOG], "comet"), dst=file, **QUICK)
    blank = {"slots": {}, "request_slots": [], "memories": []}
    search = blank | {"act": "API_CALL_TYPE.SEARCH", "slots": {"participant": ["Jo"]}}
    share = blank | {"act": "API_CALL_TYPE.SHARE", "memories": ["11", "12"]}
    turns = [
        {"turn_idx": 0, "transcript_annotated": [search]},
        {"turn_idx": 1},
        {"turn_idx": 2, "transcript_annotated": [share]},
        {"turn_idx": 3, "transcript_annotated": []},
    ]
    expected = {"dialogue_data": [{"dialogue_idx": 5, "dialogue": turns}]}
    assert json.loads(file.read_bytes()) == expected


@pytest.mark.parametrize("source", ["generated", "published"])
def test_the_files_score_to_the_same_figures(source, request, seesay, shards, tmp_path):
    model = Scripted(erring, by_length, "joint")
    if source == "generated":
        dialogs, content = generated_albums(5)
        truth, url = tmp_path / "dialogs.json", shards(model, dialogs, "comet-generated")
        truth.write_bytes(content)
    else:
        truth = request.getfixturevalue("shared_data") / "golden/comet/dialogs.json"
        (url,) = prepare(Comet(dialogs=str(truth), text_only=True), tmp_path / "data")
    files = {name: tmp_path / "new" / f"{name}.json" for name in ("dst", "responses")}
    metrics = evaluate(model, url, bert_score=None, candidates=10, **files)

    options = [f"--{name}={path}" for name, path in files.items()]
    scored, notes = seesay("score", "comet", f"--dialogs={truth}", *options)
    assert (scored, notes) == ({name: metrics[name] for name in scored}, "")
    assert ("group_object_f1" in scored) == (source == "generated")
    for name in ("act_rec", "slot_f1", "object_f1", "joint_accuracy", "bleu", "retrieval_mrr"):
        low, high = metrics["intervals"][name]
        assert 0 < low < metrics[name] < high < 1


@pytest.mark.parametrize("protocol", ["joint", "official", "end-to-end"])
def test_cross_modulation_gives_the_same_in_any_batch_size(protocol, tiny_t5, shards, tmp_path):
    random = np.random.default_rng(0)
    dialogs = [
        replace(d, features={"cls": random.normal(size=(len(d.album.memories), 1))})
        for d in generated_albums(2)[0][2:4]
    ]
    url = shards(Scripted(sees=True), dialogs, "comet")
    torch.manual_seed(0)
    config = replace(TINY_BLOCKS, t5=tiny_t5, feature="cls", protocol=protocol, groups=1)
    model = CrossMod.create(config, ShardSet(url))

    def run(**settings):
        file, short = tmp_path / "replies.json", Decoding(max_tokens=3)
        settings |= {"candidates": 5, "bert_score": None, "decoding": short, "responses": file}
        return evaluate(model, url, **settings), file.read_bytes()

    metrics, replies = run()
    assert 1 < metrics["retrieval_mean_rank"] < 5
    assert run(batch_size=2) == (metrics, replies)


def candidates_of(url, **settings):
    """By dialog and round, what a model is given to rank."""
    found = {}

    def note(prompt, option):
        found.setdefault((prompt.dialog.id, prompt.round), []).append(option)
        return 0

    metrics = evaluate(Scripted(scorer=note), url, candidates=20, **settings)
    return found, metrics


def test_candidates_follow_from_the_seed_and_a_constant_scorer_is_last(shards, monkeypatch):
    dialogs, _ = generated_albums(4)
    url = shards(Scripted(), dialogs, "comet")
    found, metrics = candidates_of(url)
    del metrics["intervals"]
    last = {"retrieval_accuracy": 0, "retrieval_mrr": 1 / 20, "retrieval_mean_rank": 20}
    assert metrics == approx(last)

    replies = {(d.id, n): turn.answer for d in dialogs for n, turn in enumerate(d.turns)}
    assert found.keys() == replies.keys()
    for place, options in found.items():
        assert len(set(options)) == len(options) == 20
        assert replies[place] in options and set(options) <= set(replies.values())
    assert len({frozenset(options) for options in found.values()}) == len(found)

    monkeypatch.setattr("seesay.evaluation.plan.PIECE_TURNS", 7)
    assert candidates_of(shards(Scripted(), dialogs[::-1], "comet"), batch_size=2)[0] == found
    assert candidates_of(url, seed=1)[0] != found


def test_retrieval_among_fewer_replies_than_asked_for_says_so(shards, capsys):
    model = Scripted(scorer=lambda prompt, option: -len(option))
    metrics = evaluate(model, shards(model, [DIALOG], "comet"))
    figures = [metrics[f"retrieval_{name}"] for name in ("accuracy", "mrr", "mean_rank")]
    assert figures == approx([1 / 3, (1 + 1 / 2 + 1 / 3) / 3, 2])
    assert "only 3 different replies" in capsys.readouterr().err


def test_a_model_that_makes_no_calls_gets_them_wrong(shards):
    model = Scripted(lambda prompt: [Turn("?", prompt.turn.answer)])
    metrics = evaluate(model, shards(model, [DIALOG], "comet"), **QUICK)
    assert (metrics["act_rec"], metrics["sacrebleu"]) == approx((0, 100))


def test_albums_of_other_sizes_lend_a_row_to_each_memory(shards):
    def about(number, rows):
        album = Album(str(number), tuple(Memory(row, f"{row}.jpg") for row in rows))
        features = {"cls": np.array(rows)[:, None]}
        return Dialog(str(number), TURNS[:1], features=features, album=album)

    model = Scripted(both_at_once, protocol="joint", sees=True)
    dialogs = [about(0, [1, 2]), about(1, [3, 4, 5, 6, 7])]
    evaluate(model, shards(model, dialogs, "comet"), swap_images=True, **QUICK)
    shown = [prompt.dialog.features["cls"].ravel().tolist() for prompt in model.asked]
    assert shown == [[3, 4], [1, 2, 1, 2, 1]]
    assert [prompt.dialog.album for prompt in model.asked] == [d.album for d in dialogs]
    with pytest.raises(SeesayError, match="only one picture or album"):
        evaluate(model, shards(model, dialogs[:1], "comet"), swap_images=True, **QUICK)


def test_a_missing_bert_score_model_costs_no_other_figure(shards, tmp_path, capsys):
    model = Scripted(both_at_once, protocol="joint")
    url, absent = shards(model, [DIALOG], "comet"), BertScore(str(tmp_path / "roberta-large"))
    assert evaluate(model, url, candidates=0, bert_score=absent) == evaluate(model, url, **QUICK)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"left out BERTScore: cannot run {absent.model}" in line


@pytest.mark.parametrize(
    ("trained", "settings", "message"),
    [
        ("joint", {"protocol": "official"}, "trained for the joint protocol"),
        ("official", {"protocol": "joint"}, "cannot follow joint"),
        ("official", {"protocol": "end-to-end"}, "has no albums"),
        ("end-to-end", {}, "or give --protocol official"),
        ("joint", {"dst": "a.json", "responses": "./a.json"}, "name the same file"),
        ("joint", {"dst": "."}, "is a folder"),
        ("joint", {"submission": "a.json"}, "they have --dst and --responses"),
        (None, {"dst": "a.json"}, "only ranks options, so it has no --dst file"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(trained, settings, message, shards):
    model = Scripted(trained and both_at_once, protocol=trained)
    with pytest.raises(SeesayError, match=message):
        evaluate(model, shards(model, [replace(DIALOG, album=None)], "comet"), **settings)
    assert model.asked == []
