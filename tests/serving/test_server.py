"""The endpoint on a real Ray Serve."""

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import pytest
import ray
from ray import serve

from seesay.cluster import connect
from seesay.errors import SeesayError
from seesay_serving.app import Settings, application
from seesay_serving.limits import MAX_BODY_BYTES
from seesay_serving.server import serving, usable_address
from tests.processes import exposed_ports, family, survivors
from tests.serving.live import eventually, send_and_hold

SEESAY = Path(sys.executable).with_name("seesay")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv("SEESAY_API_KEY", raising=False)


@pytest.mark.system
def test_concurrent_answers_and_their_metrics(
    model_folder, assistant, pictures, bodies, monkeypatch
):
    monkeypatch.setenv("SEESAY_API_KEY", "sesame")
    expected = [assistant.answer(picture, bodies[0]["question"]) for picture in pictures]
    assert len(set(expected)) > 1
    before = family(os.getpid())
    with (
        serving(model_folder, port=0, precision="fp32") as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        started = [process for process in family(os.getpid()) if process not in before]
        assert exposed_ports(started) == []
        assert client.get("/readyz").status_code == 200
        assert client.post("/v1/answer", json=bodies[0]).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        replies = list(pool.map(lambda body: client.post("/v1/answer", json=body).json(), bodies))
        assert client.post("/v1/rank", content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
        metrics = server.read_metrics(requests=10)
    assert survivors(started) == []
    assert [reply["answer"] for reply in replies] == expected
    tokens = sum(reply["tokens"] for reply in replies)
    assert {
        'ray_seesay_requests_total{endpoint="answer",outcome="ok"}': 8,
        'ray_seesay_requests_total{endpoint="answer",outcome="unauthorized"}': 1,
        'ray_seesay_requests_total{endpoint="rank",outcome="invalid"}': 1,
        'ray_seesay_requests_total{endpoint="chat",outcome="error"}': 0,
        'ray_seesay_request_latency_seconds_count{endpoint="answer"}': 8,
        "ray_seesay_time_to_first_token_seconds_count": 8,
        "ray_seesay_request_queue_time_seconds_count": 8,
        "ray_seesay_generation_tokens_total": tokens,
        "ray_seesay_prompt_tokens_total": sum(reply["prompt_tokens"] for reply in replies),
    }.items() <= metrics.items()
    # An answer takes part in a step for each token, and in one more if it ends by itself.
    assert tokens <= metrics["ray_seesay_batch_size_sum"] <= tokens + len(replies)


def test_faults_are_found_before_ray_starts(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", pytest.fail)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, message in [
            ((model_folder, "127.0.0.1", port), f"port {port}: Address already in use"),
            ((model_folder, "localhost", 70_000), "port 70000"),
            ((model_folder, "0.0.0.0", 0), "set SEESAY_API_KEY"),
            ((model_folder, "", 0), "give an IP address"),
            ((tmp_path / "nothing", "127.0.0.1", 0), "nothing: no model folder"),
        ]:
            with pytest.raises(SeesayError, match=message), serving(*arguments):
                pass
    for settings, message in [
        ({"replicas": 0}, "replicas is 0"),
        ({"replicas": 3, "max_replicas": 2}, "max_replicas is 2, below replicas"),
        ({"precision": "fp16"}, "precision is 'fp16'"),
    ]:
        with pytest.raises(SeesayError, match=message), serving(model_folder, port=0, **settings):
            pass


@pytest.mark.system
def test_a_damaged_model_gives_one_line(model_folder, tmp_path):
    damaged = shutil.copytree(model_folder, tmp_path / "model")
    (damaged / "model.safetensors").write_bytes(b"")
    done = subprocess.run([SEESAY, "serve", damaged, "--port", "0"], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"seesay: .*the model folder is damaged.*\n", done.stderr)


@pytest.mark.system
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_and_drains_when_it_is_stopped(model_folder, bodies, stop, tmp_path):
    archive = shutil.make_archive(tmp_path / "m", "zip", model_folder.parent, "model")
    command = [SEESAY, "serve", f"zip://model::{archive}", "--port", "0", "--slots", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            logs, config = (Path(re.search(r"/\S+", server.stdout.readline())[0]) for _ in "12")
            assert logs.is_dir() and config.name == "prometheus.yml" and config.is_file()
            processes, port = family(server.pid), httpx.URL(url).port
            body = bodies[0] | {"max_tokens": 64}
            waiting = [send_and_hold(port, body) for _ in range(60)]
            assert select.select(waiting, [], [], 60)[0]
            assert len(select.select(waiting, [], [], 0)[0]) < 30
        finally:
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if stop == signal.SIGINT else os.kill)(server.pid, stop)
        assert (server.wait(120), server.stderr.read()) == (0, "")
    assert {connection.recv(12) for connection in waiting} == {b"HTTP/1.1 200"}
    assert survivors(processes) == [] and not config.exists()


@pytest.mark.system
def test_the_application_itself_wants_a_key_beyond_loopback_and_serve_run_starts_it(
    model_folder, bodies, tmp_path
):
    with connect():
        serve.start("Disabled", {"host": "0.0.0.0"})  # with no proxy, nothing listens there
        with pytest.raises(RuntimeError):
            serve.run(application(Settings(model=str(model_folder)), max_constructor_retry_count=1))
        message = serve.status().applications["default"].deployments["Replica"].message
        assert "other machines can reach 0.0.0.0: set SEESAY_API_KEY" in message
        serve.shutdown()

        host, port = usable_address("127.0.0.1", 0)
        app = {"import_path": "seesay_serving.app:build", "args": {"model": str(model_folder)}}
        config = {"http_options": {"host": host, "port": port}, "applications": [app]}
        (tmp_path / "serve.yaml").write_text(json.dumps(config))
        address = ray.get_runtime_context().gcs_address
        command = [SEESAY.with_name("serve"), "run", "serve.yaml", "--non-blocking"]
        subprocess.run([*command, "--address", address], cwd=tmp_path, check=True)
        with httpx.Client(base_url=f"http://{host}:{port}", trust_env=False, timeout=120) as client:
            eventually(lambda: client.get("/readyz").status_code == 200, 120)
            assert "answer" in client.post("/v1/answer", json=bodies[0]).json()
        serve.shutdown()


@pytest.mark.system
def test_load_adds_a_replica_on_the_other_half_of_a_gpu(model_folder, bodies, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')  # Ray only does the bookkeeping
    with (
        serving(model_folder, port=0, max_replicas=2, slots=1) as server,
        server.client() as client,
    ):

        def running():
            with ThreadPoolExecutor(16) as pool:
                ask = partial(client.post, "/v1/answer", json=bodies[0] | {"max_tokens": 256})
                assert {r.status_code for r in pool.map(lambda _: ask(), range(16))} == {200}
            replicas = serve.status().applications["seesay"].deployments["Replica"].replica_states
            return replicas.get("RUNNING")

        eventually(lambda: ray.available_resources().get("GPU") == 0.5)
        eventually(lambda: running() == 2, 240)
        assert "GPU" not in ray.available_resources()
