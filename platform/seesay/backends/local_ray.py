"""A private Ray that listens only on loopback, contacts nothing, and leaves nothing behind."""

import logging
import pkgutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray

from seesay.process import environment, handling_signals

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds every port to loopback
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "RAY_metrics_report_interval_ms": "1000",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, and no node can drain
}
# Parts of Ray's start-up that no setting turns off.
LEFT_OUT = (
    # Even with the dashboard and usage statistics off, it asks cloud metadata addresses.
    "node:Node.start_api_server",
    "node:Node.start_monitor",  # one machine needs no autoscaler
    "node:Node.start_log_monitor",
    "worker:listen_error_messages",  # prints routine events; faults arrive as exceptions
    "utils:set_sigterm_handler",  # it would outlive the cluster
)
# Each starts a process. No Ray Data is read, and placement groups end with the cluster. The
# cleaner would also wait 12 s for the dashboard, which is not there.
LEFT_OUT_OF_TRAINING = ("DatasetsCallback", "PlacementGroupCleanerCallback")
OBJECT_STORE_BYTES = 256 * 2**20  # only requests pass through it: workers read shards themselves


@contextmanager
def started(variables: Mapping[str, str]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(environment({**ENVIRONMENT, **variables}))
        # Ray read the first of those variables when it was imported.
        stack.enter_context(_patched("ray_constants:ENABLE_RAY_CLUSTER", False))
        # Not under TMPDIR: the path of a Unix socket holds only 107 bytes.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="seesay-", dir="/tmp"))
        stack.enter_context(handling_signals(signal.SIGTERM, handler=signal.default_int_handler))
        stack.callback(_stop, folder)
        with ExitStack() as starting:
            for part in LEFT_OUT:
                starting.enter_context(_patched(part))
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
        with _patched("node:Node.kill_all_processes"):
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


def trim_trainer(trainer: Any) -> None:
    """Ctrl-C ends the whole cluster at once, so Ray Train need not abort the run first."""
    trainer._register_sigint_handler = lambda controller: None
    usual = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [
        callback for callback in usual() if type(callback).__name__ not in LEFT_OUT_OF_TRAINING
    ]


def keep_replica_on_loopback() -> None:
    """Once a replica is built, Serve opens a port for it on every interface, and has no setting."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


@contextmanager
def _patched(name: str, value: object = lambda *_, **__: None) -> Iterator[None]:
    """`name` is `module:attribute` under `ray._private`. By default it then does nothing."""
    module, _, attributes = name.partition(":")
    owner_name, _, attribute = attributes.rpartition(".")
    owner = pkgutil.resolve_name(f"ray._private.{module}:{owner_name}")
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)
