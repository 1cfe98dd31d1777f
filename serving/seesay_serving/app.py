"""The Ray Serve application: `serve run seesay_serving.app:build model=URL`."""

import gc
from typing import Any, Literal

import torch
from fastapi import FastAPI
from pydantic import BaseModel, Field
from ray import serve
from ray.serve.config import BackpressureConfig

import seesay
from seesay.backends import ray_state
from seesay.cluster import is_private
from seesay.models.folder import pinned_url, with_tiles
from seesay_serving.api import build_api
from seesay_serving.limits import MAX_REQUESTS, RETRY_AFTER_S
from seesay_serving.metrics import ServingMetrics
from seesay_serving.middleware import read_api_key, require_key_beyond_loopback
from seesay_serving.service import Service, on_a_passing_thread

DRAIN_S = 50  # how long a replica that is told to stop may go on with what it holds


class Settings(BaseModel, extra="forbid", frozen=True):
    """The application's `args`. A Serve config's `deployments` can set anything else."""

    model: str  # a model folder's path or fsspec URL, or a pretrained model's name or folder
    tiles: int | None = None  # of a picture, for a pretrained model
    name: str = "seesay"  # what /v1/models calls it
    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"
    replicas: int = Field(1, ge=1)
    max_replicas: int | None = Field(None, ge=1)  # with it, load sets the number
    gpus: float | None = Field(None, ge=0, le=1)  # each replica's share of one
    threads: int | None = Field(None, ge=1)  # by default, one for each of its CPUs
    slots: int = Field(16, ge=1)  # answers generated at once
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
        require_key_beyond_loopback(ray_state.serve_host(), self.api_key)
        if is_private():
            from seesay.backends import local_ray

            local_ray.keep_replica_on_loopback()
        if settings.threads:
            torch.set_num_threads(settings.threads)
        self.service = on_a_passing_thread(_load_service, settings, ServingMetrics())
        # Beside PyTorch's million objects, Python would hardly ever collect finished requests.
        gc.freeze()
        gc.collect()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self.service, self.api_key, self.name)

    def check_health(self) -> None:
        if not self.service.engine.healthy():
            raise RuntimeError("the model has stopped making progress")


def _load_service(settings: Settings, metrics: ServingMetrics) -> Service:
    assistant = seesay.load(settings.model, None, settings.precision, settings.cache_mib * 2**20)
    return Service(assistant, metrics, settings.slots, settings.max_requests)


def build(settings: Settings) -> serve.Application:
    return application(settings)


def application(settings: Settings, **options: Any) -> serve.Application:
    """`options` are those of `serve.deployment`."""
    # Far above the middleware's limit, so that it does the refusing, and probes get through.
    capacity = 2 * settings.max_requests + 64
    chosen: dict[str, Any] = {"max_ongoing_requests": capacity, "max_queued_requests": capacity}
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
    model = pinned_url(with_tiles(settings.model, settings.tiles))  # the same for every replica
    settings = settings.model_copy(update={"model": model, "tiles": None})
    return replica.bind(settings, read_api_key())
