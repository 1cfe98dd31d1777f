import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from seesay.cluster import Placement, connect, place
from seesay.errors import SeesayError
from tests.processes import exposed_ports, family, private_folder, survivors

HOLD_A_CLUSTER = """
import sys, ray
from seesay.cluster import connect

with connect():
    with connect():
        pass
    assert ray.get(ray.remote(lambda: 6 * 7).remote()) == 42
    print(ray.nodes()[0]["RayletSocketName"], flush=True)
    sys.stdin.read()
"""


def hold_a_cluster():
    return subprocess.Popen(
        [sys.executable, "-c", HOLD_A_CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


@pytest.mark.system
def test_private_clusters_run_side_by_side_on_loopback_and_leave_nothing(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with hold_a_cluster() as first, hold_a_cluster() as second:
        sockets = [Path(driver.stdout.readline().decode().strip()) for driver in (first, second)]
        assert sockets[0] != sockets[1] and all(socket.is_socket() for socket in sockets)
        processes = family(first.pid) + family(second.pid)
        assert sum(process.name() == "raylet" for process in processes) == 2
        assert exposed_ports(processes) == []
        # The API server is the process that would ask cloud metadata addresses.
        commands = " ".join(word for process in processes for word in process.cmdline())
        assert "dashboard.py" not in commands and "monitor.py" not in commands
        first.stdin.close()
        second.send_signal(signal.SIGTERM)
        second.wait(30)
    assert first.returncode == 0
    assert survivors(processes) == []
    assert not any(socket.parent.exists() for socket in sockets)


@pytest.mark.system
@pytest.mark.parametrize("when", ["gcs_server", "raylet"])
def test_ctrl_c_in_the_middle_of_the_start_leaves_nothing(monkeypatch, when):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with hold_a_cluster() as driver:
        children = psutil.Process(driver.pid).children
        # A new program has its name a moment before its arguments.
        while not any(child.name() == when and child.cmdline() for child in children()):
            assert driver.poll() is None
        processes = family(driver.pid)
        folder = private_folder(processes)
        driver.send_signal(signal.SIGINT)
        driver.wait(30)
    assert survivors(processes) == []
    time.sleep(3)  # a process started at the last moment would write its log by now
    assert not folder.exists()


def test_a_dashboard_address_is_explained(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    with pytest.raises(SeesayError, match="ray job submit"), connect():
        pass


def test_workers_share_the_gpus_or_else_the_cores():
    head, node = {"CPU": 2}, {"CPU": 32, "GPU": 4}
    assert place(None, [head, node, node]) == Placement(8, True, 8)
    assert place(None, [{"CPU": 16}]) == Placement(1, False, 16)
    assert place(3, [{}, {"CPU": 8}, {"CPU": 8}]) == Placement(3, False, 4)
    with pytest.raises(SeesayError, match="workers is 5, but Ray has only 4 GPU"):
        place(5, [head, node])
    assert place(2, [node], device="cpu") == Placement(2, False, 16)
    with pytest.raises(SeesayError, match="workers is 1, but Ray has only 0 GPU"):
        place(None, [head], device="gpu")


@pytest.mark.parametrize(
    ("given", "job", "threads"),
    [
        (None, None, 8),
        ("2", None, 2),
        ("64", None, 8),
        ("1", None, 1),
        ("1", '{"runtime_env": {}}', 8),  # Ray's own doing
        ("1", '{"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "1"}}}', 1),
    ],
)
def test_workers_heed_the_users_limit_on_threads(monkeypatch, given, job, threads):
    for name, value in {"OMP_NUM_THREADS": given, "RAY_JOB_CONFIG_JSON_ENV_VAR": job}.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    sent = pickle.dumps(place(1, [{"CPU": 8}]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as Ray does in a worker
    assert pickle.loads(sent).threads == threads
