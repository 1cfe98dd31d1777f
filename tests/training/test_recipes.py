"""The job files that ship, and `ray job submit`."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import seesay
from seesay.training.job import read_job
from tests.processes import family, free_ports, ray_head, survivors, wait_for
from tests.training.runs import metrics

CHECKOUT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
TOKEN = "for-this-test"


@pytest.mark.parametrize("recipe", sorted(CHECKOUT.glob("jobs/**/*.yaml")), ids=lambda p: p.name)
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
    models = (seesay.load(tmp_path / name / "model", precision="fp32") for name in ("one", "two"))
    one, two = (model.rank(picture, "what is its color?", ["red", "two"]) for model in models)
    assert two == pytest.approx(one, abs=1e-2)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A Ray head as a user starts it, in the folder `home`."""
    home, (port, dashboard, agent) = tmp_path_factory.mktemp("head"), free_ports(3)
    url, headers = f"http://127.0.0.1:{dashboard}", {"Authorization": f"Bearer {TOKEN}"}
    with (
        ray_head(home, port, dashboard, agent, RAY_AUTH_TOKEN=TOKEN) as environment,
        httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client,
    ):
        yield SimpleNamespace(
            home=home,
            address=f"127.0.0.1:{port}",
            environment=environment | {"RAY_API_SERVER_ADDRESS": url},
            get=lambda path: client.get(path).raise_for_status().json(),
        )


def runs_on_the_dashboard(head):
    return {run["name"]: run for run in head.get("/api/train/v2/runs/v1")["train_runs"]}


@pytest.mark.system
def test_ray_job_submit_runs_the_job_file_and_the_dashboard_shows_its_stages(head):
    job = shutil.copytree(CHECKOUT / "jobs", head.home / "jobs") / "train.yaml"
    job.write_text(re.sub(r"(?m)^( *(?:train|val|test|steps)): \d+", r"\1: 4", job.read_text()))
    command = ["ray", "job", "submit", "jobs/train.yaml"]
    subprocess.run(command, cwd=head.home, env=head.environment, check=True)
    assert metrics(head.home / "runs/train", "step") == [1, 2, 3, 4]
    assert (head.home / "runs/train/model/config.json").exists()
    runs = runs_on_the_dashboard(head)
    for stage in "align", "train":
        assert runs[stage]["status"] == "FINISHED"
        assert runs[stage]["job_details"]["entrypoint"] == "jobs/train.yaml"
        assert [len(attempt["workers"]) for attempt in runs[stage]["attempts"]] == [1]


@pytest.mark.system
def test_on_a_users_cluster_nothing_is_patched_and_ctrl_c_ends_the_run(head, job_file, tmp_path):
    def actors():
        listed = head.get("/api/v0/actors?limit=1000")["data"]["result"]["result"]
        return {actor["class_name"] for actor in listed}

    def workers():
        alive = survivors(family(os.getpid()))
        return [process for process in alive if "RayTrainWorker" in " ".join(process.cmdline())]

    unpatched = (
        "import sys; sys.modules['seesay.backends.local_ray'] = None; "
        "from seesay_cli.main import launch; sys.exit(launch())"
    )
    output, log = tmp_path / "endless", tmp_path / "log"
    command = [sys.executable, "-c", unpatched, "train", job_file, f"output={output}"]
    environment = head.environment | {"RAY_ADDRESS": head.address}
    with log.open("w") as file:
        driver = subprocess.Popen([*command, "steps=1000000"], env=environment, stderr=file)
    try:
        wait_for(lambda: "step/s" in log.read_text(), driver)
        assert runs_on_the_dashboard(head)["endless"]["status"] == "RUNNING"
        assert "PlacementGroupCleaner" in actors()  # which a private Ray goes without
        (worker,) = workers()
        driver.send_signal(signal.SIGINT)
        assert driver.wait(60) == 130
    finally:
        driver.kill()
        print(log.read_text())
    assert "Traceback" not in log.read_text()
    assert runs_on_the_dashboard(head)["endless"]["status"] == "ABORTED"
    wait_for(lambda: not survivors([worker]), deadline_s=60)
    assert not list(output.glob(".*"))
