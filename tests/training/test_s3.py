"""A run whose shards and output lie on a real S3 server."""

import json

import fsspec
import pytest

from seesay.errors import SeesayError
from seesay.models.folder import load_model
from seesay.training.job import read_job
from seesay.training.lease import Lease
from tests.data.test_s3 import bucket, relay  # noqa: F401
from tests.training.pool import pool
from tests.training.runs import plain_run


@pytest.fixture
def train(bucket):  # noqa: F811
    with pool() as ranks:  # new processes, which know the server's address
        yield ranks.train


@pytest.mark.system
def test_a_run_resumes_from_an_object_store(bucket, job_file, train):  # noqa: F811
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


@pytest.mark.system
def test_the_lease_holds_in_an_object_store_and_makes_no_bucket(bucket):  # noqa: F811
    with Lease(f"{bucket}/run").held(), pytest.raises(SeesayError, match="another run"):
        Lease(f"{bucket}/run").held().__enter__()
    with pytest.raises(SeesayError, match="cannot write"):
        Lease(f"{bucket}s/run").held().__enter__()
