"""The Grafana dashboards. `python k8s/dashboards.py` writes them to base/dashboards/."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "base/dashboards"
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
COLUMNS, WIDTH, HEIGHT = 3, 8, 8

Json = dict[str, Any]


def panel(title: str, unit: str, description: str, queries: dict[str, str]) -> Json:
    """A graph over time, of each query under its legend."""
    return {
        "type": "timeseries",
        "title": title,
        "description": description,
        "datasource": SOURCE,
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
        "targets": [
            {"refId": chr(ord("A") + n), "legendFormat": legend, "expr": query}
            for n, (legend, query) in enumerate(queries.items())
        ],
    }


def variable(label: str, series: str) -> Json:
    """A menu of the values that `label` has in `series`."""
    return {
        "type": "query",
        "name": label,
        "datasource": SOURCE,
        "query": f"label_values({series}, {label})",
        "refresh": 2,  # when the time range changes
        "multi": True,
        "includeAll": True,
        "current": {"text": "All", "value": "$__all"},
    }


def dashboard(name: str, variables: list[Json], panels: list[Json]) -> Json:
    for n, one in enumerate(panels):
        row, column = divmod(n, COLUMNS)
        one["id"] = n + 1
        one["gridPos"] = {"x": column * WIDTH, "y": row * HEIGHT, "w": WIDTH, "h": HEIGHT}
    source = {"type": "datasource", "name": "datasource", "query": "prometheus"}
    return {
        "uid": f"seesay-{name}",
        "title": f"seesay {name}",
        "tags": ["seesay"],
        "schemaVersion": 39,
        "time": {"from": "now-1h", "to": "now"},
        "refresh": "30s",
        "graphTooltip": 1,  # one crosshair for all panels
        "templating": {"list": [source, *variables]},
        "panels": panels,
    }


def rate(counter: str, by: str = "", where: str = "") -> str:
    """Per second, over all replicas."""
    labels = ", ".join(filter(None, ['job=~"$job"', where]))
    summed = f"sum by ({by}) " if by else "sum"
    return f"{summed}(rate({counter}{{{labels}}}[$__rate_interval]))"


def ratio(part: str, whole: str) -> str:
    return f"{rate(part)} / {rate(whole)}"


def percentiles(histogram: str, where: str = "") -> dict[str, str]:
    buckets = rate(f"{histogram}_bucket", "le", where)
    return {f"p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 95, 99)}


def total(gauge: str) -> str:
    return f'sum({gauge}{{job=~"$job"}})'


def serving() -> Json:
    endpoint, application = 'endpoint=~"$endpoint"', 'application="seesay"'
    cache = "ray_seesay_feature_cache"

    def share(statuses: str) -> str:
        responses = "ray_serve_num_http_requests_total"
        some = rate(responses, where=f"{application}, {statuses}")
        return f"({some} or vector(0)) / {rate(responses, where=application)}"

    panels = [
        panel(
            "Traffic",
            "reqps",
            "Requests that reached a replica, by how they ended.",
            {"{{outcome}}": rate("ray_seesay_requests_total", "outcome", endpoint)},
        ),
        panel(
            "Errors",
            "percentunit",
            "The share of all requests that failed, or met a full queue. Serve's proxies count "
            "them, so those lost with a replica are among them.",
            {
                "failed": share('status_code=~"5..", status_code!="503"'),
                "turned away": share('status_code="503"'),
            },
        ),
        panel(
            "Replicas",
            "short",
            "Those that have warmed up, and still report.",
            {"ready": 'count(ray_seesay_num_requests_running{job=~"$job"}) or vector(0)'},
        ),
        panel(
            "Latency",
            "s",
            "Of answered requests, from reaching a replica to the last byte.",
            percentiles("ray_seesay_request_latency_seconds", endpoint),
        ),
        panel(
            "Time to first token",
            "s",
            "It includes reading the picture and waiting in the queue.",
            percentiles("ray_seesay_time_to_first_token_seconds"),
        ),
        panel(
            "Time in the queue",
            "s",
            "How long a request waits for the model. If it grows, there are too few replicas.",
            percentiles("ray_seesay_request_queue_time_seconds"),
        ),
        panel(
            "Queue",
            "short",
            "Requests that the replicas hold now.",
            {
                "waiting": total("ray_seesay_num_requests_waiting"),
                "running": total("ray_seesay_num_requests_running"),
            },
        ),
        panel(
            "Batch size",
            "short",
            "The mean number of requests in a step of the model.",
            {"mean": ratio("ray_seesay_batch_size_sum", "ray_seesay_batch_size_count")},
        ),
        panel(
            "Tokens",
            "suffix: tokens/s",
            "Read in prompts, and written in answers.",
            {
                "read": rate("ray_seesay_prompt_tokens_total"),
                "written": rate("ray_seesay_generation_tokens_total"),
            },
        ),
        panel(
            "Cache hits",
            "percentunit",
            "The share of pictures and albums whose features the replica already had.",
            {"hits": ratio(f"{cache}_hits_total", f"{cache}_queries_total")},
        ),
        panel(
            "Cache size",
            "bytes",
            "Features kept by all replicas together.",
            {"kept": total(f"{cache}_bytes")},
        ),
    ]
    variables = [
        variable("job", "ray_seesay_requests_total"),
        variable("endpoint", 'ray_seesay_requests_total{job=~"$job"}'),
    ]
    return dashboard("serving", variables, panels)


def training() -> Json:
    def of(name: str, by: str = "run") -> str:
        """One line for each run, though a retried RayJob has another pod."""
        return f'max by ({by}) (seesay_train_{name}{{run=~"$run"}})'

    graphs = [
        ("Loss", "none", "The mean over the answer tokens of a batch.", of("loss")),
        ("Progress", "percentunit", "Of the job's steps.", f"{of('step')} / {of('steps')}"),
        ("Learning rate", "sci", "Its peak is optimizer.learning_rate.", of("learning_rate")),
        ("Gradient norm", "none", "Before clipping.", of("gradient_norm")),
        ("Throughput", "suffix: tokens/s", "Real tokens, on all workers.", of("tokens_per_second")),
        (
            "MFU",
            "percentunit",
            "The model's arithmetic as a share of the GPUs' bf16 peak. Empty without a known GPU.",
            of("mfu_ratio"),
        ),
        (
            "Data wait",
            "percentunit",
            "The share of the time spent waiting for a batch. Near 0 if storage and CPUs keep up.",
            of("data_wait_ratio"),
        ),
        ("Memory", "bytes", "The highest peak of a worker, or of its GPU.", of("memory_bytes")),
        (
            "Checkpoint age",
            "s",
            "The work that a fault would lose. It counts from the start until one is saved.",
            f"time() - {of('last_checkpoint_timestamp_seconds')}",
        ),
        (
            "Restarts",
            "short",
            "How often `seesay train` has restarted its workers. A retried RayJob counts anew.",
            of("restarts_total"),
        ),
    ]
    panels = [panel(title, unit, text, {"{{run}}": query}) for title, unit, text, query in graphs]
    validation = {"{{run}} {{metric}}": of("validation", "run, metric")}
    description = "The latest scores. Empty if the job has no `validation` section."
    panels.insert(1, panel("Validation", "none", description, validation))
    return dashboard("training", [variable("run", "seesay_train_steps")], panels)


def files() -> dict[Path, str]:
    return {
        FOLDER / f"{make.__name__}.json": json.dumps(make(), indent=1) + "\n"
        for make in (serving, training)
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
