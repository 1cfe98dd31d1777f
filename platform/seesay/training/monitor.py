"""Shows a run's metrics: as a progress line, and to Prometheus."""

import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server
from tqdm import tqdm

from seesay.errors import SeesayError
from seesay.monitoring import address, write_prometheus_config
from seesay.training.job import Job

GAUGES = {
    "step": "The latest step",
    "steps": "The step at which the run ends",
    "loss": "The latest step's loss for each target",
    "learning_rate": "The latest step's learning rate",
    "gradient_norm": "The latest gradient's norm, before clipping",
    "tokens_per_second": "Real tokens, on all workers together",
    "data_wait_ratio": "The share of the latest step that a worker waited for data",
    "memory_bytes": "The highest peak of any worker: on its GPU, or else its resident memory",
    "mfu_ratio": "The model's arithmetic as a share of the GPUs' bf16 peak",
    "last_step_timestamp_seconds": "When the latest step ended, or else the run started",
    "last_checkpoint_timestamp_seconds": "When the latest save ended, or else the run started",
}


class Monitor:
    def __init__(self, job: Job, step: int) -> None:
        self.job, self.registry = job, CollectorRegistry()
        shared: dict[str, Any] = {"namespace": "seesay_train", "registry": self.registry}
        self._gauges = {name: Gauge(name, text, ["run"], **shared) for name, text in GAUGES.items()}
        self._scores = Gauge("validation", "The latest scores", ["run", "metric"], **shared)
        restarts = Counter("restarts", "How often the workers were replaced", ["run"], **shared)
        self.restarts = restarts.labels(job.output)
        self._bar: tqdm | None = None
        self.begin(job, step)

    def begin(self, stage: Job, step: int) -> None:
        """Each stage of a job counts its own steps."""
        self.end_line()
        self._stage = stage
        started = {name: time.time() for name in GAUGES if name.endswith("_timestamp_seconds")}
        self.show({"step": step, "steps": stage.steps, **started})

    @contextmanager
    def serving(self) -> Iterator[None]:
        host, port = self.job.metrics_host, self.job.metrics_port
        try:
            server, _ = start_http_server(port, host, self.registry)
        except OSError as error:
            raise SeesayError(
                f"metrics_host and metrics_port: cannot listen on {host}:{port} ({error.strerror})"
            ) from error
        try:
            target = address(host, server.server_port)
            self.say(f"Metrics are at http://{target}/metrics")
            if Path(self.job.output).is_absolute():
                config = write_prometheus_config(Path(self.job.output), "seesay-train", [target])
                self.say(f"To record them: prometheus --config.file={shlex.quote(str(config))}")
            yield
        finally:
            self.end_line()
            server.shutdown()
            server.server_close()

    def show(self, metrics: Mapping[str, Any]) -> None:
        for name in metrics.keys() & self._gauges.keys():
            self._gauges[name].labels(self.job.output).set(metrics[name])
        scores = metrics.get("validation", {})
        for metric, value in scores.items():
            self._scores.labels(self.job.output, metric).set(value)
        if "loss" not in metrics:
            return
        line = f"loss {metrics['loss']:.3f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        if self.job.validation and (metric := self.job.validation.metric) in scores:
            line += f", validation {metric} {scores[metric]:.3f}"
        if self._bar is None:  # not before, or the workers' start would count as training time
            interval_s = 0.1 if sys.stderr.isatty() else 15  # a log file needs few lines
            steps = {"total": self._stage.steps, "initial": metrics["step"], "unit": "step"}
            self._bar = tqdm(desc=self._stage.title, mininterval=interval_s, **steps)
        self._bar.set_postfix_str(line, refresh=False)
        self._bar.update(metrics["step"] - self._bar.n)

    def say(self, message: str) -> None:
        self.end_line()
        print(message, file=sys.stderr, flush=True)

    def end_line(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
