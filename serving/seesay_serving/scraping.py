"""Where Ray exports the replicas' metrics, for Prometheus and for Python."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray._common.network_utils import build_address
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from seesay.monitoring import write_prometheus_config

OWN_LABELS = ("endpoint", "outcome", "le")


def metrics_targets() -> list[str]:
    """`host:port` for each Ray node."""
    nodes = (node for node in ray.nodes() if node["Alive"])
    return [build_address(n["NodeManagerAddress"], n["MetricsExportPort"]) for n in nodes]


@contextmanager
def prometheus_config(folder: Path, targets: Sequence[str]) -> Iterator[Path]:
    """Ray's token may come from a variable, so Prometheus gets a private file that holds it."""
    token = "".join(get_auth_headers_if_auth_enabled({}).values()).removeprefix("Bearer ")
    with tempfile.NamedTemporaryFile("w", prefix="seesay-token-") as file:
        print(token, file=file, flush=True)
        yield write_prometheus_config(folder, "seesay", targets, Path(file.name) if token else None)


def scrape(urls: Sequence[str]) -> dict[str, float]:
    """Our samples, summed over replicas, by `name{label="value",…}`."""
    samples: dict[str, float] = defaultdict(float)
    for url in urls:
        reply = httpx.get(url, headers=get_auth_headers_if_auth_enabled({}), trust_env=False)
        for family in text_string_to_metric_families(reply.raise_for_status().text):
            for name, labels, value, *_ in family.samples:
                if name.startswith("ray_seesay_"):
                    own = ",".join(f'{k}="{labels[k]}"' for k in OWN_LABELS if k in labels)
                    samples[f"{name}{{{own}}}" if own else name] += value
    return dict(samples)
