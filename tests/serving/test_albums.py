"""Dialogs about a memory graph, from Python and over HTTP."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import seesay
from seesay.dialog import Prompt
from seesay.errors import SeesayError
from seesay.inference.ranking import rank
from seesay.shards import ShardSet
from seesay.tasks.comet.album import run_call
from seesay.tasks.comet.generated import draw
from seesay_serving.limits import MAX_MEMORIES
from tests.serving.live import encoded, events, live

OPTIONS = ["Here they are.", "I found nothing."]
KEPT = "answer", "call", "memories"  # of a reply, for the history


@pytest.fixture(scope="module")
def given(albums, tmp_path_factory):
    """A prepared dialog, and the files that a user would have of its album."""
    dialogs = ShardSet(albums).read(range(10))
    dialog = next(d for d in dialogs if all(turn.call for turn in d.turns[:3]) and d.turns[0].shown)
    turns = []  # where the data's simulator drew at random, a served album takes the first
    for turn in dialog.turns[:3]:
        result = run_call(dialog.album, turn.call, turns)
        turns.append(replace(turn, result=result, shown=result.memories))
    dialog = replace(dialog, turns=tuple(turns))
    folder = tmp_path_factory.mktemp("photos")
    for name in set(dialog.images):
        draw(name).save(folder / f"COCO_train2014_{name:0>12}.png")
    album = seesay.load_album(albums / "graphs.json", folder, graph_id=dialog.album.id)
    graph = json.loads((albums / "graphs.json").read_text())[0]
    photos = zip(album.album.memories, album.pictures, strict=True)
    body = {"graph": graph, "photos": {str(memory.id): encoded(photo) for memory, photo in photos}}
    return SimpleNamespace(dialog=dialog, folder=folder, album=album, graph=graph, body=body)


@pytest.fixture(params=["end-to-end", "joint"])
def tutored(request, crossmod, albums, given, monkeypatch):
    """An untrained model that is allowed only the tokens of the true calls and replies."""
    assistant = crossmod(albums, protocol=request.param)
    model = assistant.model

    def allowed(prompt, tokens):
        (true,) = model.tokenize([prompt._replace(dialog=given.dialog)])
        return [[*true.target(), model.end_token][len(tokens)]]

    monkeypatch.setattr(model, "allowed_tokens", allowed)
    return assistant


def test_an_albums_features_are_those_of_its_shards(crossmod, albums, given):
    prompt = crossmod(albums, protocol="joint").prompt(given.album, "what is it?")
    assert prompt.dialog.album == given.dialog.album
    found, prepared = prompt.dialog.features["grid"], given.dialog.features["grid"]
    np.testing.assert_allclose(found, prepared, atol=2e-3)


def test_a_conversation_gives_calls_and_memories(tutored, given):
    turns, history = [], []
    with live(tutored) as served:
        for n, true in enumerate(given.dialog.turns):
            turn = tutored.reply(given.album, true.question, turns)
            assert (turn.call, turn.shown) == (true.call, true.result.memories)
            body = given.body | {"question": true.question, "history": history}
            reply = served.client.post("/v1/answer", json=body).json()
            assert reply["answer"] == turn.answer != ""
            assert (reply["call"]["type"], reply["memories"]) == (true.call.type, list(turn.shown))

            before = replace(given.dialog, turns=(*turns, turn))
            (expected,) = rank(tutored.model, [Prompt(before, n, after_call=True)], [OPTIONS])
            scores = served.client.post("/v1/rank", json=body | {"options": OPTIONS}).json()[
                "scores"
            ]
            assert scores == pytest.approx(expected, abs=1e-2)
            assert tutored.rank(given.album, true.question, OPTIONS, turns) == pytest.approx(scores)
            turns.append(turn)
            history.append({"question": true.question} | {k: reply[k] for k in KEPT})


def test_streams_attention_and_chat_work_for_albums(tutored, given):
    first, second = given.dialog.turns[:2]
    about = {"graph": given.graph, "features": {"grid": given.dialog.features["grid"].tolist()}}
    with live(tutored) as served:
        body = about | {"question": first.question, "stream": True, "attention": True}
        *pieces, whole = events(served.client.post("/v1/answer", json=body))
        assert "".join(piece["delta"] for piece in pieces) == whole["answer"]
        weights = next(iter(whole["attention"]["memories"].values()))
        assert set(weights) == set(given.body["photos"])

        messages = []
        for true in (first, second):
            messages.append({"role": "user", "content": true.question})
            reply = served.client.post("/v1/chat/completions", json=about | {"messages": messages})
            messages.append(reply.json()["choices"][0]["message"])
            assert messages[-1]["memories"] == list(true.result.memories)
        assert messages[1]["call"] == whole["call"]
    assert tutored.explain(given.album, first.question).width > 100


def test_what_does_not_fit_an_album_is_named(crossmod, albums, given, client, bodies):
    asked, first = given.body | {"question": "what is it?"}, given.graph["memories"][0]
    name = str(first["memory_id"])

    def graph(memories):
        return {"graph": {"memory_graph_id": 1, "memories": memories}, "photos": None}

    crowd = [{"name": "A"}] * 16_000
    past = {"question": "q", "answer": "a"}
    with live(crossmod(albums, protocol="joint")) as served:
        for change, status, detail in [
            ({"photos": None}, 400, "give each memory's photo, or the features grid [20, 128]"),
            ({"photos": {name: ""}}, 400, "photos lacks 19 memories"),
            ({"photos": asked["photos"] | {name: "AAAA"}}, 400, f"memory {name}: the image is not"),
            ({"photos": None, "graph": None} | bodies[0], 400, "give a memory graph"),
            ({"features": {"grid": []}}, 400, "not both"),
            ({"history": [past | {"memories": [5]}]}, 400, "names memory 5"),
            ({"history": [past | {"call": {"type": "DELETE"}}]}, 422, "history.0.call.type"),
            (
                {"history": [past | {"call": {"type": "SHARE", "memories": [1] * 2000}}]},
                422,
                "4000",
            ),
            (graph([]), 422, "has no memories"),
            (graph([first | {"time": "noon"}]), 422, "noon"),
            (graph([first | {"narrations": "\ud800"}]), 422, "graph"),
            (graph([{"memory_id": n} for n in range(MAX_MEMORIES + 1)]), 422, "memories, and may"),
            (graph([first | {"participant": crowd}]), 422, "at most 16000"),
            (graph([first | {"narrations": "x" * 200_001}]), 422, "at most 200000"),
        ]:
            headers = {"Content-Type": "application/json"}
            reply = served.client.post(
                "/v1/answer", content=json.dumps(asked | change), headers=headers
            )
            assert reply.status_code == status and detail in reply.json()["detail"], detail
    assert "takes no memory graph" in client.post("/v1/answer", json=asked).json()["detail"]


def test_load_album_names_what_it_misses(albums, given, tmp_path):
    (one := tmp_path / "one.json").write_text("\ufeff" + json.dumps(given.graph))
    assert seesay.load_album(one, [given.folder]) == given.album
    for arguments, keywords, message in [
        ((albums / "graphs.json",), {}, "holds 2 memory graphs: choose one with graph_id"),
        ((albums / "graphs.json",), {"graph_id": 7}, "holds 0 memory graphs with the id 7"),
        ((albums / "dialogs.json",), {}, "dialogs.json: .*memory_graph_id"),
        ((one, tmp_path), {}, r"the photo of memory \d+ is not at .*COCO_train2014_"),
    ]:
        with pytest.raises(SeesayError, match=message):
            seesay.load_album(*arguments, **keywords)
