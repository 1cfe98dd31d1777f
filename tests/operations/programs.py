"""Servers that the tests start, on loopback."""

import json
import math
import re
import subprocess
import time
from contextlib import contextmanager
from string import Template

import httpx


@contextmanager
def running(command, log, **options):
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def eventually(check, timeout_s=300):
    """Call `check` until it passes, and give what it gives."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return check()
        except (AssertionError, httpx.HTTPError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


class Prometheus:
    def __init__(self, port):
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)

    def get(self, path, **parameters):
        reply = self.http.get(f"/api/v1/{path}", params=parameters)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]

    def query(self, expression):
        """Each series' value, by its labels' values. NaN, which Grafana leaves out, is no value."""
        found = self.get("query", query=expression)["result"]
        values = {tuple(one["metric"].values()): float(one["value"][1]) for one in found}
        return {labels: value for labels, value in values.items() if math.isfinite(value)}

    def alerts(self):
        return {alert["labels"]["alertname"] for alert in self.get("alerts")["alerts"]}

    def dashboard(self, text):
        """What Grafana would draw last, by panel and legend, with every variable set to All."""
        dashboard = json.loads(text)
        chosen = {"__rate_interval": "10m"}
        for variable in dashboard["templating"]["list"][1:]:
            query = Template(variable["query"]).substitute(chosen)
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
            values = self.get(f"label/{label}/values", **{"match[]": series})
            assert values, query
            chosen[variable["name"]] = "|".join(values)
        return {
            (panel["title"], target["legendFormat"]): self.query(
                Template(target["expr"]).substitute(chosen)
            )
            for panel in dashboard["panels"]
            for target in panel["targets"]
        }
