"""Models that take no picture, write no answer, or have a short memory."""

import pytest

import seesay
from seesay.dialog import Prompt
from seesay.errors import SeesayError
from seesay.inference.ranking import rank
from seesay.models.folder import save_model
from tests.serving.live import live
from tests.toy_corpus import ToyCorpus, tiny_raanet

OPTIONS = ["red", "two", "left of it"]


def test_a_model_trained_on_imported_features_takes_those(tmp_path, pictures, bodies):
    corpus = ToyCorpus()
    save_model(model := tiny_raanet(corpus), tmp_path / "model")
    assistant, dialog = seesay.load(tmp_path / "model", precision="fp32"), corpus.dialogs[0]
    question, (expected,) = dialog.turns[0].question, rank(model, [Prompt(dialog, 0)], [OPTIONS])
    assert assistant.rank(dialog.features, question, OPTIONS) == pytest.approx(expected, abs=1e-4)
    why = r"imported .* cannot make from an image.*patches \[1 to 1024, 6\]"
    with pytest.raises(SeesayError, match=why) as raised:
        assistant.answer(pictures[0], question)

    features = {name: rows.tolist() for name, rows in dialog.features.items()}
    with live(assistant) as served:
        body = {"question": question, "features": features}
        reply = served.client.post("/v1/rank", json=body | {"options": OPTIONS}).json()
        assert reply["scores"] == pytest.approx(expected, abs=1e-4)
        reply = served.client.post("/v1/answer", json=body | {"attention": True}).json()
        assert {len(look["boxes"]) for look in reply["attention"]["looks"]} == {0, 4}
        reply = served.client.post("/v1/answer", json=bodies[0])
        assert (reply.status_code, reply.json()["detail"]) == (400, str(raised.value))
        body["features"]["patches"] = [[0] * 6] * 1025
        assert "[1025, 6]" in served.client.post("/v1/answer", json=body).json()["detail"]


def test_a_text_only_model_needs_no_picture(crossmod, mnist, bodies):
    assistant = crossmod(mnist, reads="text")
    asked = {"question": bodies[0]["question"], "max_tokens": 4, "attention": True}
    expected = assistant.answer(None, asked["question"], max_tokens=4)
    with live(assistant) as served:
        for body in (asked, asked | bodies[0]):
            assert served.client.post("/v1/answer", json=body).json()["answer"] == expected != ""


def test_a_model_that_can_only_rank_says_so(mnist, tmp_path, pictures, bodies):
    corpus = ToyCorpus(options=True)
    save_model(tiny_raanet(corpus, decoder="discriminative", reads="text"), tmp_path / "model")
    assistant = seesay.load(tmp_path / "model", precision="fp32")
    with pytest.raises(SeesayError) as raised:
        assistant.answer(None, "what is it?")
    with live(assistant) as served:
        assert served.client.get("/readyz").status_code == 200
        reply = served.client.post("/v1/rank", json={"question": "what?", "options": OPTIONS})
        assert reply.json()["scores"] == pytest.approx(assistant.rank(None, "what?", OPTIONS))
        reply = served.client.post("/v1/answer", json={"question": "what?", "stream": True})
        assert (reply.status_code, reply.json()["detail"]) == (400, str(raised.value))


def test_a_long_history_loses_its_oldest_turns_and_the_reply_says_so(crossmod, mnist, bodies):
    history = [{"question": f"what is number {n}?", "answer": "red"} for n in range(12)]
    with live(crossmod(mnist, max_history_tokens=40)) as served:

        def ranked(turns):
            body = bodies[0] | {"history": turns, "options": OPTIONS}
            return served.client.post("/v1/rank", json=body).json()

        whole = ranked(history)
        assert 0 < (dropped := whole["dropped_turns"]) < 12
        assert ranked(history[dropped:]) == whole | {"dropped_turns": 0}
        assert ranked(history[dropped + 1 :])["scores"] != whole["scores"]
        reply = served.client.post("/v1/answer", json=bodies[0] | {"history": history})
        assert reply.json()["dropped_turns"] == dropped
