"""Joins the Ray cluster that the user named, or starts a private one on loopback."""

import logging
import math
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple
from unittest.mock import patch

import fsspec
import psutil

from seesay.errors import SeesayError

PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds every port to loopback
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "RAY_metrics_report_interval_ms": "1000",
}
# Parts of Ray's start-up that no setting turns off.
LEFT_OUT = (
    # Even with the dashboard and usage statistics off, it asks cloud metadata addresses.
    "node.Node.start_api_server",
    "node.Node.start_monitor",  # one machine needs no autoscaler
    "node.Node.start_log_monitor",
    "worker.listen_error_messages",  # prints routine events; faults arrive as exceptions
    "utils.set_sigterm_handler",  # it would outlive the cluster
)
NICENESS = "RAY_worker_niceness"
OBJECT_STORE_BYTES = 256 * 2**20  # only requests pass through it: workers read shards themselves


class Placement(NamedTuple):
    workers: int
    on_gpus: bool
    cores: float  # for each worker

    @property
    def threads(self) -> int:
        return max(1, int(min(self.cores, _most_threads())))


def _most_threads() -> float:
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    # Ray itself sets it to 1 for a submitted job, unless the job's environment has it.
    job = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    by_ray = given == "1" and job and "OMP_NUM_THREADS" not in job
    return int(given) if given.isdecimal() and not by_ray else math.inf


def connect() -> AbstractContextManager[None]:
    """Ray for the length of a `with` block. Blocks nest, and the outermost cleans up."""
    # Under `uv run`, every worker would otherwise build an environment of its own.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    if ray.is_initialized():
        return nullcontext()
    address = os.environ.get("RAY_ADDRESS")  # Ray sets it for a submitted job
    return _joined(address) if address else _private()


def place(
    workers: int | None = None, nodes: list[dict[str, float]] | None = None, device: str = "auto"
) -> Placement:
    """How workers fit on the cluster: one on each GPU if it can have any, else on its cores."""
    import ray

    limits: dict[str, int] = {}  # of the autoscaler, if there is one
    if nodes is None:
        leaving = draining_nodes()
        nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["NodeID"] not in leaving]
        limits = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    most = max(gpus, limits.get("GPU", 0))
    if device == "gpu" or (most and device == "auto"):
        workers = workers or gpus or 1
        if workers > most:
            raise SeesayError(f"workers is {workers}, but Ray has only {most} GPU(s) to give")
        shares = [node.get("CPU", 0) / node["GPU"] for node in nodes if node.get("GPU")]
        return Placement(workers, True, min(shares, default=1))
    sizes = [node["CPU"] for node in nodes if node.get("CPU")]
    if not sizes:
        raise SeesayError("the Ray cluster has no node with CPUs")
    return Placement(workers or 1, False, min(sizes) / math.ceil((workers or 1) / len(sizes)))


def full_priority() -> dict[str, str]:
    """At Ray's usual nice 15, a busy neighbour would take nearly all of a worker's cores."""
    return {NICENESS: os.environ.get(NICENESS, "0")}


def draining_nodes() -> set[str]:
    """The ids of the nodes that have been told to go, as when a pod is evicted."""
    import ray

    return set(ray._private.state.state.get_draining_nodes())


def absolute_url(url: str) -> str:
    """`url` as workers understand it, whatever their working directory."""
    try:
        fs, path = fsspec.url_to_fs(url)
    except (ValueError, ImportError) as error:
        raise SeesayError(f"{url}: {error}") from error
    return os.path.normpath(path) if "file" in fs.protocol else url.rstrip("/")


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    if address.startswith(("http://", "https://")):
        raise SeesayError(
            f"RAY_ADDRESS={address} names a dashboard: use `ray job submit`, "
            "or give the head's host:port, or unset it to run on this machine alone"
        )
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise SeesayError(
            f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}. "
            "Unset RAY_ADDRESS to run on this machine alone"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private() -> Iterator[None]:
    import ray

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, PRIVATE_ENVIRONMENT | full_priority()))
        # Ray read the first of those variables when it was imported.
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Not under TMPDIR: the path of a Unix socket holds only 107 bytes.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="seesay-", dir="/tmp"))
        stack.enter_context(handling_signals(signal.SIGTERM, handler=signal.default_int_handler))
        stack.callback(_stop, folder)
        with ExitStack() as starting:
            for part in LEFT_OUT:
                starting.enter_context(patch(f"ray._private.{part}"))
            # Slurm and systemd send SIGTERM to all processes. Ray's inherit this mask, and so
            # last until this one has saved its work.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            ray.init(
                "local",
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=folder,
            )
        yield


def _stop(folder: str) -> None:
    """End Ray's processes, even after half a start. Ray's own way leaves some for a minute."""
    import ray

    with handling_signals(signal.SIGINT, signal.SIGTERM, handler=signal.SIG_IGN):
        with patch("ray._private.node.Node.kill_all_processes"):
            ray.shutdown()
        started = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if any(folder in word for word in child.cmdline()):
                    child.suspend()  # or it could start a process that is not on the list
                    started += [child, *child.children(recursive=True)]
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=2)


@contextmanager
def handling_signals(*numbers: signal.Signals, handler: "signal._HANDLER") -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
