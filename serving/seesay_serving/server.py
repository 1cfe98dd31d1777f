"""Starts the application on Ray Serve, and stops it again."""

import ipaddress
import logging
import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from seesay.cluster import absolute_url, connect, place
from seesay.errors import SeesayError
from seesay.models.folder import read_config
from seesay_serving.app import Replica

OWN_LABELS = ("endpoint", "outcome", "le")


@dataclass(frozen=True)
class Server:
    url: str
    metrics_urls: list[str]  # one for each Ray node

    def read_metrics(self, requests: int = 0, timeout_s: float = 30) -> dict[str, float]:
        """Our Prometheus samples, summed over replicas, by `name{label="value",…}`.

        Ray exports them with a delay, so this waits until they count `requests` requests.
        """
        deadline = time.monotonic() + timeout_s
        while True:
            samples = self._scrape()
            counted = sum(n for key, n in samples.items() if "_requests_total" in key)
            if counted >= requests:
                return samples
            if time.monotonic() > deadline:
                raise SeesayError(f"the metrics count {counted:.0f} of {requests} requests")
            time.sleep(0.2)

    def _scrape(self) -> dict[str, float]:
        samples: dict[str, float] = defaultdict(float)
        for url in self.metrics_urls:
            reply = httpx.get(url, headers=get_auth_headers_if_auth_enabled({}), trust_env=False)
            for family in text_string_to_metric_families(reply.raise_for_status().text):
                for name, labels, value, *_ in family.samples:
                    if name.startswith("ray_seesay_"):
                        own = ",".join(f'{k}="{labels[k]}"' for k in OWN_LABELS if k in labels)
                        samples[f"{name}{{{own}}}" if own else name] += value
        return dict(samples)


@contextmanager
def serving(model_url: str | Path, host: str = "127.0.0.1", port: int = 8000) -> Iterator[Server]:
    """Serve a model for the length of a `with` block. Port 0 is any free one."""
    api_key = os.environ.get("SEESAY_API_KEY", "").strip() or None
    host, port = _usable_address(host, port, api_key)
    model_url = absolute_url(str(model_url))
    read_config(model_url)
    with connect():
        if serve.status().proxies:
            # Its address is fixed, and may be a public one; stopping would end others' work too.
            raise SeesayError("Ray Serve already runs on this cluster: unset RAY_ADDRESS")
        placement = place(workers=1)
        resources = {"num_cpus": 0, "num_gpus": int(placement.on_gpus)}
        replica = Replica.options(ray_actor_options=resources)  # type: ignore[attr-defined]
        logging.getLogger("ray.serve").addFilter(_only_errors)
        try:
            serve.start("HeadOnly", {"host": host, "port": port})
            _run(replica.bind(model_url, api_key, placement.threads))
            reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
            yield Server(_http_url(reachable, port), _metrics_urls())
        finally:
            serve.shutdown()


def _metrics_urls() -> list[str]:
    ports = [(n["NodeManagerAddress"], n["MetricsExportPort"]) for n in ray.nodes() if n["Alive"]]
    return [f"{_http_url(host, port)}/metrics" for host, port in ports]


def _only_errors(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _run(application: serve.Application) -> None:
    try:
        serve.run(application, name="seesay")
    except RuntimeError as error:
        # Serve passes on the replica's traceback, as text.
        deployments = serve.status().applications["seesay"].deployments.values()
        text = "\n".join(deployment.message for deployment in deployments)
        causes = re.findall(r"^[\w.]+(?:Error|Exception): (.+)", text, re.MULTILINE)
        cause = causes[-1] if causes else str(error).splitlines()[0]
        raise SeesayError(f"the model did not start: {cause}") from error


def _usable_address(host: str, port: int, api_key: str | None) -> tuple[str, int]:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError as error:
        raise SeesayError(f"the host is {host!r}: give an IP address, such as 127.0.0.1") from error
    if not address.is_loopback and not api_key:
        raise SeesayError(f"other machines can reach {host}: set SEESAY_API_KEY to serve on it")
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((str(address), port))
            return str(address), trial.getsockname()[1]
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", error)
        raise SeesayError(f"cannot listen on {host} port {port}: {cause}") from error


def _http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
