"""What a command has started, and what that listens on."""

import ipaddress
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from seesay.backends import local_ray


def family(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def is_serving(processes):
    return any("Replica" in " ".join(process.cmdline()) for process in processes)


def private_folder(processes):
    """Where the private Ray among `processes` keeps its files."""
    server = next(process for process in processes if process.name() == "gcs_server")
    return Path(re.search(r"/tmp/seesay-\w+", " ".join(server.cmdline()))[0])


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def exposed_ports(processes):
    """The sockets of `processes` that listen beyond loopback."""
    listening = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            listening += [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
    assert listening, "nothing listens at all: are these the right processes?"
    return [
        address
        for address in listening
        if not ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback
    ]


def wait_for(condition, process=None, every_s=0.05, deadline_s=300):
    """Until `condition()` holds. `process`, a Popen, must keep running so long."""
    deadline = time.monotonic() + deadline_s
    while not condition():
        assert process is None or process.poll() is None, f"{process.args} has ended"
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every_s)


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def ray_head(home, port, dashboard, agent, *options, **variables):
    """A Ray head with its dashboard, on these ports of loopback. Gives its environment."""
    # Without this file and an unusable report URL, the dashboard calls outside addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | local_ray.ENVIRONMENT | variables
    environment |= {
        "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_USAGE_STATS_REPORT_URL": "none",
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        command = (
            f"ray start --head --block --temp-dir={folder} --port={port} "
            f"--dashboard-port={dashboard} --dashboard-agent-listen-port={agent} "
            f"--ray-client-server-port={free_ports(1)[0]}"
        )
        with subprocess.Popen([*command.split(), *options], cwd=home, env=environment) as process:
            try:
                listening = psutil.net_connections
                wait_for(lambda: any(c.laddr.port == agent for c in listening()), process, 0.2)
                yield environment
            finally:
                started = family(process.pid)
                process.terminate()
                psutil.wait_procs(started, timeout=20)
                for left in survivors(started):
                    left.kill()
