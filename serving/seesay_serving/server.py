"""Starts the application on Ray Serve, tells Prometheus where its metrics are, and stops it."""

import ipaddress
import logging
import math
import re
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import ray
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError
from ray import serve

from seesay.backends.ray_state import auth_headers
from seesay.cluster import connect, place
from seesay.errors import SeesayError
from seesay.models.folder import check_loadable, with_tiles
from seesay.monitoring import address, write_prometheus_config
from seesay_serving.app import Settings, application
from seesay_serving.middleware import key_headers, read_api_key, require_key_beyond_loopback

NAME = "seesay"

OWN_LABELS = ("endpoint", "outcome", "le")


@dataclass(frozen=True)
class Server:
    url: str
    metrics_urls: list[str]  # one for each Ray node
    prometheus_config: Path
    logs: Path

    def client(self) -> httpx.Client:
        """One that knows the server's address and key."""
        return httpx.Client(base_url=self.url, headers=key_headers(), timeout=120, trust_env=False)

    def read_metrics(self, requests: int = 0, timeout_s: float = 30) -> dict[str, float]:
        """Our Prometheus samples, summed over replicas, by `name{label="value",…}`.

        Ray exports them with a delay, so this waits until they count `requests` requests.
        """
        deadline = time.monotonic() + timeout_s
        while True:
            samples = scrape(self.metrics_urls)
            counted = sum(n for key, n in samples.items() if "_requests_total" in key)
            if counted >= requests:
                return samples
            if time.monotonic() > deadline:
                raise SeesayError(f"the metrics count {counted:.0f} of {requests} requests")
            time.sleep(0.2)


@contextmanager
def serving(
    model_url: str | Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    out: Path | None = None,
    **settings: Any,
) -> Iterator[Server]:
    """Serve a model for the length of a `with` block. Port 0 is any free one.

    `out` takes prometheus.yml and the replicas' logs. `settings` are those of `app.Settings`.
    """
    host, port = usable_address(host, port)
    chosen = _checked(model=str(model_url), **settings)
    check_loadable(with_tiles(chosen.model, chosen.tiles))
    with ExitStack() as stack:
        out = Path(out or stack.enter_context(tempfile.TemporaryDirectory(prefix="seesay-serve-")))
        (logs := out.resolve() / "logs").mkdir(parents=True, exist_ok=True)
        stack.enter_context(connect())
        if serve.status().proxies:
            # Its address is fixed, and may be a public one; stopping would end others' work too.
            raise SeesayError("Ray Serve already runs on this cluster: unset RAY_ADDRESS")
        chosen = _sharing_the_hardware(chosen)
        app = application(
            chosen,
            ray_actor_options={"num_cpus": 0, "num_gpus": chosen.gpus},
            max_constructor_retry_count=1,  # a model that fails to load will fail again
            logging_config={"logs_dir": str(logs)},
        )
        logging.getLogger("ray.serve").addFilter(_only_errors)
        stack.callback(serve.shutdown)
        serve.start("HeadOnly", {"host": host, "port": port})
        _run(app)
        stack.callback(serve.delete, NAME)  # this drains, where `shutdown` would cut the proxy off
        targets = metrics_targets()
        token = "".join(auth_headers().values()).removeprefix("Bearer ")  # there once Ray runs
        yield Server(
            f"http://{address(host, port)}",
            [f"http://{target}/metrics" for target in targets],
            stack.enter_context(prometheus_config(out.resolve(), targets, token)),
            logs,
        )


def usable_address(host: str, port: int) -> tuple[str, int]:
    try:
        ip = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError as error:
        raise SeesayError(f"the host is {host!r}: give an IP address, such as 127.0.0.1") from error
    require_key_beyond_loopback(host, read_api_key())
    family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
    try:
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((str(ip), port))
            return str(ip), trial.getsockname()[1]
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", error)
        raise SeesayError(f"cannot listen on {host} port {port}: {cause}") from error


def _checked(**settings: Any) -> Settings:
    try:
        chosen = Settings(**settings)
    except ValidationError as error:
        fault = error.errors()[0]
        raise SeesayError(f"{fault['loc'][0]} is {fault['input']!r}: {fault['msg']}") from error
    if chosen.max_replicas and chosen.max_replicas < chosen.replicas:
        raise SeesayError(f"max_replicas is {chosen.max_replicas}, below replicas")
    return chosen


def _sharing_the_hardware(settings: Settings) -> Settings:
    """Give each replica its share of the cluster's GPUs and cores, unless the user has."""
    most, whole = settings.max_replicas or settings.replicas, place()
    if whole.on_gpus:
        on_each = math.ceil(most / whole.workers)
        gpus, threads = 10_000 // on_each / 10_000, max(1, whole.threads // on_each)
    elif settings.gpus:
        raise SeesayError(f"gpus is {settings.gpus}, but Ray has no GPU")
    else:
        gpus, threads = 0, place(most).threads
    given = settings.model_dump(exclude_none=True)
    return Settings.model_validate({"gpus": gpus, "threads": threads} | given)


def _only_errors(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _run(app: serve.Application) -> None:
    try:
        serve.run(app, name=NAME)
    except RuntimeError as error:
        # Serve passes on the replica's traceback, as text.
        deployments = serve.status().applications[NAME].deployments.values()
        text = "\n".join(deployment.message for deployment in deployments)
        causes = re.findall(r"^[\w.]+(?:Error|Exception): (.+)", text, re.MULTILINE)
        cause = causes[-1] if causes else str(error).splitlines()[0]
        raise SeesayError(f"the model did not start: {cause}") from error


def metrics_targets() -> list[str]:
    """`host:port` for each Ray node."""
    nodes = (node for node in ray.nodes() if node["Alive"])
    return [address(n["NodeManagerAddress"], n["MetricsExportPort"]) for n in nodes]


@contextmanager
def prometheus_config(folder: Path, targets: Sequence[str], token: str) -> Iterator[Path]:
    """Ray's token may come from a variable, so Prometheus gets a private file that holds it."""
    with tempfile.NamedTemporaryFile("w", prefix="seesay-token-") as file:
        print(token, file=file, flush=True)
        yield write_prometheus_config(folder, "seesay", targets, Path(file.name) if token else None)


def scrape(urls: Sequence[str]) -> dict[str, float]:
    """Our samples, summed over replicas, by `name{label="value",…}`."""
    samples: dict[str, float] = defaultdict(float)
    for url in urls:
        reply = httpx.get(url, headers=auth_headers(), trust_env=False)
        for family in text_string_to_metric_families(reply.raise_for_status().text):
            for name, labels, value, *_ in family.samples:
                if name.startswith("ray_seesay_"):
                    own = ",".join(f'{k}="{labels[k]}"' for k in OWN_LABELS if k in labels)
                    samples[f"{name}{{{own}}}" if own else name] += value
    return dict(samples)
