"""The alerts, the dashboards' files, and the configuration for a plain Prometheus."""

import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from seesay.monitoring import ALERTS, write_prometheus_config
from seesay_serving.server import prometheus_config
from tests.operations.manifests import CHECKOUT, K8S

CASES = Path(__file__).with_name("alerts_test.yaml")


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("token").write_text("secret")
    return write_prometheus_config(Path("a run"), "seesay", ["[::1]:8080"], Path("token"))


def test_prometheus_takes_the_configuration_with_the_rules_of_the_manifests(
    program, render, config
):
    report = subprocess.check_output([program("promtool"), "check", "config", config], text=True)
    assert "6 rules found" in report
    rules = yaml.safe_load(config.with_name("alerts.yml").read_text())
    assert [rules] == render(K8S / "overlays/cpu").specs("PrometheusRule")
    assert "secret" not in config.read_text()


def test_the_alert_for_no_replica_knows_the_job_of_seesay_serve(tmp_path):
    with prometheus_config(tmp_path, ["127.0.0.1:8080"], token="") as path:
        (scrape,) = yaml.safe_load(path.read_text())["scrape_configs"]
    jobs = re.search(r'up\{job=~"(.+?)"', ALERTS.read_text())[1]
    assert re.fullmatch(jobs, scrape["job_name"]) and "authorization" not in scrape


def test_rays_token_lies_in_a_private_file_for_as_long_as_the_server_runs(tmp_path):
    with prometheus_config(tmp_path, ["127.0.0.1:8080"], token="secret") as path:
        (scrape,) = yaml.safe_load(path.read_text())["scrape_configs"]
        file = Path(scrape["authorization"]["credentials_file"])
        assert (file.read_text(), file.stat().st_mode & 0o077) == ("secret\n", 0)
    assert not file.exists()


def test_each_alert_fires_and_clears_and_has_advice(program, config):
    cases = shutil.copy(CASES, config.parent)
    subprocess.run([program("promtool"), "test", "rules", cases], check=True)
    checks = [
        c for test in yaml.safe_load(CASES.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    for group in yaml.safe_load(config.with_name("alerts.yml").read_text())["groups"]:
        for name in (rule["alert"] for rule in group["rules"]):
            firing = ["exp_alerts" in check for check in checks if check["alertname"] == name]
            assert any(firing) and not firing[0] and not firing[-1]
            assert f"`{name}`" in (CHECKOUT / "docs/operations.md").read_text()


def test_the_dashboards_are_what_their_script_writes():
    for path, text in runpy.run_path(K8S / "dashboards.py")["files"]().items():
        assert path.read_text() == text, "run `python k8s/dashboards.py`"


def test_grafana_is_given_both_dashboards_with_every_panel_explained(render):
    (files,) = (o for o in render(K8S / "overlays/cpu").objects if o["kind"] == "ConfigMap")
    assert files["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert set(files["data"]) == {"serving.json", "training.json"}
    for text in files["data"].values():
        for panel in json.loads(text)["panels"]:
            assert panel["description"].endswith(".") and panel["fieldConfig"]["defaults"]["unit"]
