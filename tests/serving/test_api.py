"""seesay's own routes."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from seesay.shards import ShardSet
from tests.serving.live import encoded, events

JSON = {"Content-Type": "application/json"}
HISTORY = [("how many red digits are there?", "two"), ("what is the number?", "seven")]
PAST = [{"question": question, "answer": answer} for question, answer in HISTORY]


def test_replies_are_those_of_the_python_interface(client, assistant, pictures, bodies):
    options = ["red", "two", "blue", "two"]
    body = bodies[0] | {"caption": "digits", "history": PAST}
    given = (pictures[0], body["question"])
    reply = client.post("/v1/answer", json=body).json()
    assert reply["answer"] == assistant.answer(*given, HISTORY, "digits")
    assert set(reply) == {
        "answer",
        "tokens",
        "prompt_tokens",
        "cut_short",
        "dropped_turns",
        "unknown_words",
    }
    reply = client.post("/v1/rank", json=body | {"options": options}).json()
    assert reply["scores"] == pytest.approx(assistant.rank(*given, options, HISTORY, "digits"))
    assert reply["scores"] != pytest.approx(assistant.rank(*given, options))
    by_rank = [score for _, score in sorted(zip(reply["ranks"], reply["scores"], strict=True))]
    assert sorted(reply["ranks"]) == [1, 2, 3, 4] and by_rank == sorted(by_rank, reverse=True)


DECODINGS = [
    {},
    {"max_tokens": 3},
    {"beams": 3, "max_tokens": 8},
    {"temperature": 1.5, "top_p": 0.9, "seed": 1, "max_tokens": 12},
]


def test_concurrent_answers_equal_those_given_one_at_a_time(client, assistant, pictures, bodies):
    cases = [(n, PAST[: n % 3], decoding) for n in range(8) for decoding in DECODINGS]
    expected = [
        assistant.answer(pictures[n], bodies[n]["question"], HISTORY[: len(past)], **decoding)
        for n, past, decoding in cases
    ]
    assert len(set(expected)) > 8
    sent = [bodies[n] | {"history": past} | decoding for n, past, decoding in cases]
    sent.insert(9, bodies[0] | {"image": "bm90IGEgcGljdHVyZQ=="})
    with ThreadPoolExecutor(len(sent)) as pool:
        replies = list(pool.map(lambda body: client.post("/v1/answer", json=body), sent))
    assert replies.pop(9).status_code == 400  # and it fails alone
    assert [reply.json()["answer"] for reply in replies] == expected


@pytest.mark.parametrize("decoding", DECODINGS)
def test_a_stream_gives_the_answer_in_pieces_and_then_whole(client, bodies, decoding):
    body = bodies[1] | decoding | {"attention": True}
    *pieces, whole = events(client.post("/v1/answer", json=body | {"stream": True}))
    assert whole == client.post("/v1/answer", json=body).json()
    assert "".join(piece["delta"] for piece in pieces) == whole["answer"] != ""
    assert len(pieces) > 1 or "beams" in decoding


def test_a_stream_is_refused_with_a_status(client, bodies):
    reply = client.post("/v1/answer", json=bodies[0] | {"image": "", "stream": True})
    assert reply.status_code == 400 and "image" in reply.json()["detail"]


def test_attention_comes_with_the_place_of_each_weight(client, assistant, pictures, bodies):
    body = bodies[0] | {"history": PAST, "attention": True}
    attention = client.post("/v1/answer", json=body).json()["attention"]
    expected = assistant.model.explain(assistant.prompt(pictures[0], body["question"], HISTORY))
    assert attention["history"] == pytest.approx(expected.history) and len(expected.history) == 3
    quarters = [[0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1], [0.5, 0.5, 1, 1]]
    assert attention["looks"] == [
        {"stage": stage, "boxes": quarters, "weights": pytest.approx(weights)}
        for stage, _, weights in expected.maps
    ]
    assert expected.maps


def test_a_data_url_wrapped_base64_and_features_are_one_picture(client, mnist, pictures, bodies):
    dialog = next(d for d in ShardSet(mnist).read(range(8)) if d.image == pictures[0].name)
    rows = dialog.features["grid"]
    forms = [
        {"image": bodies[0]["image"]},
        {"image": base64.encodebytes(pictures[0].read_bytes()).decode()},
        {"image": f"data:image/png;base64,{bodies[0]['image']}"},
        {"features": {"grid": rows.tolist()}},
        {"features": {"grid": encoded(rows.astype("<f4").tobytes())}},
    ]
    asked = {"question": "what is its color?", "options": ["red", "blue"]}
    first, *others = (client.post("/v1/rank", json=asked | form).json()["scores"] for form in forms)
    assert others == [pytest.approx(first, abs=1e-3)] * 4
    another = client.post("/v1/rank", json=asked | {"image": bodies[1]["image"]}).json()["scores"]
    assert another != pytest.approx(first, abs=1e-3)


def test_an_unreadable_image_is_a_400_and_a_path_is_not_opened(client, pictures, bodies):
    truncated = encoded(pictures[0].read_bytes()[:200])
    for image in ("", "zoë", "bm90IGEgcGljdHVyZQ==", truncated, str(pictures[0]), None):
        reply = client.post("/v1/answer", json=bodies[0] | {"image": image})
        assert reply.status_code == 400 and "image" in reply.json()["detail"]
    reply = client.post("/v1/answer", json=bodies[0] | {"image": pictures[0].as_uri()})
    assert "opens no path and fetches no URL" in reply.json()["detail"]


def test_too_many_pixels_are_a_413(client, bodies):
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    reply = client.post("/v1/answer", json=bodies[0] | {"image": encoded(file.getvalue())})
    assert reply.status_code == 413 and "80,000,000 pixels" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("features", "detail"),
    [
        ({}, r"grid is missing: give the features grid \[4, 128\]"),
        ({"grid": [[0] * 128] * 5}, r"shape \[5, 128\]: give grid \[4, 128\]"),
        ({"grid": [[0] * 128, [0]]}, "not rows of numbers"),
        ({"grid": [[1e9] * 128] * 4}, "not finite"),
        ({"grid": [[float("nan")] * 128] * 4}, "not finite"),
        ({"grid": encoded(b"12345678")}, "8 bytes are not rows of 128 float32"),
    ],
)
def test_wrong_features_are_a_400_that_says_what_fits(client, features, detail):
    body = json.dumps({"question": "why?", "features": features})
    reply = client.post("/v1/answer", content=body, headers=JSON)
    assert reply.status_code == 400 and re.search(detail, reply.json()["detail"])


@pytest.mark.parametrize(
    ("route", "change", "detail"),
    [
        ("rank", {"question": " "}, "question is empty"),
        ("rank", {"question": "x" * 16_001}, "question: String should have at most 16000"),
        ("rank", {"question": "\ud800"}, "question"),
        ("rank", {"histroy": []}, "histroy"),
        ("rank", {"history": [{"question": "q"}]}, "history.0.answer"),
        ("rank", {"history": [{"question": "q", "answer": "a"}] * 65}, "at most 64"),
        ("rank", {"options": []}, "options"),
        ("rank", {"options": ["a"] * 1025}, "at most 1024"),
        ("rank", {"options": ["a" * 1000] * 41}, "over 40000 characters"),
        ("answer", {"image": 7}, "image"),
        ("answer", {"max_tokens": 2049}, "max_tokens"),
        ("answer", {"beams": 9}, "beams"),
        ("answer", {"temperature": float("nan")}, "temperature"),
    ],
)
def test_a_bad_field_is_a_422_that_names_it(client, bodies, route, change, detail):
    body = bodies[0] | ({"options": ["red"]} if route == "rank" else {}) | change
    reply = client.post(f"/v1/{route}", content=json.dumps(body), headers=JSON)
    assert reply.status_code == 422 and detail in reply.json()["detail"]
    assert len(reply.content) < 200


@pytest.mark.parametrize(("body", "headers"), [("{", JSON), ("[]", JSON), ("", JSON), ("a=b", {})])
def test_a_body_that_is_no_json_object_is_explained(client, body, headers):
    reply = client.post("/v1/answer", content=body, headers=headers)
    assert reply.status_code == 422 and "JSON object" in reply.json()["detail"]


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_loads_only_files_that_this_server_has(client, path):
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get(path).text)
    assert len(links) >= 3
    for link in links:
        assert "//" not in link and client.get(link).status_code == 200


def test_the_chat_page_has_a_content_policy(client):
    for path in ("/", "/page/index.html"):
        assert client.get(path).headers["Content-Security-Policy"].startswith("default-src 'self'")


def test_a_reply_names_the_words_that_the_model_does_not_know(client, bodies):
    assert client.post("/v1/answer", json=bodies[0]).json()["unknown_words"] == []
    body = bodies[0] | {"question": "what is the 颜色 of the Vase?", "caption": "a vase"}
    assert client.post("/v1/answer", json=body).json()["unknown_words"][:3] == ["颜", "色", "vase"]
    ranked = client.post("/v1/rank", json=bodies[0] | {"options": ["red", "mauve"]})
    assert ranked.json()["unknown_words"] == ["mauve"]
