"""A run whose shards and output lie on a real S3 server."""

import json

import fsspec
import pytest

from seesay.models.folder import load_model
from seesay.training.driver import train
from seesay.training.job import read_job
from tests.data.test_s3 import bucket, relay  # noqa: F401
from tests.training.runs import plain_run


@pytest.mark.system
def test_a_run_resumes_from_an_object_store(bucket, job_file):  # noqa: F811
    fs, local = fsspec.filesystem("s3", use_listings_cache=False), read_job(job_file)
    fs.put(f"{local.data}/", f"{bucket}/shards/", recursive=True)
    job = read_job(job_file, [f"data={bucket}/shards", f"output={bucket}/run"])
    train(job)
    # As if the run had been killed while it wrote the checkpoint of step 6.
    fs.rm(f"{bucket}/run/model", recursive=True)
    fs.rm(f"{bucket}/run/checkpoints/step-000000006/config.json")
    first_steps = fs.cat(f"{bucket}/run/metrics.jsonl").splitlines()[:3]

    model = load_model(train(job))
    lines = fs.cat(f"{bucket}/run/metrics.jsonl").splitlines()
    assert lines[:3] == first_steps
    losses = [json.loads(line)["loss"] for line in lines]
    assert losses == pytest.approx(plain_run(local)[0], abs=1e-5)
    assert model.config == job.model
