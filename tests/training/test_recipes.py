"""The job files that ship, and `ray job submit`."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import seesay
from seesay.cluster import PRIVATE_ENVIRONMENT
from seesay.training.job import read_job
from tests.processes import family, survivors, wait_for
from tests.training.runs import metrics

CHECKOUT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


@pytest.mark.parametrize("recipe", sorted(CHECKOUT.glob("jobs/*.yaml")), ids=lambda p: p.name)
def test_a_recipe_is_a_valid_job_and_a_command(recipe):
    assert read_job(recipe).output.startswith("runs/")
    assert recipe.read_text().startswith("#!/usr/bin/env -S seesay train\n")
    assert os.access(recipe, os.X_OK)


@pytest.mark.system
def test_the_smoke_job_learns_alike_on_one_worker_and_on_two_under_zero_3(tmp_path):
    for name, overrides in {"one": [], "two": ["workers=2", "zero=3"]}.items():
        shared = ["dropout=0", "steps=6", "checkpoint_every=4", f"data={tmp_path}/data/train"]
        job = [CHECKOUT / "jobs/smoke.yaml", f"output={tmp_path}/{name}", *shared, *overrides]
        subprocess.run([BIN / "seesay", "train", *job], check=True)
    losses = metrics(tmp_path / "one")
    assert losses[-1] < losses[0]
    assert metrics(tmp_path / "two") == pytest.approx(losses, abs=1e-4)
    picture = next((tmp_path / "data/test/images").iterdir())
    one, two = (
        seesay.load(tmp_path / name / "model").rank(picture, "what is its color?", ["red", "two"])
        for name in ("one", "two")
    )
    assert two == pytest.approx(one, abs=1e-2)


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture
def head(tmp_path):
    """A Ray head with its dashboard, started in `tmp_path`. Gives the environment to reach it."""
    # Without this file and an unusable report URL, the dashboard calls outside addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    port, dashboard, client, agent = free_ports(4)
    environment = (
        os.environ
        | PRIVATE_ENVIRONMENT
        | {
            "HOME": str(tmp_path),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_USAGE_STATS_REPORT_URL": "none",
            "RAY_AUTH_TOKEN": "for-this-test",
        }
    )
    ports = {
        "port": port,
        "dashboard-port": dashboard,
        "ray-client-server-port": client,
        "dashboard-agent-listen-port": agent,
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        options = [f"--{name}={number}" for name, number in ports.items()]
        command = [BIN / "ray", "start", "--head", "--block", f"--temp-dir={folder}", *options]
        with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
            try:
                listening = psutil.net_connections
                wait_for(lambda: any(c.laddr.port == agent for c in listening()), process, 0.2)
                yield environment | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
            finally:
                started = family(process.pid)
                process.terminate()
                psutil.wait_procs(started, timeout=20)
                for left in survivors(started):
                    left.kill()


@pytest.mark.system
def test_ray_job_submit_runs_the_job_file_and_prepares_its_data(head, tmp_path):
    job = shutil.copytree(CHECKOUT / "jobs", tmp_path / "jobs") / "train.yaml"
    job.write_text(re.sub(r"(?m)^( *(?:train|val|test|steps)): \d+", r"\1: 4", job.read_text()))
    command = ["ray", "job", "submit", "jobs/train.yaml"]
    subprocess.run(command, cwd=tmp_path, env=head, check=True)
    assert metrics(tmp_path / "runs/train", "step") == [1, 2, 3, 4]
    assert (tmp_path / "runs/train/model/config.json").exists()
