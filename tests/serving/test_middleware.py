"""Keys, sizes, overload, clients that leave, and faults."""

import logging
import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest

import seesay
from seesay_serving import limits
from tests.serving.live import encoded, events, eventually, live, outcomes, send_and_hold

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def small(model_folder):
    with live(seesay.load(model_folder), slots=2, max_requests=4) as served:
        yield served


@contextmanager
def stepwise(served):
    """The model takes a step only for each release of what this gives."""
    steps = threading.Semaphore(0)
    observe = served.service.metrics.batch_size.observe
    observe.side_effect = lambda size: steps.acquire(timeout=60)
    try:
        yield steps
    finally:
        observe.side_effect = None
        steps.release()


def test_a_body_past_a_limit_is_a_413(client):
    body = b" " * (limits.MAX_BODY_BYTES + 1)
    for content, detail in [
        (body, "32 MiB"),
        (iter([body]), "32 MiB"),
        (b"[]," * 300_000, "values"),
    ]:
        reply = client.post("/v1/answer", content=content, headers=JSON)
        assert reply.status_code == 413 and detail in reply.json()["detail"]


def test_a_body_that_never_ends_loses_its_place(served, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 0.1)
    with send_and_hold(served.port, {}, "/v1/models") as connection:
        connection.recv(4096)
        connection.sendall(
            b"POST /v1/answer HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
        eventually(lambda: b" 408 " in connection.recv(4096))


def test_the_key_guards_the_model_but_not_the_probes(assistant, bodies):
    with live(assistant, api_key="sesame") as served:

        def status(authorization):
            headers = {"Authorization": authorization} if authorization else {}
            return served.client.post("/v1/answer", json=bodies[0], headers=headers).status_code

        wrong = None, "Bearer", "Bearer sesam", "Basic sesame", b"Bearer \xe9"
        assert set(map(status, wrong)) == {401}
        assert status("Bearer sesame") == status("bearer sesame") == 200
        paths = served.client.get("/openapi.json").json()["paths"]
        for path, (method,) in paths.items():
            is_open = path in ("/healthz", "/readyz")
            assert served.client.request(method, path).status_code == (200 if is_open else 401)
        assert len(paths) == 7


def test_no_label_holds_a_users_text(small):
    assert small.client.get("/v1/my-secret").status_code == 404
    assert eventually(lambda: outcomes(small)) == [("other", 404)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_replica_refuses_and_clients_that_leave_free_it(small, bodies, stream):
    engine, body = small.service.engine, bodies[0] | {"stream": stream, "max_tokens": 256}
    with stepwise(small) as steps, ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(send_and_hold(small.port, body))
        eventually(lambda: engine.running + engine.waiting == 4)
        steps.release(2)  # a stream begins
        refused = small.client.post("/v1/answer", json=body)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert small.client.get("/healthz").status_code == 200
        gauges = small.service.metrics.running, small.service.metrics.waiting
        eventually(lambda: sum(gauge.set.call_args.args[0] for gauge in gauges) == 4)

        clients.close()
        eventually(lambda: outcomes(small).count(("answer", 499)) == 4 and not engine.waiting)
        steps.release(2)
        eventually(lambda: not engine.running)
    assert small.client.post("/v1/answer", json=body).status_code == 200


def test_large_bodies_fill_a_replica_sooner(small, bodies, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 1.5 * len(bodies[0]["image"]))
    with stepwise(small), send_and_hold(small.port, bodies[0]):
        eventually(lambda: small.service.engine.running)
        assert small.client.post("/v1/answer", json=bodies[0]).status_code == 503
    eventually(lambda: small.client.post("/v1/answer", json=bodies[0]).status_code == 200)


def test_a_follow_up_does_not_wait_behind_new_pictures_and_leavers_cost_none(small, bodies):
    assert small.client.post("/v1/answer", json=bodies[0]).status_code == 200
    processor, resume, seen = small.service.processor, threading.Event(), []
    extractor = processor.extractor

    def slow(pictures):
        seen.extend(map(encoded, pictures))
        resume.wait(60)
        return extractor(pictures)

    with patch.object(processor, "extractor", side_effect=slow):
        with send_and_hold(small.port, bodies[1]):
            eventually(lambda: seen)
            with send_and_hold(small.port, bodies[2]):
                assert small.client.post("/v1/answer", json=bodies[0]).status_code == 200
        eventually(lambda: outcomes(small).count(("answer", 499)) == 2)
        resume.set()
        assert small.client.post("/v1/answer", json=bodies[3]).status_code == 200
    assert seen == [bodies[1]["image"], bodies[3]["image"]]


def test_a_fault_is_a_500_and_the_log_holds_no_user_content(small, bodies, caplog, monkeypatch):
    def fail(prompt):
        raise KeyError(prompt.turn.question)

    monkeypatch.setattr(small.service.model, "explain", fail)
    monkeypatch.setattr(logging.getLogger("ray.serve"), "handlers", [caplog.handler])
    body = bodies[0] | {"question": "my secret", "attention": True}
    reply = small.client.post("/v1/answer", json=body)
    first, *_, last = events(small.client.post("/v1/answer", json=body | {"stream": True}))
    assert reply.status_code == 500 and "delta" in first and last == reply.json()
    assert "KeyError" in caplog.text and "in fail" in caplog.text
    assert "secret" not in caplog.text + reply.text
    eventually(lambda: outcomes(small) == [("answer", 500)] * 2)
    assert small.client.post("/v1/answer", json=bodies[0]).status_code == 200


def test_a_stalled_model_fails_the_probes(small, bodies, monkeypatch):
    monkeypatch.setattr("seesay.inference.engine.STALL_S", 0.05)
    with stepwise(small), send_and_hold(small.port, bodies[0]):
        eventually(lambda: small.client.get("/healthz").status_code == 503)
        assert small.client.get("/readyz").status_code == 503
    eventually(lambda: small.client.get("/readyz").status_code == 200)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("other.example", 403),
        ("localhost.other.example:8000", 403),
        ("127.0.0.1.other.example", 403),
        ("[::1", 403),
        ("LOCALHOST:8000", 200),
        ("app.localhost", 200),
        ("[::1]:8000", 200),
    ],
)
def test_a_keyless_server_answers_no_name_that_a_web_page_could_own(client, host, status):
    for path in ("/", "/v1/models", "/openapi.json"):
        assert client.get(path, headers={"Host": host}).status_code == status


def test_a_server_with_a_key_answers_any_name(assistant):
    with live(assistant, "secret") as served:
        headers = {"Host": "other.example", "Authorization": "Bearer secret"}
        assert served.client.get("/v1/models", headers=headers).status_code == 200
