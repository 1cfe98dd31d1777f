"""Two replicas on a real Ray Serve: their metrics and logs, overload, and the death of one."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serve import converse, photo
from benchmarks.serve_overload import flood
from seesay_serving.server import scrape, serving
from tests.processes import family, private_folder
from tests.serving.live import eventually, send_and_hold

pytestmark = pytest.mark.system

MAX_REQUESTS = 8


@pytest.fixture(scope="module")
def server(model_folder):
    settings = {"replicas": 2, "slots": 1, "max_requests": MAX_REQUESTS, "precision": "fp32"}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.delenv("SEESAY_API_KEY", raising=False)
        with serving(model_folder, port=0, **settings) as server:
            yield server


def replicas():
    return [p for p in family(os.getpid()) if p.name().startswith("ray::ServeRepl")]


def by_replica(server, name):
    """A metric's samples, fetched as the server's prometheus.yml says."""
    (job,) = yaml.safe_load(server.prometheus_config.read_text())["scrape_configs"]
    token = Path(job["authorization"]["credentials_file"]).read_text().strip()
    url = f"http://{job['static_configs'][0]['targets'][0]}/metrics"
    reply = httpx.get(url, headers={"Authorization": f"Bearer {token}"}, trust_env=False)
    found = Counter()
    for metric in text_string_to_metric_families(reply.raise_for_status().text):
        for sample in (s for s in metric.samples if s.name == f"ray_seesay_{name}"):
            found[sample.labels["replica"]] += sample.value
    return found


def test_metrics_add_up_across_replicas(server, bodies):
    with server.client() as client, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda b: client.post("/v1/answer", json=b).json(), bodies * 6))
    metrics = server.read_metrics(requests=48)
    counts = by_replica(server, "requests_total")
    assert len(counts) == 2 and min(counts.values()) > 0 and counts.total() == 48
    assert metrics["ray_seesay_generation_tokens_total"] == sum(r["tokens"] for r in replies)
    assert metrics["ray_seesay_feature_cache_queries_total"] == 48
    assert 48 - 2 * 8 <= metrics["ray_seesay_feature_cache_hits_total"] <= 48 - 8
    for gauge, is_zero in [("feature_cache_bytes", False), ("num_requests_running", True)]:
        eventually(lambda: [n == 0 for n in by_replica(server, gauge).values()] == [is_zero] * 2)  # noqa: B023


def test_the_openai_client_streams_and_the_logs_hold_only_the_requests_id(server, bodies):
    direct = openai.DefaultHttpxClient(trust_env=False)
    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=direct)
    picture = {"type": "image_url", "image_url": {"url": bodies[0]["image"]}}
    content = [{"type": "text", "text": "my secret"}, picture]
    asked = {"model": "secret", "messages": [{"role": "user", "content": content}]}
    with server.client() as client:
        client.get("/v1/secret?q=secret"), client.get("/v1/models/secret")
        client.post("/v1/answer", json={"question": "secret", "secret": 1})
    chunks = list(chat.chat.completions.create(**asked, stream=True))
    whole = chat.chat.completions.create(**asked)
    answer = whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer

    def logged():
        rays = private_folder(family(os.getpid())).glob("session_latest/logs/serve/proxy*")
        return "".join(file.read_text() for file in (*server.logs.iterdir(), *rays))

    line = f"{whole._request_id} -- POST /v1/chat/completions 200"
    eventually(lambda: logged().count(line) == 2)  # the replica's and the proxy's
    assert "secret" not in logged() and answer not in logged()


def test_clients_that_leave_free_their_places(server, bodies):
    cancelled = 'ray_seesay_requests_total{endpoint="answer",outcome="cancelled"}'
    body = bodies[0] | {"stream": True, "max_tokens": 256}
    for _ in range(3 * MAX_REQUESTS):
        with send_and_hold(httpx.URL(server.url).port, body) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
    eventually(lambda: scrape(server.metrics_urls)[cancelled] > 0)
    eventually(lambda: list(by_replica(server, "num_requests_running").values()) == [0, 0])


def test_overload_gets_answers_or_refusals_and_memory_stays_flat(server):
    body = {"image": photo(0), "question": "what is it?", "max_tokens": 256}
    busy = converse(server.url, [[body] * 5] * 4)
    per_s = 5 * len(busy.answers) / busy.seconds
    found = flood(server.url, [body], per_s, seconds=600 / per_s)
    assert set(found.latencies_s) == {200, 503}
    settled, last = max(found.memory_mib[: len(found.memory_mib) // 2]), found.memory_mib[-1]
    assert last - settled < 150 * len(body["image"]) / 2**20  # half of what came in since


def test_killing_a_replica_loses_only_the_requests_that_it_held(server, bodies):
    users, statuses, (victim, _) = 4, [], replicas()
    body = bodies[0] | {"max_tokens": 256}

    def ask(client):
        while not done:
            statuses.append(client.post("/v1/answer", json=body).status_code)

    with server.client() as client, ThreadPoolExecutor(users) as pool:
        done, asking = False, []
        try:
            asking = [pool.submit(ask, client) for _ in range(users)]
            eventually(lambda: len(statuses) > 10)
            victim.kill()
            until = len(statuses) + 30
            eventually(lambda: len(statuses) > until and set(statuses[-20:]) == {200})
        finally:
            done = True
        [user.result() for user in asking]
    assert len(statuses) - statuses.count(200) <= users
    eventually(lambda: len(replicas()) == 2, 120)
