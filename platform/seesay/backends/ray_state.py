"""What Ray knows but has no public way to ask. Nothing here changes Ray."""

from collections.abc import Mapping
from typing import Any

import ray
from ray._private.state import state


def lasting_nodes() -> list[dict[str, float]]:
    """The resources of each live node that is not draining, as an evicted pod is."""
    draining = state.get_draining_nodes()
    return [n["Resources"] for n in ray.nodes() if n["Alive"] and n["NodeID"] not in draining]


def autoscaler_limits() -> dict[str, int]:
    """The most of each resource that the cluster may grow to. Empty with no autoscaler."""
    return state.get_max_resources_from_cluster_config() or {}


def auth_headers() -> dict[str, str]:
    """With the cluster's token, wherever that comes from."""
    from ray._private.authentication import http_token_authentication

    return http_token_authentication.get_auth_headers_if_auth_enabled({})


def is_startup_timeout(error: Exception) -> bool:
    """Whether Ray Train has given up on finding resources for its workers."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)


def serve_host() -> str | None:
    """The address on which Serve's proxy listens."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    return client.http_config.host


def add_to_counter(counter: Any, count: int, labels: Mapping[str, str]) -> None:
    """`Counter.inc` refuses 0, with which a series must start for Prometheus to see it rise."""
    counter._record(count, labels)
