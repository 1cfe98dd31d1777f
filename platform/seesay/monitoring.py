"""A Prometheus configuration for a run that no Kubernetes operator watches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml


def write_prometheus_config(
    folder: Path, job: str, targets: Sequence[str], token_file: Path | None = None
) -> Path:
    """Write `folder/prometheus.yml`, which scrapes each `host:port` of `targets`."""
    scrape: dict[str, Any] = {"job_name": job, "static_configs": [{"targets": list(targets)}]}
    if token_file:
        scrape["authorization"] = {"credentials_file": str(token_file)}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "prometheus.yml"
    path.write_text(
        yaml.safe_dump({"global": {"scrape_interval": "5s"}, "scrape_configs": [scrape]})
    )
    return path
