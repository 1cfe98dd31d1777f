"""The Ray Serve application: `serve run seesay_serving.app:build model=URL`."""

import gc
from typing import Any, Literal

import ray
import torch
from fastapi import FastAPI
from pydantic import BaseModel, Field
from ray import serve
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as ray_replica
from ray.serve.config import BackpressureConfig
from ray.serve.context import _get_global_client

import seesay
from seesay.cluster import absolute_url
from seesay_serving.access import read_api_key, require_key_beyond_loopback
from seesay_serving.api import build_api
from seesay_serving.limits import MAX_REQUESTS, RETRY_AFTER_S
from seesay_serving.metrics import Metrics
from seesay_serving.service import Service, on_a_passing_thread

DRAIN_S = 50  # how long a replica that is told to stop may go on with what it holds


class Settings(BaseModel, extra="forbid", frozen=True):
    """The application's `args`. A Serve config's `deployments` can set anything else."""

    model: str  # a model folder: a path or fsspec URL
    name: str = "seesay"  # what /v1/models calls it
    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"
    replicas: int = Field(1, ge=1)
    max_replicas: int | None = Field(None, ge=1)  # with it, load sets the number
    gpus: float | None = Field(None, ge=0, le=1)  # each replica's share of one
    threads: int | None = Field(None, ge=1)  # by default, one for each of its CPUs
    slots: int = Field(16, ge=1)  # answers in the making at once
    max_requests: int = Field(MAX_REQUESTS, ge=1)  # running or waiting
    cache_mib: int = Field(seesay.CACHE_BYTES // 2**20, ge=0)


@serve.deployment(
    backpressure_config=BackpressureConfig(retry_after_s=RETRY_AFTER_S),
    graceful_shutdown_wait_loop_s=0.2,
    graceful_shutdown_timeout_s=DRAIN_S,
)
@serve.ingress()
class Replica:
    def __init__(self, settings: Settings, launchers_key: str | None) -> None:
        self.name, self.api_key = settings.name, read_api_key() or launchers_key
        serve_client: Any = _get_global_client()
        require_key_beyond_loopback(serve_client.http_config.host, self.api_key)
        keep_grpc_on_the_nodes_address()
        if settings.threads:
            torch.set_num_threads(settings.threads)
        self.service = on_a_passing_thread(_load_service, settings, Metrics())
        # Beside PyTorch's million objects, Python would hardly ever collect finished requests.
        gc.freeze()
        gc.collect()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self.service, self.api_key, self.name)

    def check_health(self) -> None:
        if not self.service.engine.healthy():
            raise RuntimeError("the model has stopped making progress")


def _load_service(settings: Settings, metrics: Metrics) -> Service:
    assistant = seesay.load(settings.model, None, settings.precision, settings.cache_mib * 2**20)
    return Service(assistant, metrics, settings.slots, settings.max_requests)


def build(settings: Settings) -> serve.Application:
    return application(settings)


def application(settings: Settings, **options: Any) -> serve.Application:
    """`options` are those of `serve.deployment`."""
    # Far above the gate's limit, so that the gate does the refusing, and probes get through.
    room = 2 * settings.max_requests + 64
    chosen: dict[str, Any] = {"max_ongoing_requests": room, "max_queued_requests": room}
    if settings.max_replicas:
        chosen["autoscaling_config"] = {
            "min_replicas": settings.replicas,
            "max_replicas": settings.max_replicas,
            "target_ongoing_requests": settings.slots / 2,
            "upscale_delay_s": 5,
        }
    else:
        chosen["num_replicas"] = settings.replicas
    if settings.gpus:
        chosen["ray_actor_options"] = {"num_gpus": settings.gpus}
    replica = Replica.options(**chosen | options)  # type: ignore[attr-defined]
    settings = settings.model_copy(update={"model": absolute_url(settings.model)})
    return replica.bind(settings, read_api_key())


def keep_grpc_on_the_nodes_address() -> None:
    """Once a replica is built, Serve opens a port for it on every interface, and has no setting."""
    own = build_address(ray.util.get_node_ip_address(), 0)
    ray_replica.add_port_to_grpc_server = lambda server, address: add_port_to_grpc_server(
        server, own
    )
