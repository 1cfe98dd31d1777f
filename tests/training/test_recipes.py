"""The job files that ship, and `ray job submit`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import seesay
from seesay.training.job import read_job
from tests.processes import free_ports, ray_head
from tests.training.runs import metrics

CHECKOUT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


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


@pytest.fixture
def head(tmp_path):
    """Gives the environment that reaches a Ray head which was started in `tmp_path`."""
    port, dashboard, agent = free_ports(3)
    with ray_head(tmp_path, port, dashboard, agent, RAY_AUTH_TOKEN="for-this-test") as environment:
        yield environment | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}


@pytest.mark.system
def test_ray_job_submit_runs_the_job_file_and_prepares_its_data(head, tmp_path):
    job = shutil.copytree(CHECKOUT / "jobs", tmp_path / "jobs") / "train.yaml"
    job.write_text(re.sub(r"(?m)^( *(?:train|val|test|steps)): \d+", r"\1: 4", job.read_text()))
    command = ["ray", "job", "submit", "jobs/train.yaml"]
    subprocess.run(command, cwd=tmp_path, env=head, check=True)
    assert metrics(tmp_path / "runs/train", "step") == [1, 2, 3, 4]
    assert (tmp_path / "runs/train/model/config.json").exists()
