"""The endpoint on a real Ray Serve."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from seesay.errors import SeesayError
from seesay_serving.limits import MAX_BODY_BYTES
from seesay_serving.server import serving
from tests.processes import exposed_ports, family, survivors

SEESAY = Path(sys.executable).with_name("seesay")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv("SEESAY_API_KEY", raising=False)


def test_concurrent_answers_and_their_metrics(
    model_folder, assistant, pictures, bodies, monkeypatch
):
    monkeypatch.setenv("SEESAY_API_KEY", "sesame")
    expected = [assistant.answer(picture, bodies[0]["question"]) for picture in pictures]
    assert len(set(expected)) > 1
    before = family(os.getpid())
    with (
        serving(model_folder, port=0) as server,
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
        'ray_seesay_request_latency_seconds_count{endpoint="answer"}': 8,
        "ray_seesay_time_to_first_token_seconds_count": 8,
        "ray_seesay_generation_tokens_total": tokens,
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


@pytest.mark.system
def test_a_damaged_model_gives_one_line(model_folder, tmp_path):
    damaged = shutil.copytree(model_folder, tmp_path / "model")
    (damaged / "model.safetensors").write_bytes(b"")
    done = subprocess.run([SEESAY, "serve", damaged, "--port", "0"], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"seesay: .*the model folder is damaged.*\n", done.stderr)


@pytest.mark.system
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_until_it_is_stopped(model_folder, bodies, stop):
    command = [SEESAY, "serve", model_folder, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            processes = family(server.pid)
            assert (
                "answer" in httpx.post(f"{url}/v1/answer", json=bodies[0], trust_env=False).json()
            )
        finally:
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if stop == signal.SIGINT else os.kill)(server.pid, stop)
        assert (server.wait(60), server.stderr.read()) == (0, "")
    assert survivors(processes) == []
