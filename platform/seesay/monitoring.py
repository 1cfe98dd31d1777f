"""A Prometheus configuration for a run that no Kubernetes operator watches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

ALERTS = Path(__file__).with_name("alerts.yaml")  # in a checkout, a link to k8s/base/alerts.yaml


def write_prometheus_config(
    folder: Path, job: str, targets: Sequence[str], token_file: Path | None = None
) -> Path:
    """Write `folder/prometheus.yml`, which scrapes each `host:port` of `targets` and alerts."""
    scrape: dict[str, Any] = {"job_name": job, "static_configs": [{"targets": list(targets)}]}
    if token_file:
        # Prometheus would look for a relative path beside its configuration.
        scrape["authorization"] = {"credentials_file": str(token_file.absolute())}
    config = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "15s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [scrape],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "alerts.yml").write_text(yaml.safe_dump(yaml.safe_load(ALERTS.read_text())["spec"]))
    path = folder / "prometheus.yml"
    path.write_text(yaml.safe_dump(config))
    return path
