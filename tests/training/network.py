"""Hosts on one machine. Each has a network namespace with no way out, and folders of its own."""

import os
import shlex
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.conftest import missing


class Host:
    def __init__(self, network, name, address):
        self.network, self.name, self.address = network, name, address

    def ip(self, command):
        subprocess.run([self.network.ip, "-n", self.name, *command.split()], check=True)

    def start(self, *command, hidden=(), first="true", **options):
        """Empty folders cover those in `hidden`. The shell command `first` runs before."""
        mounts = [f"mount -t tmpfs none {shlex.quote(str(folder))}" for folder in hidden]
        script = " && ".join([*mounts, first, 'exec "$@"'])
        inside = [self.network.ip, "netns", "exec", self.name, "sh", "-c", script, "sh", *command]
        process = subprocess.Popen(inside, env=self.network.environment, **options)
        self.network.stack.callback(process.wait)
        self.network.stack.callback(self.power_off)
        return process

    def run(self, *command, **options):
        return self.start(*command, **options).wait()

    def processes(self):
        found = []
        for pid in subprocess.check_output([self.network.ip, "netns", "pids", self.name]).split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def runs(self, word):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()):
                    return True
        return False

    def power_off(self):
        self.ip("link set eth0 down")  # first, so that no peer is told
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Network:
    def __init__(self, stack, ip, environment):
        self.stack, self.ip, self.environment, self.hosts = stack, ip, environment, []

    def add_host(self):
        """The first one's eth0 is a bridge, into which the others are plugged."""
        number = len(self.hosts) + 1
        host = Host(self, f"seesay-{uuid.uuid4().hex[:8]}", f"10.77.0.{number}")
        if subprocess.run([self.ip, "netns", "add", host.name]).returncode:
            missing("needs the right to make network namespaces")
        self.stack.callback(subprocess.run, [self.ip, "netns", "delete", host.name])
        if self.hosts:
            first = self.hosts[0]
            host.ip(f"link add eth0 type veth peer name to{number} netns {first.name}")
            first.ip(f"link set to{number} master eth0 up")
        else:
            host.ip("link add eth0 address 02:00:00:00:00:01 type bridge")
        for command in (
            f"addr add {host.address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            host.ip(command)
        self.hosts.append(host)
        return host


@contextmanager
def network(ip, environment):
    with ExitStack() as stack:
        yield Network(stack, ip, {"LANG": os.environ.get("LANG", "C.UTF-8"), **environment})
