"""A submitted job on Ray nodes that share nothing but a network and an S3 server."""

import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from seesay.training.job import read_job
from tests.processes import wait_for
from tests.training.network import network
from tests.training.runs import metrics, weights

HEAD = "10.77.0.1"
SETTINGS = ["steps=400", "checkpoint_every=20", "workers=2", "zero=2", "dropout=0.1"]
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    **dict.fromkeys(["AWS_ACCESS_KEY_ID", "MINIO_ROOT_USER"], "seesay-test"),
    **dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_PASSWORD"], "seesay-test-password"),
    **dict.fromkeys(["MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"], "off"),
    "AWS_ENDPOINT_URL": f"http://{HEAD}:9000",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_AUTH_TOKEN": "for-this-test",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265",
}


def on_s3(head, code):
    return head.run("python", "-c", f"import s3fs; s3 = s3fs.S3FileSystem(); {code}") == 0


def start_node(host, home, hidden, *options):
    # With this file, the dashboard does not ask which cloud it is in.
    first = f"cd {shlex.quote(home)} && echo {{}} > ray_bootstrap_config.yaml"
    sizes = "--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"
    command = "ray", "start", "--block", f"--node-ip-address={host.address}", *sizes, *options
    process = host.start(*command, hidden=[home, hidden], first=first)
    wait_for(lambda: host.runs("DashboardAgent"), process, every_s=1)
    return process


@pytest.fixture
def hosts(program):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        environment = ENVIRONMENT | {"HOME": home, "TMPDIR": home}
        with network(program("ip"), environment) as net:
            yield home, [net.add_host() for _ in range(3)]


@pytest.mark.system
def test_a_job_outlives_an_evicted_node_and_a_dead_one(
    hosts, program, job_file, ranks, tmp_path, tmp_path_factory
):
    home, (head, *others) = hosts
    job = read_job(job_file, [f"output={tmp_path}/calm", *SETTINGS])
    minio = head.start(
        program("minio"), "server", "--quiet", "--address", f"{HEAD}:9000", tmp_path / "s3"
    )
    upload = f"s3.makedirs('bucket', True); s3.put('{job.data}/', 'bucket/data/', True)"
    wait_for(lambda: on_s3(head, upload), minio)

    local_files = tmp_path_factory.getbasetemp()
    start_node(head, home, local_files, "--head", f"--temp-dir={home}")
    nodes = {host: start_node(host, home, local_files, f"--address={HEAD}:6379") for host in others}

    (sent := tmp_path / "sent").mkdir()
    (sent / "job.yaml").write_text(f"#!/usr/bin/env -S seesay train\n{job_file.read_text()}")
    (sent / "job.yaml").chmod(0o755)
    places = "data=s3://bucket/data", "output=s3://bucket/run"
    command = "ray", "job", "submit", "--working-dir", ".", "--", "./job.yaml", *places, *SETTINGS
    with (log := tmp_path / "job.log").open("w") as file:
        submitted = head.start("env", "PYTHONUNBUFFERED=1", *command, cwd=sent, stdout=file)

    def starts():
        found = re.findall(r"Training .*fp32(?:, resuming after step (\d+))?", log.read_text())
        return [int(step or 0) for step in found]

    def busy_node(groups):
        """One that is not the head, once the latest group of workers has saved a checkpoint."""
        wait_for(lambda: len(starts()) == groups, submitted)
        saved = tmp_path / "s3/bucket/run/checkpoints"
        after = f"step-{starts()[-1]:09d}"
        wait_for(lambda: any(p.parent.name > after for p in saved.glob("*/config.json")), submitted)
        return next(host for host in others if host.runs("RayTrainWorker"))

    try:
        evicted = busy_node(groups=1)
        nodes[evicted].terminate()
        dead = busy_node(groups=2)
        assert dead is not evicted and head.runs("RayTrainWorker")
        dead.power_off()
        assert submitted.wait(400) == 0
    finally:
        print(log.read_text())
    assert re.search(r"(?s)All have saved.*Restart 1 of 3: a worker died", log.read_text())

    assert on_s3(head, f"s3.get('bucket/run/', '{tmp_path}/run/', True)")
    ranks.train(job)
    assert metrics(tmp_path / "run", "step") == list(range(1, job.steps + 1))
    assert metrics(tmp_path / "run") == pytest.approx(metrics(job.output), abs=1e-5)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(job.output))
