"""The Ray Serve application."""

import ray
import torch
from fastapi import FastAPI
from ray import serve
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as ray_replica
from ray.serve.config import BackpressureConfig

import seesay
from seesay_serving.api import build_api
from seesay_serving.gate import MAX_PENDING, RETRY_AFTER_S
from seesay_serving.metrics import Metrics
from seesay_serving.service import Service


def _keep_grpc_on_the_nodes_address() -> None:
    """Once a replica is built, Serve opens a port for it on every interface, and has no setting."""
    own = build_address(ray.util.get_node_ip_address(), 0)
    ray_replica.add_port_to_grpc_server = lambda server, address: add_port_to_grpc_server(
        server, own
    )


@serve.deployment(
    # Above the gate's limit, so that probes get through to a full replica.
    max_ongoing_requests=2 * MAX_PENDING,
    max_queued_requests=2 * MAX_PENDING,
    backpressure_config=BackpressureConfig(retry_after_s=RETRY_AFTER_S),
    max_constructor_retry_count=1,  # a model that fails to load will fail again
    graceful_shutdown_wait_loop_s=0.2,
)
@serve.ingress()
class Replica:
    def __init__(self, model_url: str, api_key: str | None, threads: int) -> None:
        torch.set_num_threads(threads)
        _keep_grpc_on_the_nodes_address()
        self.api_key = api_key
        self.service = Service(seesay.load(model_url), Metrics())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self.service, self.api_key)

    def check_health(self) -> None:
        if not self.service.engine.healthy():
            raise RuntimeError("the model has stopped making progress")
