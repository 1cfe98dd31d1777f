"""A Prometheus configuration for a run that no Kubernetes operator watches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from seesay.storage import Folder

ALERTS = Path(__file__).with_name("alerts.yaml")  # in a checkout, a link to k8s/base/alerts.yaml


def address(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def write_prometheus_config(
    folder: Path, job: str, targets: Sequence[str], token_file: Path | None = None
) -> Path:
    """Write `folder/prometheus.yml`, which scrapes each `host:port` of `targets` and alerts."""
    scrape: dict[str, Any] = {"job_name": job, "static_configs": [{"targets": list(targets)}]}
    if token_file:
        # Prometheus would look for a relative path beside its configuration.
        scrape["authorization"] = {"credentials_file": str(token_file.absolute())}

    def write(name: str, content: object) -> str:
        return Folder(folder).write_signed(name, yaml.safe_dump(content), job)

    config = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "15s"},
        "rule_files": [write("alerts.yml", yaml.safe_load(ALERTS.read_text())["spec"])],
        "scrape_configs": [scrape],
    }
    return folder / write("prometheus.yml", config)
