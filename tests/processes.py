"""What a command has started, and what that listens on."""

import ipaddress
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil


def family(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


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
