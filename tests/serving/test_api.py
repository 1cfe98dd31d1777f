"""The routes and their guards, in this process."""

import asyncio
import base64
import json
import threading
from unittest.mock import Mock

import httpx
import pytest
from fastapi.testclient import TestClient

from seesay.inference.engine import Engine
from seesay_serving import gate
from seesay_serving.api import build_api
from seesay_serving.schemas import MAX_BODY_BYTES
from seesay_serving.service import Service

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def service(assistant):
    service = Service(assistant, metrics=Mock())
    yield service
    service.engine.close()


@pytest.fixture
def client(service):
    return TestClient(build_api(service, api_key=None))


def test_replies_are_those_of_the_python_interface(client, assistant, pictures, bodies):
    history, options = [("how many red digits are there?", "two")], ["red", "two", "blue", "two"]
    body = bodies[0] | {
        "caption": "digits",
        "history": [{"question": q, "answer": a} for q, a in history],
    }
    given = (pictures[0], body["question"])
    reply = client.post("/v1/answer", json=body).json()
    assert reply["answer"] == assistant.answer(*given, history, "digits")
    reply = client.post("/v1/rank", json=body | {"options": options}).json()
    assert reply["scores"] == pytest.approx(assistant.rank(*given, options, history, "digits"))
    assert reply["scores"] != pytest.approx(assistant.rank(*given, options))
    by_rank = [score for _, score in sorted(zip(reply["ranks"], reply["scores"], strict=True))]
    assert sorted(reply["ranks"]) == [1, 2, 3, 4] and by_rank == sorted(by_rank, reverse=True)


def test_a_data_url_and_wrapped_base64_are_the_same_picture(client, pictures, bodies):
    wrapped = base64.encodebytes(pictures[0].read_bytes()).decode()
    replies = [
        client.post("/v1/rank", json=bodies[0] | {"image": image, "options": ["red"]}).json()
        for image in (bodies[0]["image"], wrapped, f"data:image/png;base64,{bodies[0]['image']}")
    ]
    assert "scores" in replies[0] and replies[0] == replies[1] == replies[2]


def test_an_unreadable_image_is_a_400_and_a_path_is_not_opened(client, pictures, bodies):
    truncated = base64.b64encode(pictures[0].read_bytes()[:200]).decode()
    for image in (
        "",
        "zoë",
        "bm90IGEgcGljdHVyZQ==",
        truncated,
        str(pictures[0]),
        pictures[0].as_uri(),
    ):
        reply = client.post("/v1/answer", json=bodies[0] | {"image": image})
        assert reply.status_code == 400 and "image" in reply.json()["detail"]
    assert client.post("/v1/answer", json=bodies[0]).status_code == 200


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        ({"question": " "}, "question is empty"),
        ({"question": "x" * 1001}, "question: String should have at most 1000"),
        ({"question": "\ud800"}, "question"),
        ({"histroy": []}, "histroy"),
        ({"history": [{"question": "q"}]}, "history.0.answer"),
        ({"history": [{"question": "q", "answer": "a"}] * 65}, "at most 64"),
        ({"options": []}, "options"),
        ({"options": ["a"] * 257}, "at most 256"),
        ({"options": ["a" * 1000] * 21}, "over 20000 characters"),
        ({"image": None}, "image"),
    ],
)
def test_a_bad_field_is_a_422_that_names_it(client, bodies, change, detail):
    body = json.dumps(bodies[0] | {"options": ["red"]} | change)
    reply = client.post("/v1/rank", content=body, headers=JSON)
    assert reply.status_code == 422 and detail in reply.json()["detail"]
    assert len(reply.content) < 200


@pytest.mark.parametrize(("body", "headers"), [("{", JSON), ("[]", JSON), ("", JSON), ("a=b", {})])
def test_a_body_that_is_no_json_object_is_explained(client, body, headers):
    reply = client.post("/v1/answer", content=body, headers=headers)
    assert reply.status_code == 422 and "JSON object" in reply.json()["detail"]


def test_a_body_past_the_limit_is_a_413_with_or_without_a_stated_length(client):
    body = b" " * (MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert client.post("/v1/answer", content=content, headers=JSON).status_code == 413


def test_the_key_guards_the_model_but_not_the_probes(service, bodies):
    client = TestClient(build_api(service, api_key="sesame"))

    def status(authorization):
        headers = {"Authorization": authorization} if authorization else {}
        return client.post("/v1/answer", json=bodies[0], headers=headers).status_code

    assert {
        status(a) for a in (None, "Bearer", "Bearer sesam", "Basic sesame", b"Bearer \xe9")
    } == {401}
    assert status("Bearer sesame") == status("bearer sesame") == 200
    assert [client.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3
    assert {"/v1/answer", "/v1/rank"} <= set(client.get("/openapi.json").json()["paths"])


def test_no_label_holds_a_users_text(client, service):
    assert client.get("/v1/my-secret").status_code == 404
    assert service.metrics.count_request.call_args.args[:2] == ("other", 404)


def test_a_full_replica_refuses_at_once_and_recovers(service, bodies, monkeypatch):
    monkeypatch.setattr(gate, "MAX_PENDING", 3)
    resume = threading.Event()
    service.engine.close()
    service.engine = Engine(service.assistant.model, on_step=lambda size: resume.wait(30))

    async def flood():
        transport = httpx.ASGITransport(build_api(service, api_key=None))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            sent = [asyncio.create_task(client.post("/v1/answer", json=body)) for body in bodies]
            refused = await asyncio.gather(*sent[3:])
            assert {(r.status_code, r.headers["Retry-After"]) for r in refused} == {(503, "1")}
            assert (await client.get("/healthz")).status_code == 200
            sent[0].cancel()  # a client leaves, and frees its place
            await asyncio.wait(sent[:1])
            later = asyncio.create_task(client.post("/v1/answer", json=bodies[0]))
            await asyncio.sleep(0.05)
            resume.set()
            assert [r.status_code for r in await asyncio.gather(*sent[1:3], later)] == [200] * 3

    asyncio.run(flood())


def test_a_stopped_engine_fails_the_probes(client, service, bodies):
    service.engine.close()
    assert client.get("/healthz").status_code == client.get("/readyz").status_code == 503
    assert client.post("/v1/answer", json=bodies[0]).headers["Retry-After"] == "1"
