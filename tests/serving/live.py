"""The routes under uvicorn in this process: real sockets, and no Ray."""

import base64
import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import uvicorn

from seesay_serving.api import build_api
from seesay_serving.service import Service


@contextmanager
def live(assistant, api_key=None, **settings):
    service = Service(assistant, Mock(), **settings)
    server = uvicorn.Server(uvicorn.Config(build_api(service, api_key), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                yield SimpleNamespace(url=url, port=port, client=client, service=service)
        finally:
            server.should_exit = True
            thread.join(60)
            service.engine.close()


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return found


def encoded(data):
    return base64.b64encode(data if isinstance(data, bytes) else data.read_bytes()).decode()


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, rest = response.text.split("\n\n")
    assert not rest
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def outcomes(served):
    """The endpoint and status of each request that has ended."""
    return [call.args[:2] for call in served.service.metrics.count_request.call_args_list]


def send_and_hold(port, body, path="/v1/answer"):
    """Send a request and read nothing. Closing what this gives is a client that leaves."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection
